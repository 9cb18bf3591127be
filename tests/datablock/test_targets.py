"""What a column of targets means. `test_every_factory` shows that each factory reads it through `read_targets`."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest
from fastai.data.block import CategoryBlock, MultiCategoryBlock, RegressionBlock

from fastai_varlen.all import AudioDataLoaders, SeqDataLoaders, SeqTargetBlock, WindowDataLoaders
from fastai_varlen.datablock.targets import kind_of, read_targets
from tests.audio.sounds import ramp

RNG = np.random.default_rng(0)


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
    return "amounts" if "regression" in kind_of(dls) else [str(label) for label in dls.vocab]


def encoded(ys, *args, **kwargs):
    """The kind, the vocabulary, and each target as a model gets it."""
    targets = read_targets(ys, *args, **kwargs)
    tfms, values = targets.block.type_tfms, list(targets.values)
    for tfm in tfms:
        tfm = tfm() if isinstance(tfm, type) else tfm
        tfm.c = len(getattr(tfms[0], "vocab", None) or ())
        values = list(map(tfm, values))
    return targets.kind, list(getattr(tfms[0], "vocab", None) or ()), [value.tolist() for value in values]


@pytest.mark.parametrize(
    "ys, kind",
    [
        (np.arange(1000) % 100, "classification"),
        (RNG.zipf(1.5, 3000).clip(max=40), "classification"),
        ([1, 2, 3, 4, 5] * 9, "classification"),
        ([-1, 1] * 9, "classification"),
        ([1, 2, 3, 4, 5, 6, 7, 12, 13, 16, 17, 24] * 9, "classification"),
        (RNG.integers(18, 90, 300), "regression"),
        (RNG.normal(50, 12, 5000).round().astype(int), "regression"),
        (RNG.integers(50_000, 900_000, 200), "regression"),
        ([120, 87, 301], "regression"),
        ([10, 20, 30] * 8, None),
        ([101, 205, 307] * 9, None),
        (np.arange(300) % 30 + 200, None),
        (RNG.poisson(7, 2000), None),
    ],
)
def test_whole_numbers_are_read_by_their_values_and_not_their_dtype(ys, kind):
    for values in (np.array(ys), np.array(ys, float), pd.Series(ys, dtype="Int64")):
        if kind is None:
            with pytest.raises(ValueError, match="y_block="):
                read_targets(values)
        else:
            assert read_targets(values).kind == kind
    assert read_targets(pd.Series(ys, dtype="category")).kind == "classification"


@pytest.mark.parametrize(
    "load, gap", [(sequences, "cell"), (sequences, "space"), (sequences, "row"), (steps, "row"), (clips, "row")]
)
def test_a_gap_never_changes_the_task(load, gap):
    for ys, expected in [
        ([0, 2, 1] * 4, ["0", "1", "2"]),
        ([True, False], ["False", "True"]),
        ([1.5, 87.0], "amounts"),
    ]:
        assert task(load(saved(ys, gap))) == task(load(saved(ys))) == expected
    for df in (saved([40.0, 77.0, 114.0] * 8, gap), saved([40.0, 77.0, 114.0] * 8)):
        with pytest.raises(ValueError, match="classes or amounts"):
            load(df)


def test_an_items_rows_do_not_count_as_repeats_of_its_amount():
    assert task(sequences(saved([120, 87, 301], "row"))) == "amounts"


@pytest.mark.parametrize("odd", ["1,301.0", "#DIV/0!", "$13.5", "13.5 kg", "(13.5)"])
def test_the_cell_that_turns_amounts_into_text_is_named(odd):
    df = saved([120.5, 87.0, f'"{odd}"'])
    with pytest.raises(ValueError, match="y_block=CategoryBlock") as caught:
        sequences(df)
    assert repr(odd) in str(caught.value) and len(task(sequences(df, y_block=CategoryBlock))) == 3


@pytest.mark.parametrize("ys", [["1", "2"] * 9, ["1.0", "2.0", "3.0"], ["0.5 mg", "1 mg"] * 9, ["007", "042"]])
def test_labels_that_are_spelt_with_digits_are_classes(ys):
    assert encoded(ys)[:2] == ("classification", sorted(set(ys)))


def test_step_labels_are_read_by_the_same_rules():
    def load(ys, **kwargs):
        return task(SeqDataLoaders.from_arrays([np.zeros(len(y)) for y in ys], ys, valid_pct=0, **kwargs))

    for ys in ([[0, np.nan, 1], [1, 0]], [pd.Series([0, None, 1], dtype="Int64"), pd.Series([1, 0])]):
        assert load(ys) == ["0", "1"]
    assert load([np.arange(n) % 3.0 for n in (20, 30)]) == ["0", "1", "2"]
    assert load([np.arange(n)[::-1] for n in range(50, 70)]) == "amounts"
    assert load([np.arange(n)[::-1].clip(max=25) for n in range(90, 99)]) == "amounts"
    assert len(load([RNG.integers(30, size=n) for n in range(90, 99)])) == 30
    assert load([["up ", "down", "up"], ["up"]]) == ["down", "up"]
    with pytest.raises(ValueError, match=r"'Up' and 'up'.*SeqTargetBlock\(vocab="):
        load([["up", "Up"], ["up"]])
    assert load([["up", "Up"], ["up"]], y_block=SeqTargetBlock(vocab=["up", "Up"])) == ["up", "Up"]
    doubtful = [RNG.choice([10, 20, 30], n) for n in (20, 30)]
    with pytest.raises(ValueError, match=r"regression=False.*regression=True"):
        load(doubtful)
    assert load(doubtful, y_block=SeqTargetBlock(regression=False)) == ["10", "20", "30"]
    assert load(doubtful, y_block=SeqTargetBlock(regression=True)) == "amounts"


@pytest.mark.parametrize(
    "ys, block, kind",
    [
        (RNG.normal(size=(40, 6)), RegressionBlock, "regression"),
        (RNG.integers(2, size=(40, 6)), MultiCategoryBlock, "multi-label"),
    ],
)
def test_as_many_targets_as_steps_in_every_item_need_a_block(ys, block, kind):
    xs = [RNG.normal(size=6)] * 40
    for given in (ys, list(ys)):
        with pytest.raises(ValueError, match="y_block=SeqTargetBlock.*RegressionBlock"):
            SeqDataLoaders.from_arrays(xs, given)
        whole = SeqDataLoaders.from_arrays(xs, given, y_block=block, valid_pct=0)
        assert kind_of(whole) == kind and np.allclose(whole.train_ds[0][1], ys[0])
        assert kind_of(SeqDataLoaders.from_arrays(xs, given, y_block=SeqTargetBlock)) != kind
    assert kind_of(SeqDataLoaders.from_arrays(xs, pd.DataFrame(ys))) == kind


def test_class_labels_keep_their_names_and_order():
    datasets = pytest.importorskip("datasets")
    classes = datasets.ClassLabel(names=["O", "B", "I", "E"])
    features = {"x": datasets.List(datasets.Value("float32")), "y": classes, "tags": datasets.List(classes)}
    rows = {"x": [[0.5] * 3, [0.5] * 2], "y": [3, 0], "tags": [[0, 3, 0], [3, 3]]}
    data = datasets.Dataset.from_dict(rows, datasets.Features(features))
    for name, first in (("y", 3), ("tags", [0, 3, 0])):
        dls = SeqDataLoaders.from_arrays(data["x"], data[name], valid_pct=0)
        assert (task(dls), dls.train_ds[0][1].tolist()) == (classes.names, first)
    long = datasets.Dataset.from_dict({"id": [0, 0, 1], "x": [0.5] * 3, "y": [3, 3, 0]}).cast_column("y", classes)
    assert task(sequences(long)) == task(steps(long)) == classes.names
    assert encoded(data["y"], RegressionBlock)[2] == [3, 0]


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
@pytest.mark.parametrize(
    "columns, kind, first",
    [
        ({"a": [0.5, 2], "b": [1, 3]}, "regression", [0.5, 1]),
        ({"a": [True, False], "b": [0, 1]}, "multi-label", [1, 0]),
        ({"a": [2, 1]}, "classification", 1),
        ({"a": ["y", "x"]}, "classification", 1),
    ],
)
def test_nullable_and_arrow_tables_are_targets(backend, columns, kind, first):
    ys = pd.DataFrame(columns).convert_dtypes(dtype_backend=backend)
    found, _, values = encoded(ys)
    assert (found, values[0]) == (kind, first)
    with pytest.raises(ValueError, match="target of item 1"):
        read_targets(ys.mask(pd.Series([False, True]), axis=0))


@pytest.mark.parametrize(
    "ys, kwargs, second",
    [
        ([["p", "q"], ["q"]], {}, 0),
        ([("p", "q"), {"q"}], {}, 0),
        (["['p', 'q']", "['q']"], {}, 0),
        (["p; q", "q;"], {"label_delim": ";"}, 0),
        (pd.DataFrame({"p": [1, 0], "q": [1, 1]}), {}, 0),
        (pd.DataFrame({"p": [1, None], "q": [1, 1]}), {}, 0),
        (pd.DataFrame({"q": [1, 1], "p": [1, 0]}), {"vocab": ["p", "q"]}, 0),
        (pd.DataFrame({"one": ["p", "q"], "other": ["q", None]}), {}, 0),
        ([{"p": 1, "q": 1}, {"p": 0.25, "q": 1}], {}, 0.25),
        (pd.DataFrame({"sure": [["p", "q"], "q"], "maybe": [None, "p"]}), {"label_wgts": [1, 0.25]}, 0.25),
        (pd.DataFrame({"p": [1, 0.25], "q": [1, 1]}), {"y_block": MultiCategoryBlock}, 0.25),
    ],
)
def test_several_labels_in_any_form(ys, kwargs, second):
    assert encoded(ys, **kwargs) == ("multi-label", ["p", "q"], [[1, 1], [second, 1]])


def test_lists_of_whole_numbers_need_a_block():
    ys = [[3, 7], [9, 7]]
    with pytest.raises(ValueError, match="y_block=MultiCategoryBlock.*y_block=RegressionBlock"):
        read_targets(ys)
    assert encoded(ys, MultiCategoryBlock) == ("multi-label", [3, 7, 9], [[1, 1, 0], [0, 1, 1]])
    assert encoded(ys, RegressionBlock)[2] == encoded(np.array(ys))[2] == ys


def test_a_label_that_only_validation_has_is_in_the_vocabulary():
    dls = SeqDataLoaders.from_arrays([np.zeros(3)] * 3, list("aab"), splits=([0, 1], [2]), y_block=CategoryBlock)
    assert dls.valid_ds[0][1] == 1


@pytest.mark.parametrize("load", [sequences, arrays, audio, clips])
def test_label_vectors_stay_as_given(load):
    for ys, block in [
        ([[1, 0, 0, 0], [0, 1, 1, 0]], MultiCategoryBlock(encoded=True, vocab=list("abcd"))),
        ([[1, 0, 0, 0], [0, 1, 1, 0]], None),
        ([[0.5, 0.5], [0.25, 0.75]], None),
        ([[3, 7], [7, 3]], RegressionBlock),
    ]:
        df = pd.DataFrame({"id": ["a.wav", "b.wav"], "y": list(map(np.array, ys)), "x": 0.5})
        assert load(df, y_block=block, shuffle=False).train.batch_of([0, 1])[1].tolist() == ys


@pytest.mark.parametrize(
    "ys, kwargs", [([1.5, 1.6], {}), ([1, 2], {"y_block": RegressionBlock}), ([[0.5, 1], [1, 0.5]], {})]
)
def test_two_amounts_for_one_recording_are_refused(ys, kwargs):
    df = pd.DataFrame({"id": "a.wav", "y": ys, "start": [0, 0.1]})
    for load in (audio, clips):
        with pytest.raises(ValueError, match=r"in row 1.*in row 0"):
            load(df, **kwargs)
    assert audio(df, start_col="start", secs=0.2, **kwargs).train.n == 2


def test_a_span_takes_no_amount():
    with pytest.raises(ValueError, match="row 0.*the amount 1.5"):
        audio(pd.DataFrame({"id": ["a.wav"], "y": 1.5, "from": 0, "to": 0.3}), start_col="from", end_col="to")
