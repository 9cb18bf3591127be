"""What a column of targets means, for sequences and for audio."""

import warnings
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from fastai.data.block import CategoryBlock, MultiCategoryBlock, RegressionBlock

from fastai_varlen.all import AudioDataLoaders, SeqDataLoaders, SeqTargetBlock, WindowDataLoaders, seq_learner
from tests.audio.sounds import ramp

RNG = np.random.default_rng(0)
AGES = RNG.integers(20, 60, 200).tolist()


def saved(ys, gap=None):
    """Two rows for each item, as `read_csv` gives them."""
    rows = [f"{idx}.wav,{y},0.5" for idx, y in enumerate(ys) for _ in range(2)]
    if gap == "row":
        rows.insert(1, ",,")
    elif gap:
        rows[0] = f"0.wav,{' ' * (gap == 'space')},0.5"
    return pd.read_csv(StringIO("\n".join(["id,y,x", *rows])))


def sequences(df, **kwargs):
    return SeqDataLoaders.from_df(df, id_col="id", y_col="y", valid_pct=0, **kwargs)


def steps(df, **kwargs):
    return sequences(df, per_step=True, **kwargs)


def arrays(df, **kwargs):
    return SeqDataLoaders.from_arrays(np.zeros((len(df), 1, 3)), df.y, valid_pct=0, **kwargs)


def audio(df, factory=WindowDataLoaders, **kwargs):
    for name in df.id.dropna().unique():
        ramp(name, 50)
    return factory.from_df(df, **{"valid_pct": 0, **kwargs})


def clips(df, **kwargs):
    return audio(df, AudioDataLoaders, **kwargs)


def task(dls):
    return "amounts" if "MSE" in repr(dls.loss_func) else [str(label) for label in dls.vocab]


