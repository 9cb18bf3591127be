"""Windows over long sequences, and joining their predictions."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import load_learner
from torch import nn

from fastai_varlen.all import (
    PadBatch,
    Ragged,
    SeqDataLoaders,
    SeqTargetBlock,
    check_loader,
    predict_sequences,
    seq_learner,
)

TRACE = np.arange(1000.0)[None]
TAGS = np.where(TRACE[0] % 3 == 0, "tick", "tock")


class Echo(nn.Module):
    "Each step's value and its place in the window, or their means."

    def __init__(self, per_step):
        super().__init__()
        self.per_step, self.unused = per_step, nn.Parameter(torch.ones(1))

    def forward(self, x, mask):
        steps = torch.stack([x[:, 0], torch.arange(x.shape[-1]) * mask], -1)
        return steps if self.per_step else steps.sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize("kind", [list, Ragged.from_list, lambda xs: [torch.tensor(x) for x in xs]])
def test_windows_line_up_with_their_targets(kind):
    xs, ys = [TRACE[:, :25], TRACE[:, 100:107]], [TAGS[:25], TAGS[100:107]]
    dls = SeqDataLoaders.from_arrays(kind(xs), ys, window=10, splits=([0], [1]), static=[1.5, 2.5])
    assert dls.windows.values.tolist() == [[0, 0, 10, 0], [0, 5, 15, 0], [0, 10, 20, 0], [0, 15, 25, 0], [1, 0, 7, 1]]
    x, static, y = dls.train.batch_of([3, 0])
    assert x[:, 0, 0].tolist() == [15, 0] and (y == (x[:, 0] % 3 > 0)).all() and static.tolist() == [[1.5]] * 2
    assert dls.valid.one_batch()[0].tolist() == [[list(range(100, 107))]]


def test_one_trace_is_split_in_time_with_a_gap():
    dls = SeqDataLoaders.from_arrays([TRACE], [TAGS], window=64, hop=16, bs=8)
    train, valid = (torch.cat([x.flatten() for x, _ in ds]) for ds in (dls.train_ds, dls.valid_ds))
    assert (train.min(), train.max(), valid.min(), valid.max()) == (0, 735, 800, 999)
    check_loader(dls.train, num_workers=1, max_batches=2)


def test_windows_of_one_item_or_group_stay_on_one_side():
    xs, ys = [TRACE[:, :50] + 100 * i for i in range(8)], list("abababab")
    for n, groups in ((3, None), (8, np.arange(8) // 2)):
        dls = SeqDataLoaders.from_arrays(xs[:n], ys[:n], window=10, groups=groups, seed=0)
        size = 100 if groups is None else 200
        train, valid = ({int(x[0, 0]) // size for x, _ in ds} for ds in (dls.train_ds, dls.valid_ds))
        assert len(valid) == 1 and not train & valid
        assert all(int(y) == int(x[0, 0]) // 100 % 2 for x, y in dls.train_ds)


@pytest.mark.parametrize("stored", ["ragged", "npy"])
def test_a_mapped_trace_and_its_labels_are_not_copied(tmp_path, stored):
    trace, labels = np.zeros((2, 4_000_000), np.float32), np.zeros(4_000_000, np.int64)
    np.save(tmp_path / "x.npy", trace)
    xs = Ragged.write([trace], tmp_path / "x") if stored == "ragged" else [np.load(tmp_path / "x.npy", mmap_mode="r")]
    tracemalloc.start()
    x, y = SeqDataLoaders.from_arrays(xs, [labels], window=2000, bs=4).one_batch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (x.shape, y.shape) == ((4, 2, 2000), (4, 2000)) and peak < trace.nbytes / 2


@pytest.mark.parametrize(
    "ys, kwargs, message",
    [
        ([TAGS], {"hop": 5}, "`window=`"),
        ([TAGS], {"window": 0}, "`window` must be an integer"),
        ([TAGS], {"window": 900}, "`window` and `gap` may need more"),
        ([TAGS], {"window": 10, "stratify": True}, "`stratify`"),
        ([TAGS], {"window": 10, "n_folds": 3}, "`n_folds`"),
        (["a"], {"window": 10, "window_label": "last"}, "label at each step"),
        ([TRACE[0] / 7], {"window": 10, "window_label": "any"}, 'Pass `"last"`'),
        (None, {"window": 10, "horizon": 1000}, "longest series has 1,000 steps: `horizon=1000`"),
        (None, {"window": 10, "horizon": 2, "window_label": "any"}, "`window_label`"),
        (None, {"window": 10, "horizon": 2, "pad": PadBatch(max_len=5)}, "`max_len`.*`window`"),
        ([TRACE[0] + 1], {"window": 10, "horizon": 2}, "which channels"),
        ([TAGS[1:]], {"window": 10, "y_block": SeqTargetBlock()}, "1000 steps and 999 targets"),
        ([TAGS[:9]], {"window": 10, "y_block": SeqTargetBlock(aligned=False)}, "transcript"),
    ],
)
def test_unusable_windows_are_refused(ys, kwargs, message):
    with pytest.raises(ValueError, match=message):
        SeqDataLoaders.from_arrays([TRACE], ys, **kwargs)


@pytest.mark.parametrize("trace", [TRACE, TRACE[0], pd.DataFrame(TRACE.T)])
def test_a_trace_outside_a_list_is_refused(trace):
    with pytest.raises(ValueError, match=r"Pass `\[xs\]` and `\[ys\]`"):
        SeqDataLoaders.from_arrays(trace, TAGS, window=10)


@pytest.mark.parametrize("kwargs", [{}, {"tail": "drop"}, {"tail": "shift"}, {"tail": "all"}, {"hop": 30}])
def test_stitching_gives_every_step_its_own_answer(kwargs):
    dls = SeqDataLoaders.from_arrays([TRACE], [TRACE.T.repeat(2, 1) / 7], window=10, **kwargs)
    xs = [TRACE[:, :23], TRACE[:, 50:53], TRACE[:, :0], TRACE[:, 7:17]]
    learn = seq_learner(dls, Echo(per_step=True))
    for given in (xs, Ragged.from_list(xs)):
        assert [pred[:, 0].tolist() for pred in predict_sequences(learn, given)] == [x[0].tolist() for x in xs]
    if not kwargs:
        mean, most = (predict_sequences(learn, [TRACE[:, :15]], agg=agg)[0][4:7, 1].tolist() for agg in ("mean", "max"))
        assert (mean, most) == ([4, 2.5, 3.5], [4, 5, 6])


def test_an_item_gets_the_mean_or_the_maximum_of_its_windows():
    dls = SeqDataLoaders.from_arrays([TRACE] * 5, [[0.5, 1.5]] * 5, window=100, hop=100)
    learn, xs = seq_learner(dls, Echo(per_step=False)), [TRACE[:, :200], TRACE[:, :210], TRACE[:, :11], TRACE[:, :201]]
    assert [float(one[0]) for one in predict_sequences(learn, xs)] == pytest.approx([99.5, 104.5, 5, 99.5])
    assert [float(one[0]) for one in predict_sequences(learn, xs, agg="max")] == [149.5, 204.5, 5, 149.5]
    assert [float(one[0]) for one in predict_sequences(learn, [TRACE], agg="topk", k=2)] == [899.5]
    assert predict_sequences(learn, xs, agg=None)[1][:, 0].tolist() == [49.5, 149.5, 204.5]


def test_an_export_cuts_a_table_as_training_did(tmp_path):
    df = pd.DataFrame({"t": pd.to_timedelta(TRACE[0], "s"), "v": TRACE[0], "y": TAGS, "gear": TAGS[::-1]})
    columns = {"id_col": None, "time_col": "t", "y_col": "y", "cat_cols": "gear"}
    dls = SeqDataLoaders.from_df(df, **columns, per_step=True, freq="1s", window="1min")
    learn = seq_learner(dls, config={"channels": (4,)})
    learn.export(tmp_path / "model.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "model.pkl")
    later = df[:150].drop(columns="y", index=[70, 71])
    (ours,), (theirs,) = predict_sequences(learn, later), predict_sequences(loaded, later)
    assert ours.shape == (150, 2) and torch.equal(ours, theirs)
    assert torch.allclose(ours[:30], learn.predict(later[:60])[2][:30], atol=1e-6)


def test_predict_joins_all_windows_also_after_an_export():
    dls = SeqDataLoaders.from_arrays([TRACE] * 6, ["high", "low"] * 3, window=100, hop=100)
    learn, item = seq_learner(dls, config={"channels": (4,)}), TRACE[:, ::-1] ** 2 / 1000
    learn.export()
    for one in (learn, load_learner("export.pkl")):
        label, code, scores = one.predict(item)
        assert (
            torch.equal(scores, predict_sequences(learn, [item])[0])
            and label == dls.vocab[code] == dls.vocab[scores.argmax()]
        )
        assert not torch.allclose(scores, learn.get_preds(dl=dls.test_dl([item]))[0][0])


@pytest.mark.parametrize("nan", ["mean", "linear", "ffill"])
@pytest.mark.parametrize("as_table", [False, True])
def test_no_gap_is_filled_across_a_split_in_time(nan, as_table):
    trace = np.where(TRACE[0] < 700, 1.0, 900)
    trace[600:850] = np.nan
    kwargs = {"window": 50, "nan": nan}
    if as_table:
        df = pd.DataFrame({"t": TRACE[0], "v": trace, "y": TAGS})
        dls = SeqDataLoaders.from_df(df, id_col=None, time_col="t", y_col="y", per_step=True, **kwargs)
    else:
        dls = SeqDataLoaders.from_arrays([trace], [TAGS], **kwargs)
    assert [torch.cat([x.flatten() for x, _ in ds]).unique().tolist() for ds in (dls.train_ds, dls.valid_ds)] == [
        [1],
        [900],
    ]


def test_the_index_of_one_trace_gives_the_times_of_its_windows():
    trace = pd.DataFrame({"v": TRACE[0]}, pd.date_range("2024-01-01", periods=1000, freq="s", name="at"))
    windows = SeqDataLoaders.from_arrays([trace], [TAGS], window=50).windows
    assert windows["at"].tolist() == trace.index[windows.start].tolist()


def test_one_trace_has_a_test_set_at_its_end():
    dls = SeqDataLoaders.from_arrays([TRACE], [TAGS], window=50, test_pct=0.1)
    spans = dls.windows.groupby("split").agg({"start": "min", "end": "max"})
    assert spans.values.tolist() == [[0, 600], [650, 850], [900, 1000]] and dls.test.n == 3


@pytest.mark.parametrize(
    "ys, how, wanted",
    [
        ([*"aaab", *"abbb", None, "c", None, None, *[None] * 4], "majority", ["a", "b", "c"]),
        ([*"aaab", *"bbba", None, "c", None, None, *[None] * 4], "last", ["b", "a", "c"]),
        ([*"aaab", *"cccc"], "any", [["a", "b"], ["c"]]),
        ([24, 24, 1, 24, 12, 12, 5, 12], "majority", ["24", "12"]),
        ([0, 0, 1, 0, 0, 0, 0, 0], "any", ["1", "0"]),
        ([[1, 0], [1, 0], [1, 1], [0, 0], *[[0, 1]] * 4], "majority", [["0"], ["1"]]),
        ([0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, np.nan], "last", [3.5, 6.5]),
    ],
)
def test_a_window_gets_one_label_from_its_steps(ys, how, wanted):
    dls = SeqDataLoaders.from_arrays([TRACE[:, : len(ys)]], [ys], window=4, hop=4, window_label=how, valid_pct=0)
    assert [dls.train_ds.decode(sample)[1] for sample in dls.train_ds] == wanted and len(dls.windows) == len(wanted)
