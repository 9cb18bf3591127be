"""The code that a page of the site shows runs by itself, as it would if a reader copied it."""

import builtins
import json
import re
import symtable
import sys
from pathlib import Path
from types import ModuleType

import pytest

import fastai_varlen.all as library
from scripts.site import SHOW_DOC, entries, entry

NBS = Path(__file__).parents[1] / "nbs"
PAGES = [NBS / "index.ipynb", *sorted(NBS.glob("tutorials/*.ipynb")), *sorted(NBS.glob("reference/*.ipynb"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(NBS).with_suffix("")))
HIDDEN = re.compile(r"^#\| (hide|echo: false|include: false)$", re.MULTILINE)
NEEDS_DATA = re.compile(r"^#\| (tutorial|notest|eval: false)$", re.MULTILINE)


def code_cells(page):
    cells = json.loads(page.read_text(encoding="utf-8"))["cells"]
    sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return [source for source in sources if not SHOW_DOC.search(source)]


def global_reads(table):
    yield from (one.get_name() for one in table.get_symbols() if one.is_referenced() and one.is_global())
    for child in table.get_children():
        yield from global_reads(child)


@every_page
def test_the_visible_code_runs(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    for source in code_cells(page):
        if not NEEDS_DATA.search(source):  # a hidden cell may check a result, but can define nothing for the others
            exec(compile(source, page.name, "exec"), dict(vars(main)) if HIDDEN.search(source) else vars(main))


@every_page
def test_the_visible_code_defines_each_name_that_it_uses(page):
    """This covers the cells that need outside data too."""
    source = "\n".join(source for source in code_cells(page) if not HIDDEN.search(source))
    table, starred = symtable.symtable(source, page.name, "exec"), {}
    exec("\n".join(re.findall(r"(?m)^from [\w.]+ import \*", source)), starred)
    bound = {one.get_name() for one in table.get_symbols() if one.is_assigned() or one.is_imported()}
    assert not set(global_reads(table)) - bound - starred.keys() - vars(builtins).keys()


def test_the_reference_has_every_public_name():
    assert not set(library.__all__) - {name.partition(".")[0] for name in entries()}


def test_an_entry_describes_wrapped_and_passed_on_arguments():
    for name in ("freq", "stratify", "bs", "seed"):
        assert f"[{name}]{{.parameter}}" in entry("SeqDataLoaders.from_df")
    assert "[model]{.parameter}" in entry("seq_learner")
