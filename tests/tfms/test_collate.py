import sys
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from functools import partial

import numpy as np
import pytest
import tensordict
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torch.utils.data import DataLoader

from fastai_varlen.all import TensorSeq, collate
from tests.dict_toys import KEYS, Record, as_tensorclass, as_tensordict, record

Pair = namedtuple("Pair", "x y")
PATHS = ["a", "b", "c", ("n", "d"), ("n", "e"), ("n", "deep", "f")]


def flattened(batch, prefix=()):
    if not isinstance(batch, dict):
        if not isinstance(batch, torch.Tensor):
            return {prefix: list(batch)}
        return {prefix: (batch.dtype, batch.is_nested, [(row.shape, row.tolist()) for row in batch.unbind()])}
    return {path: leaf for key, value in batch.items() for path, leaf in flattened(value, (*prefix, key)).items()}


def random_case(rng):
    """Samples and arguments, which now and then have one of the faults that `collate` must report."""

    def chance(p):
        return rng.random() < p

    samples, pad_keys, nested_keys = [{} for _ in range(rng.integers(1, 5))], {}, []
    for key in [key for key in PATHS if chance(0.6)] or ["a"]:
        role = rng.choice(["pad", "nested", "stack", "number", "text"], p=[0.4, 0.2, 0.2, 0.1, 0.1])
        dtype, rest = rng.choice(["float32", "float64", "int64", "int32", "bool"]), [(), (2,), (2, 3)][rng.integers(3)]
        convert = [torch.tensor, np.asarray][rng.integers(2)]
        ragged = role in ("pad", "nested") or chance(0.1)
        for sample in samples:
            value = convert((rng.random((rng.integers(5) if ragged else 3, *rest)) * 9).astype(int).astype(dtype))
            value = {"number": float(rng.random()), "text": f"s{rng.integers(9)}"}.get(role, value)
            for part in key[:-1] if isinstance(key, tuple) else ():
                sample = sample.setdefault(part, {})
            sample[key[-1]] = value
        if role == "pad" or (role == "number" and chance(0.1)):
            pad_keys[key] = int(rng.integers(2)) if dtype == "bool" else int(rng.integers(-100, 9))
        if role == "nested" or (role == "pad" and chance(0.02)):
            nested_keys.append(key)
    if chance(0.04):
        pad_keys["absent"] = 0
    if chance(0.04):
        nested_keys.append(("n", "absent"))
    if chance(0.05) and len(samples[-1]) > 1:
        samples[-1].popitem()
    mask_key = [None, "mask", ("masks", "of"), ("n", "mask"), "a"][rng.choice(5, p=[0.4, 0.35, 0.1, 0.1, 0.05])]
    return samples, {"pad_keys": pad_keys or None, "nested_keys": nested_keys or None, "mask_key": mask_key}


def is_lazy(batch):
    return type(batch) is LazyStackedTensorDict or (type(batch) is TensorDict and any(map(is_lazy, batch.values())))


def outcome(func, samples, options):
    try:
        batch = func(samples, **options)
    except Exception as error:
        return type(error)
    if isinstance(batch, dict):
        return flattened(batch)
    if is_lazy(batch):
        return "lazy"
    leaves = batch.keys(True, True, is_leaf=tensordict.is_leaf_nontensor)
    paths = [key if isinstance(key, tuple) else (key,) for key in leaves]
    entries = {path: batch.get(path) for path in paths}
    return {
        path: flattened(entry if isinstance(entry, torch.Tensor) else entry.tolist())[()]
        for path, entry in entries.items()
    }


def test_plain_dicts_give_what_tensordict_gives():
    seen = defaultdict(int)
    for seed in range(300):
        samples, options = random_case(np.random.default_rng(seed))
        theirs = outcome(tensordict.collate, [TensorDict(sample) for sample in samples], options)
        assert outcome(collate, samples, options) == (ValueError if theirs == "lazy" else theirs), seed
        seen["values" if isinstance(theirs, dict) else theirs] += 1
    assert seen["values"] > 150 and all(seen[kind] for kind in ("lazy", KeyError, ValueError, RuntimeError)), seen


