"""`PackedTensor` as a container, the fall back to groups, and `ByLength`."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from fastai.torch_core import TensorBase, TensorCategory, to_detach, to_device
from torch import nn
from torch.utils.data import DataLoader

from fastai_varlen.all import ByLength, PackedTensor, lens_to_mask
from fastai_varlen.packed import rules
from fastai_varlen.packed.run import Runner
from fastai_varlen.packed.tensor import RULES, Layout

from .test_rules import Op, check, steps


def some_items(*lens, shape=(4,)):
    return [torch.randn(*shape, n) for n in lens or (5, 12, 7)]


def cnn(*layers):
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(nn.Conv1d(4, 16, 3, padding=1), nn.BatchNorm1d(16), nn.ReLU(), *layers, *head)


def alone(model, items):
    return torch.cat([model(item[None]) for item in items])


class Scales(nn.Module):
    def forward(self, x):
        return x / float(x.shape[-1])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_items_steps_and_rectangles_convert_both_ways(dim, side):
    items = [item.movedim(-1, dim) for item in some_items(5, 0, 7, shape=(2, 3))]
    x = PackedTensor.from_items(items, dim)
    padded = x.padded(torch.nan, side=side, width=9)
    assert padded.isnan().sum() == 6 * (27 - 12)
    assert padded.movedim(dim % 3 + 1, 1)[0, 0].isnan().all() == (side == "left")
    again = PackedTensor.from_padded(padded, x.lens, dim, side), PackedTensor.from_steps(x.steps(), [5, 0, 7], dim)
    for one in (*again, pickle.loads(pickle.dumps(x)), copy.deepcopy(x), to_detach(to_device(x, "cpu"))):
        torch.testing.assert_close(list(one), items)
    torch.testing.assert_close(list(x.select_items([2, 0])), [items[2], items[0]])
    assert [one.tolist() for one in x.positions()] == [list(range(5)), [], list(range(7))]


@pytest.mark.parametrize(
    "make, named",
    [
        (lambda: PackedTensor.from_items([torch.ones(3, 2), torch.ones(4, 2)]), "Item 1.*dim=0"),
        (lambda: PackedTensor.from_items([]), "at least one"),
        (lambda: PackedTensor.from_steps(torch.ones(5, 2), [2, 2]), "lens"),
        (lambda: PackedTensor.from_padded(torch.ones(2, 9, 3), [9, 2]), "dim=0"),
        (lambda: PackedTensor.from_items(some_items()).padded(width=6), "item 1"),
        (lambda: ByLength(nn.Conv1d(4, 4, 6))(PackedTensor.from_items(some_items(9, 5))), "Item 1.*too short"),
        (lambda: ByLength(nn.Identity(), call_cost=-1), "call_cost"),
    ],
)
def test_bad_input_is_named(make, named):
    with pytest.raises(ValueError, match=named):
        make()


def test_without_a_runner_a_size_used_as_a_number_is_an_error_whose_advice_works():
    items = some_items()
    with pytest.raises(RuntimeError, match="ByLength"):
        Scales()(PackedTensor.from_items(items))
    out = ByLength(Scales())(PackedTensor.from_items(items))
    torch.testing.assert_close(list(out), [item / item.shape[-1] for item in items])


def test_batches_come_through_workers():
    items = some_items(*range(1, 7))
    batches = DataLoader(items, 3, collate_fn=PackedTensor.from_items, num_workers=1)
    torch.testing.assert_close([item for batch in batches for item in batch], items)


@pytest.mark.parametrize("lens", [(0, 6, 0, 9, 0), (0, 0)])
def test_an_empty_item_stays_empty_and_pools_to_zero(lens, any_size):
    convs = nn.Sequential(nn.Conv1d(4, 4, 5, 2, 2), nn.ConstantPad1d(2, 0), nn.Conv1d(4, 4, 3), nn.MaxPool1d(2))
    rnn, attention = nn.GRU(4, 4, batch_first=True, bidirectional=True), nn.MultiheadAttention(8, 2, batch_first=True)

    def model(x):
        x = rnn(convs(x).mT)[0]
        x = attention(x, x, x)[0].cumsum(1)
        return x.mean(1) + x.amax(1) + (x * x.softmax(1)).sum(1) + x[:, -1]

    items = some_items(*lens)
    out = model(PackedTensor.from_items(items))
    expected = [model(item[None])[0] if item.numel() else torch.zeros(8) for item in items]
    torch.testing.assert_close(out, torch.stack(expected))


def test_steps_that_tie_at_zero_get_the_whole_gradient_of_their_maximum(any_size):
    items = [torch.tensor([steps], requires_grad=True) for steps in ([0.0, -1, 0], [0.0])]
    PackedTensor.from_items(items).amax(-1).sum().backward()
    assert [item.grad[item == 0].sum() for item in items] == [1, 1] and items[0].grad[0, 1] == 0


@pytest.mark.parametrize("channels", [2, 8])
def test_a_convolution_refuses_another_number_of_channels(channels, any_size):
    with pytest.raises(RuntimeError):
        nn.Conv1d(channels, 3, 3)(PackedTensor.from_items(some_items(6, 10)))


def test_nan_stays_with_its_item(any_size):
    items, net = some_items(), nn.Sequential(nn.Conv1d(4, 16, 5, padding=2), nn.MaxPool1d(3, 1, 1))
    items[1][0, -1] = torch.nan
    out = net(PackedTensor.from_items(items))
    for pooled in out.amax(-1), out.mean(-1):
        assert pooled.isnan().any(1).tolist() == [False, True, False]


def test_the_mean_of_a_long_item_keeps_its_precision():
    items = [torch.rand(1, n) + 100 for n in (2_000_000, 3)]
    expected = torch.stack([item.double().mean(-1).float() for item in items])
    torch.testing.assert_close(PackedTensor.from_items(items).mean(-1), expected, rtol=2e-6, atol=0)


def test_a_long_recurrence_runs_in_pieces(monkeypatch):
    monkeypatch.setattr(rules, "_CUDNN_STEPS", 4)
    assert check(steps(lambda: nn.LSTM(4, 3, batch_first=True, bidirectional=True))()).level == 1


def test_a_user_can_add_a_rule(monkeypatch):
    monkeypatch.setitem(RULES, torch.lgamma, [])
    assert check(Op(lambda m, x: torch.lgamma(x))).without_rule == {"lgamma"}
    PackedTensor.rule(torch.lgamma)(lambda func, x: x.with_steps(func(x.steps())))
    assert check(Op(lambda m, x: torch.lgamma(x))).level == 1


@pytest.mark.parametrize("width", [30, 3000])
def test_autocast_and_fastais_tensor_types(width):
    model, items = cnn(nn.Conv1d(16, 16, 3, 2), nn.GroupNorm(2, 16)), some_items(width, 12, 7)
    x = PackedTensor.from_items([TensorBase(item) for item in items])
    x = TensorCategory(torch.ones(3, 1, 1)) * x + TensorBase(torch.zeros(4, 1))
    expected = model(PackedTensor.from_items(items))
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), expected, atol=0.03, rtol=0)
    out.sum().backward()
    assert all(weights.grad.isfinite().all() for weights in model.parameters())


@pytest.mark.parametrize("width", [15, 1500])
def test_a_second_derivative(width):
    net = nn.Sequential(nn.Conv1d(4, 16, 3, padding=1), nn.Tanh(), nn.Conv1d(16, 2, 3, 2), nn.Tanh()).double()
    items = [item.double().requires_grad_() for item in some_items(5, width, 7)]

    def penalty(total):
        slopes = torch.autograd.grad(total, items, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), list(net.parameters()))

    expected = penalty(sum(net(item).sum() for item in items))
    torch.testing.assert_close(penalty(net(PackedTensor.from_items(items)).sum(-1).sum()), expected)


def test_a_pass_leaves_no_cycle_that_would_hold_its_indices():
    gc.collect()
    gc.disable()
    try:
        before = sum(type(one) is Layout for one in gc.get_objects())
        cnn(nn.MaxPool1d(2), nn.Conv1d(16, 16, 3))(PackedTensor.from_items(some_items(9, 12))).sum().backward()
        assert sum(type(one) is Layout for one in gc.get_objects()) == before
    finally:
        gc.enable()


def test_an_abandoned_pass_leaves_no_trace():
    model, items = nn.Sequential(nn.ReLU(inplace=True), cnn(nn.Dropout(0.5), Scales())), some_items(*range(3, 23))
    first, later = Runner(model), Runner(other := copy.deepcopy(model))
    later.reason, outs = "known", []
    for runner in first, later:
        torch.manual_seed(0)
        outs.append(runner(runner.model, x := PackedTensor.from_items(items)))
        torch.testing.assert_close(list(x), items)
    assert first.level == 3
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    assert model[1][1].num_batches_tracked == 2  # padded groups, not one for each length
    torch.testing.assert_close(first(model.eval(), PackedTensor.from_items(items)), alone(model, items))


def test_batch_norm_without_running_statistics_is_evaluated_on_each_item_alone():
    model, items = ByLength(cnn(nn.BatchNorm1d(16, track_running_stats=False), nn.ReLU())).eval(), some_items(5, 9, 5)
    torch.testing.assert_close(model(PackedTensor.from_items(items)), alone(model.model, items))


def test_a_model_that_was_seen_to_mix_items_does_not_get_equal_lengths_together():
    model = ByLength(Op(lambda m, x: (x - x.mean()).amax(-1))).eval()
    for items in some_items(5, 9), some_items(6, 6, 6):
        torch.testing.assert_close(model(PackedTensor.from_items(items)), alone(model.model, items))


def test_a_table_that_a_model_caches_is_not_kept_for_other_items():
    class Caches(nn.Module):
        size = 0

        def forward(self, x):
            if x.shape[-1] > self.size:
                self.size, self.table = x.shape[-1], torch.arange(x.shape[-1]) / 10
            return (x + self.table[: x.shape[-1]]).sum(-1)

    model = ByLength(Caches())
    for items in some_items(5, 6), some_items(9, 3, 4), some_items(4, 2):
        torch.testing.assert_close(model(PackedTensor.from_items(items)), alone(Caches(), items))


@pytest.mark.parametrize("lens", [(5, 12, 7), (5, 12, 5)])
def test_groups_get_their_rows_of_plain_inputs_and_survive_squeeze(lens):
    def forward(x, age):
        return (x.sum((1, 2)) * age / x.shape[-1]).squeeze()

    items, age = some_items(*lens), torch.rand(3)
    out = Runner(nn.Identity())(forward, PackedTensor.from_items(items), age=age)
    torch.testing.assert_close(out, torch.stack([forward(item[None], one) for item, one in zip(items, age)]))


def test_a_models_own_error_does_not_change_its_level():
    model = ByLength(nn.Conv1d(3, 3, 3))
    with pytest.raises(RuntimeError, match="channels"):
        model(PackedTensor.from_items(some_items()))
    assert model.runner.level == 1


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("layer", [nn.Identity, Scales])
def test_by_length_is_exact_for_a_padded_batch_and_keeps_its_width(layer, side):
    model, items = ByLength(nn.Sequential(nn.Conv1d(4, 2, 3, padding=1), layer())), some_items()
    x = PackedTensor.from_items(items)
    expected = PackedTensor.from_items([model.model(item) for item in items]).padded(side=side, width=15)
    for one in model, pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(one(x.padded(torch.nan, side=side, width=15), x.lens, side), expected)


def test_by_length_gives_a_model_the_lengths_that_it_asks_for_in_groups():
    widths = []

    class Many(nn.Module):
        def forward(self, x, lens, mask):
            widths.append(x.shape[1])
            totals = (x * mask[..., None]).sum(1)
            return {"steps": x * mask[..., None], "state": (totals[None], None), "mean": lens.float().mean()}

    x, lens = torch.randn(7, 60, 3), torch.tensor([3, 60, 0, 20, 21, 2, 19])
    torch.testing.assert_close(ByLength(Many(), dim=0, call_cost=5)(x, lens), Many()(x, lens, lens_to_mask(lens)))
    assert widths == [60, 21, 3, 60]
    with pytest.raises(ValueError, match="dim=0"):
        ByLength(Many())(x, lens)


def test_flash_attention_gets_the_real_steps_and_their_offsets(monkeypatch):
    def on_cpu(q, k, v, q_offsets, k_offsets, longest_q, longest_k, *, scale, window_size):
        assert (q_offsets.dtype, longest_q) == (torch.int32, 12)
        parts = (one.tensor_split(at[1:-1].tolist()) for one, at in zip((q, k, v), (q_offsets, k_offsets, k_offsets)))
        heads = [[one.transpose(0, 1) for one in qkv] for qkv in zip(*parts)]
        outs = [F.scaled_dot_product_attention(*qkv, is_causal=window_size == (-1, 0), scale=scale) for qkv in heads]
        return torch.cat(outs, 1).transpose(0, 1)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", on_cpu)
    monkeypatch.setattr(rules, "_has_flash_attention", lambda *qkv: True)
    items = [item.mT for item in some_items(shape=(2, 8))]
    for causal in False, True:
        out = F.scaled_dot_product_attention(*[PackedTensor.from_items(items, 1)] * 3, is_causal=causal, scale=0.2)
        expected = [F.scaled_dot_product_attention(*[item] * 3, is_causal=causal, scale=0.2) for item in items]
        torch.testing.assert_close(list(out), expected)
