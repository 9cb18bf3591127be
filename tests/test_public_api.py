"""The public names. `public_api.json` pins them: run this file to add new ones. A break goes in the changelog."""

import importlib
import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest

import fastai_varlen.all as library
from tests.toys import run_python

PINS = Path(__file__).with_name("public_api.json")
PINNED_METHODS = ("__init__", "from_arrays", "from_df", "from_folder", "from_stream")


def parameters(func):
    """Each parameter as `name`, `name=default`, `*name`, or with a leading `kw ` if it is keyword-only."""
    found = []
    for one in inspect.signature(func).parameters.values():
        default = "" if one.default is one.empty else f"={getattr(one.default, '__name__', None) or repr(one.default)}"
        prefix = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**", one.KEYWORD_ONLY: "kw "}.get(one.kind, "")
        found.append(f"{prefix}{one.name}{default}")
    return [one for one in found if one not in ("self", "cls")]


def current_api():
    """Each public name, with the parameters of its function, constructor and `from_*` factories."""
    api = {}
    for name in library.__all__:
        thing = getattr(library, name)
        api[name] = parameters(thing) if inspect.isfunction(thing) else None
        for method in dir(thing) if inspect.isclass(thing) else ():
            member = getattr(thing, method, None)
            if method in PINNED_METHODS and getattr(member, "__module__", "").startswith("fastai_varlen"):
                api[f"{name}.{method}"] = parameters(member)
    return api


def breaks(old, new):
    """The old parameters that a caller could no longer use, and the new ones that a caller would have to pass."""
    by_position = [one for one in old if not one.startswith(("kw ", "*"))]
    names = [one.partition("=")[0] for one in new]  # a parameter may gain a default
    lost = [one for at, one in enumerate(by_position) if one not in (*new[at : at + 1], *names[at : at + 1])]
    lost += [one for one in old if one not in by_position and one not in new and one.removeprefix("kw ") not in new]
    return lost + [one for one in new if one not in old and "=" not in one and not one.startswith("*")]


def test_no_pinned_name_or_signature_has_broken():
    for path, old in json.loads(PINS.read_text()).items():
        thing = attrgetter(path)(library)
        assert old is None or not breaks(old, parameters(thing)), f"{path} would break its callers"


def test_every_public_name_is_pinned():
    pinned = json.loads(PINS.read_text())
    unpinned = [path for path, now in current_api().items() if pinned.get(path, "missing") != now]
    assert not unpinned, "Run `python -m tests.test_public_api` to pin these"


@pytest.mark.parametrize(
    "new, broken",
    [
        (["a", "b=1", "kw c=2", "kw d=3"], False),
        (["a", "b=1", "c=2"], False),
        (["a=0", "b=1", "kw c=2"], False),
        (["b=1", "a", "kw c=2"], True),
        (["a", "b=5", "kw c=2"], True),
        (["a", "b=1"], True),
        (["a", "b=1", "kw c=2", "kw d"], True),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert bool(breaks(["a", "b=1", "kw c=2"], new)) == broken


def test_importing_only_adds_a_default_callback_and_loads_no_extra():
    code = """
import inspect, sys
import fastai.basics, fastai.callback.all
def snapshot():
    modules = {name: vars(module) for name, module in sys.modules.items() if name.startswith("fastai.")}
    classes = {cls: vars(cls) for names in modules.values() for cls in names.values() if inspect.isclass(cls)}
    owners = modules | {cls: names for cls, names in classes.items() if cls.__module__.startswith("fast")}
    return {(owner, key): id(names[key]) for owner, names in owners.items() for key in names if key[:2] != "__"}
before, callbacks = snapshot(), list(fastai.basics.defaults.callbacks)
import fastai_varlen.all
after = snapshot()
owners = {owner for owner, _ in before}
print([key for key in after if key[0] in owners and before.get(key) != after[key]])
print(callbacks == fastai.basics.defaults.callbacks[:-1])
print(sorted({"tensordict", "accelerate", "torchvision", "transformers", "timm", "peft"} & sys.modules.keys()))
"""
    assert run_python(code).split() == ["[]", "True", "[]"]


@pytest.mark.parametrize("module", ["vision.all", "text.all", "tabular.all", "collab"])
def test_no_name_hides_one_of_fastais(module):
    assert not set(library.__all__) & set(vars(importlib.import_module(f"fastai.{module}")))


if __name__ == "__main__":
    pins = json.loads(PINS.read_text()) if PINS.exists() else {}
    for path, now in current_api().items():
        if pins.get(path) and (broken := breaks(pins[path], now)):
            raise SystemExit(f"{path} would break callers: {broken}")
        pins[path] = now
    PINS.write_text("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(pins.items())) + "\n}\n")
