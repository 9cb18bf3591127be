"""Next-item recommendation: its loaders, models and loss."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import OptimWrapper
from torch import nn

from fastai_varlen.all import (
    HistoryDataLoaders,
    HistoryDL,
    HitAtK,
    Interactions,
    MaskedConv,
    MRRAtK,
    NextItemGRU,
    NextItemLoss,
    NextItemModel,
    NextItemTransformer,
    RankingDataLoaders,
    check_loader,
    ranking_learner,
    recommend,
)
from tests.collab.test_learner import ByCode
from tests.collab.test_loaders import FILMS, decoded, watched
from tests.collab.test_negatives import trained_on
from tests.toys import quiet


def loaders(df=None, **kwargs):
    return HistoryDataLoaders.from_df(
        watched() if df is None else df, **{"time_col": "time", "seed": 0, "export_seen": True, **kwargs}
    )


def series():
    """Each user watches 5 to 12 of the episodes e00 to e19, in a row."""
    rows = [(f"u{u}", f"e{(u + t) % 20:02}", t) for u in range(60) for t in range(5 + u % 8)]
    return pd.DataFrame(rows, columns=["user", "episode", "time"]).sample(frac=1, random_state=0)


def trained(model=None, epochs=5, **kwargs):
    learn = quiet(ranking_learner(loaders(series(), bs=12, **kwargs), model, n_factors=16, metrics=HitAtK(1)))
    learn.fit_one_cycle(epochs, 0.03)
    return learn


class HistoryByCode(ByCode):
    def forward(self, history, items, lens):
        scores = (items if items.shape[1] else torch.arange(40).expand(len(items), -1)) * self.scale
        return scores[:, None].expand(-1, history.shape[1], -1) if self.training else scores


@pytest.mark.parametrize("max_len", [1, 3, None, 10**12])
@pytest.mark.parametrize("n_neg", [0, 4])
def test_each_training_interaction_but_the_first_is_a_target_once(max_len, n_neg):
    dls = loaders(max_len=max_len, n_neg=n_neg, bs=7)
    rows = decoded(dls.train)
    expected = [(100 + u + t, 101 + u + t) for u in range(30) for t in range(u % 9)]
    assert sorted(pair for history, after in rows for pair in zip(history, after, strict=True)) == sorted(expected)
    assert max(len(history) for history, _ in rows) == min(max_len or 8, 8)


def test_the_last_two_interactions_are_held_out_after_their_histories():
    df = pd.DataFrame({"user": list("xxxxxxyyz"), "film": list("fedcbaabg"), "time": [6, 5, 4, 3, 2, 1, 1, 2, 1]})
    dls = loaders(df, max_len=3)
    valid, test = ([tuple(map("".join, row)) for row in decoded(dl)] for dl in dls.loaders[1:])
    assert valid == [("bcd", "e", "fg"), ("a", "b", "cdefg")]
    assert test == [("bcd", "f", "g")]  # no training row has e, so the history skips it
    assert loaders(df, test_pct=0).test is None


@pytest.mark.parametrize("kwargs", [{}, {"val_n_neg": 7}, {"split": "time", "valid_pct": 0.3}])
def test_histories_and_users_are_evaluated_by_one_protocol(kwargs):
    kwargs = {"split": "leave_one_out", "test_pct": 0.1, "items": range(100, 140), **kwargs}
    by_user = RankingDataLoaders.from_df(watched(), time_col="time", seed=0, **kwargs)
    learners = [
        quiet(ranking_learner(dls, model, metrics=[HitAtK(3), MRRAtK(40)]))
        for dls, model in ((by_user, ByCode()), (loaders(max_len=2, **kwargs), HistoryByCode()))
    ]
    for ds_idx in (1, 2):
        np.testing.assert_allclose(*(learn.validate(ds_idx)[1:] for learn in learners))
        torch.testing.assert_close(*(learn.get_preds(ds_idx) for learn in learners), equal_nan=True)


def test_seen_items_do_not_compete_and_ties_do_not_help():
    df = pd.DataFrame({"user": "al", "film": range(100, 110), "time": range(10)})
    dls = loaders(df, max_len=2, items=range(100, 140))
    assert quiet(ranking_learner(dls, HistoryByCode(), metrics=HitAtK(1))).validate(2)[1] == 1
    assert quiet(ranking_learner(dls, HistoryByCode(0.0), metrics=HitAtK(30))).validate(2)[1] == 0


def test_the_loaders_keep_the_contract():
    full, sampled = loaders(bs=4, max_len=4, val_bs=5), loaders(bs=4, n_neg=3, val_n_neg=4, val_bs=5, wgts="time")
    for dl in (full.train, full.valid, sampled.valid):
        check_loader(dl, num_workers=0)
    check_loader(sampled.train)


@pytest.mark.parametrize("dist", ["uniform", "popularity"])
def test_a_sampled_softmax_estimates_the_full_one(dist):
    df = pd.concat([watched(), watched().query("user == 'u08'").assign(time=lambda df: df.time + 20)[:3]])
    full, sampled = (loaders(df, **kw).train for kw in ({}, {"n_neg": 4000, "dist": dist}))
    scores, row = torch.randn(full.data.n_items), [int(full.windows.lens.argmax())]
    _, items, *targets = sampled.batch_of(row)
    n_steps, seen = targets[0].shape[1], full.data.of_users(full.windows.users[row])[1]
    assert not np.isin(items[0, -4000:], seen).any()
    scores[np.setdiff1d(np.arange(len(scores)), full.data.item_codes)] = -20  # popularity never draws these
    expected = NextItemLoss("none")(scores.expand(n_steps, -1), *full.batch_of(row)[2:])
    torch.testing.assert_close(
        NextItemLoss("none")(scores[items].expand(n_steps, -1), *targets), expected, atol=0.06, rtol=0
    )


def test_the_loss_is_the_weighted_mean_over_real_steps():
    df = watched().assign(plays=lambda df: df.film % 3)
    dls = loaders(df, wgts="plays")
    _, _, targets, offsets, wgts = dls.train.batch_of(np.arange(dls.train.n))
    real, scores = targets >= 0, torch.randn(*targets.shape, len(dls.catalog.items))
    plays = torch.tensor(dls.catalog.items.values[targets[real]] % 3)
    expected = (F.cross_entropy(scores[real], targets[real], reduction="none") * plays).sum() / plays.sum()
    for given in (scores, scores[real]):
        torch.testing.assert_close(NextItemLoss()(given, targets, offsets, wgts), expected)


@pytest.mark.parametrize("kind", [NextItemTransformer, NextItemGRU])
@pytest.mark.parametrize("n_candidates", [0, 5])
def test_packed_padded_and_single_histories_score_alike(kind, n_candidates):
    model = kind(loaders(item_features=FILMS).catalog, 8, n_layers=2, dropout=0).double()
    nn.init.normal_(model.items.own.weight)
    lens = torch.tensor([1, 300, 4, 2, 4, 9])
    history, items = torch.randint(30, (6, 300)), torch.randint(30, (6, n_candidates))
    results = []
    for pack in (True, False):
        scores = model(history, items, lens, pack=pack)
        results.append((scores, torch.autograd.grad(scores.square().mean(), list(model.parameters()))))
    torch.testing.assert_close(*results)
    model.eval()
    steps = [(row, end) for row, n in enumerate(lens) for end in range(1, n + 1)]
    assert len(scores) == len(steps)
    for at in (0, 1, 2, 150, 300, 301, 306, 319):
        row, end = steps[at]
        torch.testing.assert_close(scores[at], model(history[None, row, :end], items[None, row])[0])
    torch.testing.assert_close(model(history, items, lens), scores[lens.cumsum(0) - 1])


@pytest.mark.parametrize(
    "model, kwargs",
    [("transformer", {}), (None, {"max_len": 4}), ("attention", {"n_neg": 5, "val_n_neg": 6, "max_len": None})],
)
def test_a_learner_finds_the_next_episode_and_exports(model, kwargs):
    learn = trained(model, **kwargs)
    assert learn.validate(2)[1] == learn.validate(0)[1] == 1
    learn.export()
    loaded = load_learner("export.pkl")
    for one in (learn, loaded):
        assert recommend(one, ["u1", "u0"], 1).episode.tolist() == ["e07", "e05"]
        assert one.predict("u0", 1, exclude="train")[0] == ["e03"]
        assert one.predict(["e18", "e19"], 1)[0] == ["e00"]
    pd.testing.assert_frame_equal(recommend(loaded), recommend(learn))


def test_fastais_tools_work_on_a_next_item_learner(workers, monkeypatch):
    learn = trained(epochs=3, n_neg=3 * workers, max_len=6)
    small = learn.dls.valid.new(bs=50, shuffle=True, num_workers=workers)
    found, expected = (learn.get_preds(dl=dl, with_input=True, with_loss=True) for dl in (small, learn.dls.valid))
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert found[3].mean().item() == pytest.approx(learn.validate()[0]) and learn.dls.train.epoch == 3
    assert len(learn.get_preds(0)[0]) == learn.dls.train.n
    for ds_idx in range(3):
        shown = learn.show_results(ds_idx, max_n=4, k=3, show=False)
        assert shown.columns[0] == "history" and all(row.positives[0] in row.recommended for row in shown.itertuples())
    interp, tables = Interpretation.from_learner(learn), []
    _, places, (user,) = interp.top_losses(1, items=True)
    monkeypatch.setattr("fastai_varlen.collab.loaders.display_df", tables.append)
    interp.show_results(places)
    assert tables[0].positives.tolist() == [series().query("user == @user").sort_values("time").episode.iloc[-2]]
    assert "Embedding" in learn.summary()
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    learn.fit(1, 1e-4, cbs=[GradientAccumulation(20), GradientClip()])
    assert learn.dls.train.epoch == 4 and learn.recorder.values[-1][-1] > 0.9


def test_an_export_holds_no_history_unless_asked():
    learn = quiet(ranking_learner(HistoryDataLoaders.from_df(series(), time_col="time", bs=12), n_factors=16))
    learn.fit_one_cycle(5, 0.03)
    learn.export()
    loaded = load_learner("export.pkl")
    assert loaded.dls.parts is None and not any(len(dl.dataset.data) for dl in loaded.dls.loaders)
    with pytest.raises(ValueError, match="histories=.*export_seen=True"):
        recommend(loaded, "u0", exclude=None)
    assert recommend(loaded, histories=[["e03", "e04"]], k=1).episode.tolist() == ["e05"]


class Recent(nn.Module):
    """A body that cannot be packed."""

    def __init__(self):
        super().__init__()
        self.conv = MaskedConv(16, 16, 2, causal=True)

    def forward(self, x, lens):
        return x + self.conv(x, lens)


def test_a_next_item_learner_follows_later_changes_to_its_loaders():
    learn = quiet(ranking_learner(dls := loaders(items=range(100, 140)), n_factors=4))
    dls.train.bs, dls.train.n_neg = 9, 100
    assert [(len(items), items.shape[1] > 100) for _, items, *_ in trained_on(learn)] == [
        (9, True),
        (9, True),
        (8, True),
    ]


def test_training_computes_only_the_real_steps():
    learn, inputs = quiet(ranking_learner(loaders(), "transformer", n_factors=4)), []
    learn.model.body.register_forward_pre_hook(lambda body, args: inputs.append(args[0]))
    ((history, *_),) = trained_on(learn)
    assert len(inputs[0].steps()) == learn.dls.train.windows.lens.sum() < history.numel()


def test_a_body_of_your_own_trains():
    dls = loaders(series(), bs=12)
    learn = quiet(ranking_learner(dls, NextItemModel(dls.catalog, Recent(), 16), metrics=HitAtK(1)))
    learn.fit_one_cycle(6, 0.03)
    assert learn.recorder.values[-1][-1] == 1


def test_a_large_catalogue_is_sampled_and_trained_without_copies_of_its_table(monkeypatch):
    assert loaders(items=range(20_001)).train.n_neg == 256 and loaders(items=range(20_000)).train.n_neg == 0
    monkeypatch.setattr("fastai_varlen.collab.learner._LARGE_MODEL", 0)
    learn = trained(n_neg=5)
    assert isinstance(learn.opt, OptimWrapper) and learn.recorder.values[-1][-1] == 1
    learn.load(learn.save("weights").stem).fit(1, 1e-4)
    learn.export()
    assert load_learner("export.pkl").predict(["e03"], 1)[0] == ["e04"]


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"time_col": None}, "Pass `time_col=`"),
        ({"max_len": 0}, "`max_len` must be"),
        ({"split": "ratio"}, "`split` must be one of"),
        ({"dist": "popularity"}, "Pass `n_neg=` too"),
        ({"df": watched().eval("first = time == 0"), "valid_col": "first"}, "'u00' with film 100.*hold the future"),
        ({"df": watched().query("time < 3")}, "No user has two training rows"),
    ],
)
def test_what_cannot_give_histories_is_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        loaders(**kwargs)


def test_a_model_must_suit_its_loaders():
    with pytest.raises(ValueError, match="needs `HistoryDataLoaders`"):
        ranking_learner(RankingDataLoaders.from_df(watched()), "gru")
    with pytest.raises(TypeError, match=r"forward\(history, items, lens\)"):
        ranking_learner(loaders(), ByCode())
    with pytest.raises(TypeError, match="subclass `NextItemLoss`"):
        ranking_learner(loaders(), loss_func=CrossEntropyLossFlat())
    assert len(ranking_learner(loaders(), "gru", config={"n_layers": 3}).model.body[0].ahead) == 3


def test_a_row_for_each_prefix_can_hold_whole_histories():
    dl = HistoryDL(Interactions.from_df(watched(), time_col="time"), max_len=None)
    assert max(len(history) for history, _ in decoded(dl)) == 10


def plays():
    """Each user plays three songs of their own in turn."""
    rows = [(f"u{u}", f"s{u % 10}-{t % 3}", t) for u in range(40) for t in range(8 + u % 3)]
    return pd.DataFrame(rows, columns=["user", "song", "time"])


@pytest.mark.parametrize("kwargs", [{}, {"n_neg": 20, "val_n_neg": 29}], ids=["full", "sampled"])
def test_every_repeat_is_kept_and_can_be_recommended(kwargs):
    dls = HistoryDataLoaders.from_df(plays(), time_col="time", bs=8, **kwargs)
    assert sum(map(len, dls.parts)) == len(plays())
    assert not dls.test.one_batch()[2].isnan().any()
    learn = quiet(ranking_learner(dls, n_factors=16, metrics=HitAtK(1)))
    learn.fit_one_cycle(8, 0.03)
    learn.export()
    assert learn.validate(2)[1] == 1 and learn.predict("u0", 1)[0] == ["s0-2"]
    assert load_learner("export.pkl").predict(["s3-0", "s3-1", "s3-2"], 1)[0] == ["s3-0"]
    assert not {"s0-0", "s0-1", "s0-2"} & set(recommend(learn, "u0", 30, exclude="all").song)


def test_a_stray_repeat_does_not_bring_seen_items_back():
    dls = loaders(pd.concat([series(), series()[:2]]))
    assert sum(map(len, dls.parts)) == len(series()) + 2
    assert len(recommend(quiet(ranking_learner(dls)), "u0", 20)) == 15


@pytest.mark.parametrize("factory", [RankingDataLoaders, HistoryDataLoaders])
def test_the_popular_baseline_ranks_by_training_counts(factory):
    rows = [(user, film, -film) for user in range(8) for film in range(user + 3)]
    df = pd.DataFrame(rows, columns=["user", "film", "time"])
    dls = factory.from_df(df, time_col="time", split="leave_one_out", test_pct=0, items=range(12))
    learn = quiet(ranking_learner(dls, "popular", metrics=MRRAtK(12)))
    before = learn.validate()
    learn.fit(1)
    assert learn.validate() == before
    assert recommend(learn, 0, 3).film.tolist() == [3, 4, 5]
    assert recommend(learn, histories=[[1, 3]], k=3).film.tolist() == [2, 4, 5]


def test_the_default_model_is_the_gru_and_still_takes_a_transformers_weights():
    old = trained("transformer", epochs=2)
    old.save("old")
    learn = quiet(ranking_learner(old.dls, n_factors=16))
    assert learn.model.state_dict().keys() == ranking_learner(old.dls, "gru").model.state_dict().keys()
    pd.testing.assert_frame_equal(recommend(learn.load("old")), recommend(old))
    before = [weights.clone() for weights in learn.model.body.parameters()]
    learn.fit(1)
    assert not any(map(torch.equal, before, learn.model.body.parameters()))
    with pytest.raises(RuntimeError, match="state_dict"):
        ranking_learner(old.dls, "gru", n_factors=16).load("old")


def test_users_who_are_held_out_whole_are_asked_for_their_last_item():
    dls = loaders(series(), group_col="user", valid_pct=0.2)
    train, valid, test = (set(part.to_df().user) for part in dls.parts)
    assert (len(train | valid | test), len(train) + len(valid) + len(test)) == (60, 60) and 8 < len(valid) < 16
    seen = series().sort_values("time").groupby("user").episode.agg(list)
    assert sorted(history + last for history, last, _ in decoded(dls.valid)) == sorted(seen[list(valid)])
