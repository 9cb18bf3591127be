"""Fails if generated files differ from their notebooks, or if a notebook is unfit to publish. Changes nothing."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.page import results_markdown
from scripts.readme import ROOT, readme_files

NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
UNFIT = {
    "a traceback": r"Traceback \(most recent",
    "a warning": r"\w+Warning\b",
    "a local path": r"(?<![\w.])/(home|root|tmp|Users|work|var|opt|mnt|usr)/|site-packages|[A-Z]:\\\\",
    "a progress bar": r"<progress|█|\|-{10}",
}


def stale_modules() -> Iterator[str]:
    def modules(root: Path) -> dict[Path, bytes]:
        return {path.relative_to(root): path.read_bytes() for path in (root / "fastai_varlen").rglob("*.py")}

    with TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copytree(ROOT / "nbs", copy / "nbs", symlinks=True)
        (copy / "fastai_varlen").mkdir()
        for name in ("pyproject.toml", "fastai_varlen/__init__.py"):
            shutil.copy(ROOT / name, copy / name)
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=copy, check=True)
        ours, fresh = modules(ROOT), modules(copy)
    for name in sorted(ours.keys() | fresh.keys()):
        if ours.get(name) != fresh.get(name):
            yield f"{name} differs from what the notebooks export. Run `make export`."


def stale_readme() -> Iterator[str]:
    for path, content in readme_files().items():
        if not path.exists() or path.read_bytes() != content:
            yield f"{path.relative_to(ROOT)} differs from nbs/index.ipynb. Run `make export`."


def dead_links() -> Iterator[str]:
    for name in ("README.md", "CONTRIBUTING.md"):
        for target in re.findall(r"\]\((?!#|\w+:)([^)#]+)", (ROOT / name).read_text(encoding="utf-8")):
            if not (ROOT / target).exists():
                yield f"{name} links to {target}, which does not exist."


def outputs(notebook: Path) -> Iterator[tuple[str, str]]:
    """The kind and the text of each stored output."""
    for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
        for output in cell.get("outputs", ()):
            texts = [value for kind, value in output.get("data", {}).items() if kind.startswith("text/")]
            text = "\n".join("".join(one) for one in [*texts, output.get("text", "")])
            yield output.get("name", output["output_type"]), re.sub(r"base64,[\w+/=]+", "", text)


def unfit_outputs() -> Iterator[str]:
    for notebook in NOTEBOOKS:
        for kind, text in outputs(notebook):
            found = [what for what, pattern in UNFIT.items() if re.search(pattern, text)]
            for what in found or [f"{kind} output"] * (kind in ("error", "stderr")):
                yield f"{notebook.relative_to(ROOT)} has {what} in a stored output."


def misplaced_prose() -> Iterator[str]:
    """The site drops prose from a page's title cell."""
    for notebook in NOTEBOOKS:
        title = json.loads(text := notebook.read_text(encoding="utf-8"))["cells"][0]["source"]
        has_prose = any(line.strip() and not line.startswith(("# ", "> ")) for line in title)
        if has_prose and "#| default_exp" not in text:
            yield f"{notebook.relative_to(ROOT)} has prose in its title cell. Move it to a cell of its own."


def stale_results() -> Iterator[str]:
    if not any(results_markdown() in text for _, text in outputs(ROOT / "nbs/benchmarks.ipynb")):
        yield "nbs/benchmarks.ipynb does not show benchmarks/results. Run `make outputs`."


if __name__ == "__main__":
    checks = (stale_modules, stale_readme, dead_links, unfit_outputs, misplaced_prose, stale_results)
    sys.exit("\n".join(problem for check in checks for problem in check()) or None)