def test_each_field_has_its_own_width_and_mask():
    samples = [{"a": torch.ones(2), "b": torch.ones(4), "y": 7}, {"a": torch.ones(3), "b": torch.ones(1), "y": 8}]
    batch = collate(samples, pad_keys={"a": 0, "b": -1}, mask_key="mask")
    assert batch["a"].tolist() == [[1, 1, 0], [1, 1, 1]] and batch["b"].tolist() == [[1, 1, 1, 1], [1, -1, -1, -1]]
    assert batch["mask"]["a"].tolist() == [[True, True, False], [True] * 3]
    assert batch["mask"]["b"].tolist() == [[True] * 4, [True, False, False, False]]
    assert batch["y"].tolist() == [7, 8]


def test_an_empty_item_has_an_all_false_mask_and_takes_the_others_dtype_and_axes():
    samples = [{"ids": [], "xyz": []}, {"ids": [4, 0, 5], "xyz": np.ones((2, 3), "float32")}]
    batch = collate(samples, pad_keys={"ids": 0}, nested_keys=["xyz"], mask_key="mask")
    assert batch["mask"]["ids"].tolist() == [[False] * 3, [True] * 3] and batch["ids"].dtype == torch.int64
    assert [row.shape for row in batch["xyz"].unbind()] == [(0, 3), (2, 3)]


@pytest.mark.parametrize("lens", [[0], [0, 0], [1], [3, 0, 1, 3]])
def test_a_mask_has_rows_of_its_own(lens):
    mask = collate([{"x": torch.ones(n)} for n in lens], pad_keys={"x": 0}, mask_key="mask")["mask"]["x"]
    assert mask.tolist() == [[step < n for step in range(max(lens))] for n in lens]
    assert mask.dtype == torch.bool and mask.is_contiguous()


def test_jagged_tensors_get_the_same_care_as_other_values():
    def nest(*values):
        return collate([{"x": value} for value in values], nested_keys=["x"])["x"]

    assert nest(torch.tensor([]), torch.tensor([2**40 + 1])).values().tolist() == [2**40 + 1]
    with pytest.raises(RuntimeError, match="'x' is a scalar in item 1"):
        nest(torch.ones(2), torch.ones(()))
    with pytest.raises(RuntimeError, match=r"\(2, 4\) in item 1.*Only its first axis"):
        nest(torch.ones(2, 3), torch.ones(2, 4))


def test_as_many_entries_under_other_names_are_refused():
    with pytest.raises(ValueError, match="'a' is in item 0 of the batch and not in item 1"):
        collate([{"a": 1}, {"b": 1}])


def test_no_value_is_changed_by_a_cast():
    assert collate([{"a": [1, 2]}, {"a": [1.5]}], pad_keys={"a": 0})["a"].tolist() == [[1, 2], [1.5, 0]]
    assert collate([{"a": [1, 2]}, {"a": [1]}], pad_keys={"a": 2**63 - 1})["a"][1, 1] == 2**63 - 1
    assert collate([{"a": np.arange(3)[::-1]}], pad_keys={"a": 0})["a"].tolist() == [[2, 1, 0]]


@pytest.mark.parametrize("kind", [dict, TensorDict])
def test_jagged_fields_of_equal_lengths_combine_after_workers_and_a_move(kind, workers):
    samples = [kind(x=torch.full((n,), 3.0), y=torch.ones(n), other=torch.ones(5 - n)) for n in (2, 3)]
    collate_fn = partial(collate, nested_keys=["x", "y", "other"])
    (batch,) = DataLoader(samples, batch_size=2, num_workers=workers, collate_fn=collate_fn)
    assert [row.tolist() for row in (batch["x"] - batch["y"]).unbind()] == [[2, 2], [2, 2, 2]]
    assert (batch["x"].to("meta") - batch["y"].to("meta")).values().shape == (5,)
    with pytest.raises(RuntimeError):
        batch["x"] - batch["other"]


def test_offsets_made_in_inference_mode_do_not_reach_training():
    samples = [{"x": torch.ones(n, 2)} for n in (2, 3)]
    with torch.inference_mode():
        kept = collate(samples, nested_keys=["x"])
    assert not collate(samples, nested_keys=["x"])["x"].offsets().is_inference() and kept["x"].offsets().is_inference()


@pytest.mark.parametrize("kind", [OrderedDict, UserDict, partial(defaultdict, list)])
def test_types_are_kept(kind):
    samples = [Pair(kind(a=TensorSeq(torch.ones(n)), inner=kind(b=n)), ([kind(a=[n] * n), n], "s")) for n in (1, 2)]
    batch = collate(samples, pad_keys={"a": 0})
    assert type(batch) is Pair and type(batch.x) is type(batch.x["inner"]) is type(kind())
    assert type(batch.x["a"]) is TensorSeq and type(batch.y) is tuple and type(batch.y[0]) is list
    assert batch.y[0][0]["a"].tolist() == [[1, 0], [2, 2]] and batch.y[1] == ["s", "s"]