def said(load, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return task(load(*args, **kwargs)), [str(one.message) for one in caught if one.category is UserWarning]


@pytest.mark.parametrize(
    "load, gap",
    [
        (sequences, "cell"),
        (sequences, "space"),
        *((load, gap) for load in (sequences, steps, audio, clips) for gap in (None, "row")),
    ],
)
@pytest.mark.parametrize(
    "ys, expected",
    [([120.0, 87.0, 301.0], "amounts"), ([0, 2, 1] * 4, ["0", "1", "2"]), ([True, False], ["False", "True"])],
)
def test_a_gap_never_changes_the_task(load, gap, ys, expected):
    assert said(load, saved(ys, gap)) == (expected, [])


@pytest.mark.parametrize("load", [sequences, steps, arrays, audio, clips])
@pytest.mark.parametrize(
    "ys, chosen",
    [
        ([0.0, 1.0, 2.0], "amounts"),
        ([10.0, 20.0, 30.0] * 8, "amounts"),
        (AGES[:40], "classes"),
        (['"1,5"', '"2,5"'], "classes"),
    ],
)
def test_a_doubtful_guess_is_said_once_and_an_argument_settles_it(load, ys, chosen):
    found, (message,) = said(load, saved(ys))
    assert (found == "amounts") == (chosen == "amounts") and f"read as {chosen}" in message and "y_block=" in message
    assert said(load, saved(ys), y_block=SeqTargetBlock(regression=False) if load is steps else CategoryBlock)[1] == []
    if not isinstance(ys[0], str):
        block = SeqTargetBlock(regression=True) if load is steps else RegressionBlock
        assert said(load, saved(ys), y_block=block) == ("amounts", [])


@pytest.mark.parametrize("load", [sequences, audio, clips])
@pytest.mark.parametrize("ys", [[3, 7, 12] * 4, [1, 2, 3, 4, 5] * 2])
def test_a_gap_that_hides_the_dtype_is_said_unless_pandas_kept_it(load, ys):
    (message,) = said(load, saved(ys, "row"))[1]
    assert "Column 'y'" in message and "gaps" in message
    assert said(load, saved(ys, "row").convert_dtypes()) == (sorted(map(str, set(ys)), key=int), [])
    assert said(load, saved(ys, "row"), y_block=CategoryBlock) == (sorted(map(str, set(ys)), key=int), [])


@pytest.mark.parametrize(
    "ys", [np.arange(1000) % 100, [101, 205, 307] * 9, np.array(AGES) * 1.0, RNG.normal(size=50), ["1", "2"] * 9]
)
def test_clear_targets_draw_no_warning(ys):
    assert said(arrays, pd.DataFrame({"y": ys}))[1] == []


def test_step_labels_keep_their_kind_beside_a_gap():
    def load(ys):
        return SeqDataLoaders.from_arrays([np.zeros(len(y)) for y in ys], ys, valid_pct=0)

    for ys in ([[0, np.nan, 1], [1, 0]], [pd.Series([0, None, 1], dtype="Int64"), pd.Series([1, 0])]):
        assert said(load, ys) == (["0", "1"], [])
    assert "regression=False" in said(load, [np.arange(n) % 3.0 for n in (20, 30)])[1][0]
    assert "'Up' and 'up'" in said(load, [["up", "Up"], ["up"]])[1][0]


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
@pytest.mark.parametrize(
    "columns, kind, first",
    [
        ({"a": [0.5, 2], "b": [1, 3]}, "regression", [0.5, 1]),
        ({"a": [True, False], "b": [0, 1]}, "multi-label", [1, 0]),
        ({"a": [5, 3]}, "classification", 1),
        ({"a": ["y", "x"]}, "classification", 1),
    ],
)
def test_nullable_and_arrow_tables_are_targets(backend, columns, kind, first):
    ys, xs = pd.DataFrame(columns).convert_dtypes(dtype_backend=backend), [np.zeros(5), np.zeros(4)]
    dls = SeqDataLoaders.from_arrays(xs, ys, valid_pct=0)
    assert (dls.schema.target, dls.train_ds[0][1].tolist()) == (kind, first)
    with pytest.raises(ValueError, match="target of item 1"):
        SeqDataLoaders.from_arrays(xs, ys.mask(pd.Series([False, True]), axis=0), valid_pct=0)


def test_target_columns_are_no_steps_although_they_are_as_many():
    dls = SeqDataLoaders.from_df(saved([0.5, 1.5]).assign(z=2.5), id_col="id", y_col=["y", "z"], valid_pct=0)
    assert dls.schema.target == "regression"


@pytest.mark.parametrize(
    "ys, kwargs", [([1.5, 1.6], {}), ([1, 2], {"y_block": RegressionBlock}), ([[0.5, 1], [1, 0.5]], {})]
)
def test_two_amounts_for_one_recording_are_refused(ys, kwargs):
    df = pd.DataFrame({"id": "a.wav", "y": ys, "start": [0, 0.1]})
    for load in (audio, clips):
        with pytest.raises(ValueError, match=r"row 1 \(a.wav\), and .* in row 0"):
            load(df, **kwargs)
    assert audio(df, start_col="start", secs=0.2, **kwargs).train.n == 2
    with pytest.raises(ValueError, match="row 1"):
        audio(df.assign(start=0), start_col="start", secs=0.2, **kwargs)


def test_a_span_takes_no_amount():
    with pytest.raises(ValueError, match="holds 1.5 at position 0. A span takes labels"):
        audio(pd.DataFrame({"id": ["a.wav"], "y": 1.5, "from": 0, "to": 0.3}), start_col="from", end_col="to")


@pytest.mark.parametrize("load", [sequences, arrays, audio, clips])
@pytest.mark.parametrize("wrap", [list, np.array])
@pytest.mark.parametrize(
    "ys, block",
    [
        ([[1, 0, 0, 0], [0, 1, 1, 0]], lambda: MultiCategoryBlock(encoded=True, vocab=list("abcd"))),
        ([[0.5, 0.5], [0.25, 0.75]], RegressionBlock),
        ([[3, 7], [7, 3]], RegressionBlock),
        ([[1, 0, 0, 0], [0, 1, 1, 0]], None),
        ([[0.5, 0.5], [0.25, 0.75]], None),
    ],
)
def test_label_vectors_stay_as_given(load, wrap, ys, block):
    df = pd.DataFrame({"id": ["a.wav", "b.wav"], "y": list(map(wrap, ys)), "x": 0.5})
    assert load(df, y_block=block, shuffle=False).train.batch_of([0, 1])[1].tolist() == ys


def test_lists_of_class_numbers_stay_sets_for_audio():
    assert task(audio(pd.DataFrame({"id": ["a.wav", "b.wav"], "y": [[3, 7], [7, 9]]}))) == ["3", "7", "9"]


@pytest.mark.parametrize(
    "make, doubtful",
    [
        (lambda n: 80 + RNG.normal(size=n).cumsum(), True),
        (lambda n: RNG.normal(500, 100, n), True),
        (lambda n: RNG.integers(60, 100, n), True),
        (lambda n: RNG.integers(1, 500, n), False),
        (lambda n: RNG.zipf(1.3, n) % 1000, False),
    ],
)
def test_readings_that_would_become_tokens_draw_a_warning(make, doubtful):
    dls = SeqDataLoaders.from_arrays([make(n).astype(int) for n in range(40, 60)], ["a", "b"] * 10)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert hasattr(seq_learner(dls).model.stem, "embedding")
    assert ['"n_tokens": None' in str(one.message) for one in caught] == [True] * doubtful
    assert not hasattr(seq_learner(dls, config={"n_tokens": None}).model.stem, "embedding")


@pytest.mark.parametrize("load", [sequences, audio, clips])
@pytest.mark.parametrize("odd", ["1,301.0", "#DIV/0!", "$13.5", "13.5 kg", "(13.5)"])
def test_the_cell_that_turns_amounts_into_text_is_named(load, odd):
    (message,) = said(load, saved([120.5, 87.0, f'"{odd}"']))[1]
    assert f"numbers as text, such as {odd!r}" in message


def test_a_gap_changes_nothing_in_a_narrow_column_or_a_list_of_one():
    df = saved([0, 2, 1] * 4, "cell")
    assert said(sequences, df.astype({"y": "float32"})) == (["0", "1", "2"], [])
    assert task(SeqDataLoaders.from_df(df, id_col="id", y_col=["y"])) == ["0", "1", "2"]


@pytest.mark.parametrize("load", [sequences, arrays, audio, clips])
@pytest.mark.parametrize("wrap", [list, tuple, set])
def test_a_cell_may_hold_several_labels(load, wrap):
    df = pd.DataFrame({"id": ["a.wav", "b.wav"], "y": [wrap("pq"), wrap("q")], "x": 0.5})
    assert load(df, shuffle=False).train.batch_of([0, 1])[1].tolist() == [[1, 1], [0, 1]]
