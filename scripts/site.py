"""nbdev processors for the site: they write each `show_doc` entry of the reference, and link public names to it."""

from __future__ import annotations

import ast
import inspect
import io
import json
import re
import textwrap
import tokenize
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from pathlib import Path

from fastcore.nbio import NbCell

REFERENCE = Path(__file__).parents[1] / "nbs/reference"
SHOW_DOC = re.compile(r"^show_doc\(([\w.]+)\)$", re.MULTILINE)


@cache
def entries() -> dict[str, str]:
    """The address of each name that the reference shows."""
    return {
        name: f"/reference/{page.stem}.html#{name.lower()}"
        for page in sorted(REFERENCE.glob("*.ipynb"))
        for cell in json.loads(page.read_text(encoding="utf-8"))["cells"]
        for name in SHOW_DOC.findall("".join(cell["source"]))
    }


def docments(definition: object) -> dict[str, str]:
    """The comment beside or above each parameter. Unlike fastcore's reader, it allows a parameter several lines."""
    try:
        source = textwrap.dedent(inspect.getsource(definition))
    except (OSError, TypeError):  # generated, as a dataclass's `__init__` is
        return {}
    node, lines = ast.parse(source).body[0], source.splitlines()
    if isinstance(node, ast.ClassDef):
        fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        spans = {field.target.id: (field.lineno, field.end_lineno) for field in fields}
    else:
        args = sorted((arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)), key=lambda arg: arg.lineno)
        ends = [arg.lineno - 1 for arg in args[1:]] + [node.body[0].lineno - 2]
        spans = {arg.arg: (arg.lineno, max(arg.lineno, end)) for arg, end in zip(args, ends)}
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {
        token.start[0]: re.sub(r"#\s*(type: ignore|noqa)[^#]*", "", token.string).lstrip("# ").strip()
        for token in tokens
        if token.type == tokenize.COMMENT
    }
    alone = {line for line in comments if lines[line - 1].lstrip().startswith("#")}
    found = {}
    for name, (first, last) in spans.items():
        mine = [line for line in range(first, last + 1) if line in comments and line not in alone]
        while (first := first - 1) in alone:
            mine.insert(0, first)
        found[name] = " ".join(comments[line] for line in mine).strip()
    return found


def sources(thing: object) -> Iterator[object]:
    """Where the parameters of `thing` are described: in itself, in what it delegates to, and in its base classes."""
    if inspect.isclass(thing):
        for base in (base for base in thing.__mro__ if base.__module__.startswith("fastai_varlen")):
            yield from sources(vars(base)["__init__"]) if "__init__" in vars(base) else ()
            yield base
    else:
        yield thing
        for target in getattr(thing, "__delwraps__", None) or filter(None, [getattr(thing, "__delwrap__", None)]):
            yield from sources(target)


def parameters(thing: object) -> list[inspect.Parameter] | None:
    """The parameters of `thing`, or `None` if it is no function or has no constructor of ours."""
    called = thing.__init__ if inspect.isclass(thing) else thing
    if not inspect.isroutine(called) or not getattr(called, "__module__", "").startswith("fastai_varlen"):
        return None
    return [one for one in inspect.signature(called).parameters.values() if one.name not in ("self", "cls")]


def with_default(parameter: inspect.Parameter) -> str:
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
    return stars + parameter.name + ("" if parameter.default is parameter.empty else f"={default}")


def entry(name: str) -> str:
    """The reference entry of a public name, as Markdown."""
    import fastai_varlen.all

    thing = attrgetter(name)(fastai_varlen.all)
    parts = [f"## {name} {{#{name.lower()} .entry}}"]  # the search lists headings of this level
    if (params := parameters(thing)) is not None:
        shown = [with_default(one) for one in params]
        kinds = [one.kind for one in params]
        if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
            shown.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
        parts.append(f"```{{.python .signature}}\n{name}({', '.join(shown)})\n```")
    if callable(thing) or isinstance(thing, property):
        parts.append(inspect.getdoc(thing) or "")
    described = [docments(source) for source in sources(thing)] if params else []
    for one in params or ():
        if text := next((found[one.name] for found in described if found.get(one.name)), None):
            kind = f" [`{one.annotation}`]{{.kind}}" if isinstance(one.annotation, str) else ""
            parts.append(f"[{one.name}]{{.parameter}}{kind}\n:   {text}")
    return "\n\n".join(parts)


def write_entries(cell: NbCell) -> None:
    names = [name for name in SHOW_DOC.findall(cell.get("source") or "") if name in entries()]
    if cell.cell_type == "code" and names:
        cell.cell_type, cell.source = "markdown", "\n\n".join(map(entry, names))
        for key in ("outputs", "execution_count"):
            cell.pop(key, None)


def link_names(cell: NbCell) -> None:
    """nbdev would link a name to its module's notebook, which is not on the site."""

    def link(found: re.Match) -> str:
        return f"[{found[0]}]({entries()[found[1]]})" if found[1] in entries() else found[0]

    if cell.cell_type == "markdown" and cell.get("source"):
        # Code blocks, headings, links and other code spans are matched too, so that they are passed over
        pattern = r"(?ms)^```.*?^```|^#[^\n]*|\[[^\]\n]*\][({]|`([\w.]+)`|`[^`\n]*`"
        cell.source = re.sub(pattern, link, cell.source)