@pytest.mark.parametrize("value", [[], (), None, {"a": 1}, ({"a": 1},), torch.ones(2)])
def test_anything_but_a_non_empty_list_comes_back(value):
    assert collate(value, mask_key="unchecked") is value


@pytest.mark.parametrize(
    "second, options, error, message",
    [
        ({}, {"pad_keys": {"a": 0}}, KeyError, "no 'a' in item 1"),
        ({"a": [1]}, {"nested_keys": [("a", "b")]}, KeyError, r"no \('a', 'b'\) in item 0"),
        ({"a": {"b": 1}}, {"pad_keys": {"a": 0}}, KeyError, "'a' is a dict in item 1"),
        ({"a": [1]}, {"mask_key": "m"}, ValueError, "'m'.*pad_keys"),
        ({"a": [1], "m": 0}, {"pad_keys": {"a": 0}, "mask_key": "m"}, ValueError, "entry 'm' of item 1"),
        ({"a": [1]}, {"pad_keys": {"a": 0}, "mask_key": ("a", "m")}, ValueError, "entry 'a' of item 0"),
        ({"a": [1]}, {"pad_keys": {"a": 0}, "nested_keys": [("a",)]}, ValueError, "'a' is in both"),
        ({"a": [1]}, {}, ValueError, r"'a' has shape \(2,\) in item 0 .* \(1,\) in item 1"),
        ({"a": [1, 2], "b": 0}, {}, ValueError, "'b' is in item 1 .* not in item 0"),
        ({"a": None}, {}, ValueError, "'a' is None in item 1"),
        ({"a": 1}, {"pad_keys": {"a": 0}}, RuntimeError, "'a' is a scalar in item 1"),
        ({"a": [[1]]}, {"pad_keys": {"a": 0}}, RuntimeError, r"\(1, 1\) in item 1.*first axis"),
        ({"a": [1]}, {"pad_keys": {"a": 0.5}}, RuntimeError, "0.5 does not fit 'a'"),
        ({"a": "text"}, {"pad_keys": {"a": 0}}, TypeError, "'a' is 'text' in item 1"),
        ({"a": [1]}, {"pad_keys": ["a"]}, TypeError, "maps each key to its padding value"),
    ],
)
def test_errors_name_the_key_and_the_sample(second, options, error, message):
    with pytest.raises(error, match=message):
        collate([{"a": torch.tensor([1, 2])}, second], **options)


def test_tuples_of_other_sizes_are_not_cut():
    with pytest.raises(ValueError, match="item 1 of the batch has 1"):
        collate([({"a": 1}, 0), ({"a": 1},)])


def test_tensordicts_and_tensorclasses_keep_their_behaviour():
    assert type(collate([as_tensordict(n) for n in (2, 3)])) is LazyStackedTensorDict
    x, y = collate([(as_tensorclass(n), {"label": n}) for n in (2, 3)], **KEYS)
    assert type(x) is Record and x.ids.tolist() == [[2, 0, 0], [3, 3, 0]] and x.feats.is_nested
    assert x.mask["ids"].sum(1).tolist() == y["label"].tolist() == [2, 3]


def test_a_tensordict_inside_a_dict_is_named_by_its_own_keys_or_by_the_whole_path():
    samples = [{"obs": TensorDict(ids=record(n)["ids"]), "y": n} for n in (2, 3)]
    own = collate(samples, pad_keys={"ids": 0}, mask_key="mask")
    whole = collate(samples, pad_keys={("obs", "ids"): 0}, mask_key="mask")
    assert type(own["obs"]) is type(whole["obs"]) is TensorDict and torch.equal(own["obs"]["ids"], whole["obs"]["ids"])
    assert own["obs"]["mask", "ids"].sum(1).tolist() == whole["mask"]["obs"]["ids"].sum(1).tolist() == [2, 3]


def test_plain_dicts_need_no_tensordict(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensordict", None)
    assert collate([{"a": [1]}, {"a": [1, 2]}], pad_keys={"a": 0})["a"].tolist() == [[1, 0], [1, 2]]
