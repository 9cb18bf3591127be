"""Next-item models, hard negatives and recommendations for histories, on the pretend device."""

import pandas as pd
import pytest
from fastai.callback.core import Callback
from fastai.learner import load_learner

from fastai_varlen.all import HistoryDataLoaders, RankingDataLoaders, ranking_learner, recommend
from tests.collab.test_learner import FEATURES, tastes
from tests.devices.test_learners import OnlyOnTheDevice
from tests.toys import quiet


class Waits(Callback):
    """Where the host waits for the device, from the start of a training batch to its loss."""

    order, run_valid = -20, False

    def __init__(self, gpu):
        self.gpu, self.found = gpu, []

    def before_batch(self):
        self.gpu.syncs.clear()

    def after_loss(self):
        self.found += self.gpu.syncs


@pytest.mark.parametrize(
    "factory, model, kwargs",
    [
        (HistoryDataLoaders, "transformer", {}),
        (HistoryDataLoaders, "gru", {"n_neg": 3, "val_n_neg": 3, "item_features": FEATURES["item_features"]}),
        (RankingDataLoaders, None, {"n_candidates": 3, **FEATURES}),
    ],
)
def test_a_recommender_works_there_and_its_export_gives_the_same_on_the_host(gpu, factory, model, kwargs):
    learn = quiet(
        ranking_learner(factory.from_df(tastes(), time_col="time", export_seen=True, **kwargs), model, n_factors=4)
    )
    learn.fit(1, cbs=[OnlyOnTheDevice(), waits := Waits(gpu)])
    assert factory is RankingDataLoaders or not waits.found
    assert len(learn.show_results(max_n=2, show=False)) == len(learn.dls.show_batch(max_n=2, show=False)) == 2
    assert len(learn.get_preds(with_input=True, with_loss=True)[1]) == 40
    learn.export()
    for asked in ({"users": ["u0", "u3"]}, {"histories": [["f1", "f2"], ["f3"]], "candidates": ["f2", "f7", "f8"]}):
        there, here = (recommend(one, k=2, **asked) for one in (learn, load_learner("export.pkl")))
        pd.testing.assert_frame_equal(there, here, atol=1e-4)
