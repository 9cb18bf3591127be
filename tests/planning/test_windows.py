import numpy as np
import pytest

from fastai_varlen.items.windows import TAILS, StepGrid, window_weights


@pytest.mark.parametrize("tail", TAILS)
def test_many_sequences_are_cut_as_each_one_is(tail):
    rng = np.random.default_rng(0)
    for width, hop, min_tail in rng.integers(1, 20, (30, 3)):
        grid, lens = StepGrid(width, hop, tail, min_tail // 3), rng.integers(1, 60, 6)
        owners, starts, real = grid.cut(lens)
        assert starts.tolist() == [start for length in lens for start in grid.starts(length)]
        assert (real > 0).all() and (starts + real <= lens[owners]).all()
        if tail != "drop" and hop <= width:
            assert (
                lens - np.maximum.reduceat(starts + real, np.flatnonzero(starts == 0)) < max(min_tail // 3, 1)
            ).all()


def test_no_sequences_give_no_windows_and_too_many_are_refused():
    owners, starts, lens = StepGrid(3, 1).cut([])
    assert len(window_weights(owners, starts, starts + lens)) == 0
    with pytest.raises(ValueError, match="too many"):
        StepGrid(1, 1).cut([10**12])


@pytest.mark.parametrize("tail", ["pad", "all", "shift"])
@pytest.mark.parametrize("hop", [40, 50, 100])
def test_one_more_step_adds_little_weight(tail, hop):
    owners, starts, lens = StepGrid(100, hop, tail).cut(np.arange(201, 420))
    order = np.random.default_rng(0).permutation(len(owners))
    totals = np.bincount(owners[order], window_weights(owners[order], starts[order], (starts + lens)[order]))
    np.testing.assert_allclose(np.diff(totals), 1 / hop)
