import numpy as np
import pytest
import torch

from fastai_varlen.items.windows import TAILS, StepGrid, Windows


@pytest.mark.parametrize("tail", TAILS)
def test_windows_lie_inside_their_items_and_leave_out_less_than_min_tail(tail):
    rng = np.random.default_rng(0)
    for width, hop, min_tail in rng.integers(1, 20, (30, 3)):
        lens = rng.integers(1, 60, 6)
        windows = StepGrid(width, hop, tail, min_tail // 3).cut(lens)
        assert (windows.lens > 0).all() and (windows.ends <= lens[windows.owners]).all()
        if tail != "drop" and hop <= width:
            reach = np.maximum.reduceat(windows.ends, np.flatnonzero(windows.starts == 0))
            assert (lens - reach < max(min_tail // 3, 1)).all()


@pytest.mark.parametrize("tail", TAILS)
def test_a_sliver_gets_no_window(tail):
    assert StepGrid(500, 500, tail).cut([6002]).starts.tolist() == list(range(0, 6000, 500))
    assert StepGrid(500, 500, tail).covering().cut([6002]).ends[-1] == 6002


def test_no_items_give_no_windows_and_too_many_are_refused():
    assert StepGrid(3, 1).cut([]).join(np.zeros((0, 2))).shape == (0, 2)
    with pytest.raises(ValueError, match="hop"):
        StepGrid(1, 1).cut([10**12])


@pytest.mark.parametrize("tail", ["pad", "all", "shift"])
@pytest.mark.parametrize("hop", [40, 100])
def test_one_more_step_adds_little_weight(tail, hop):
    windows = StepGrid(100, hop, tail, 0).cut(np.arange(201, 420))
    shuffled = windows.take(np.random.default_rng(0).permutation(len(windows.owners)))
    np.testing.assert_allclose(np.diff(np.bincount(shuffled.owners, shuffled.weights())), 1 / hop)


@pytest.mark.parametrize("agg, wanted", {"mean": 3, "max": 6, "topk": 4, "centre": 6}.items())
def test_scores_of_windows_in_any_order_are_joined(agg, wanted):
    windows = Windows(np.array([1, 0, 0, 0, 0]), np.array([0, 2.0, 0, 1, 3]), np.ones(5))
    joined = windows.join(np.array([[7], [6], [1], [2], [np.nan]], np.float32), agg, k=2)
    assert joined.tolist() == [[wanted], [7]] and joined.dtype == np.float32


@pytest.mark.parametrize(
    "agg, wanted",
    {"mean": [1, 3, 3, 4, 3], "max": [1, 5, 5, 5, 3], "topk": [1, 3, 4, 4, 3], "centre": [1, 1, 5, 3, 3]}.items(),
)
def test_scores_of_steps_are_joined(agg, wanted):
    scores = [torch.full((steps, 1), value) for steps, value in [(3, 1.0), (3, 5.0), (3, 3.0), (2, 9.0)]]
    long, short = StepGrid(3, 1).cut([5, 2]).join_steps(scores, agg, k=2)
    assert long.flatten().tolist() == wanted and short.flatten().tolist() == [9, 9]
