"""Installs the wheel, the sdist and the committed checkout outside the repository, and runs the demo from each."""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
CHECKS = """
import sys
from importlib.resources import files
import fastai_varlen.all
from fastai_varlen.core import require

assert fastai_varlen.__file__.startswith(sys.prefix), f"imported {fastai_varlen.__file__}, not the installed copy"
assert files("fastai_varlen").joinpath("py.typed").is_file(), "py.typed is missing"
for module, extra in [("tensordict", "tensordict"), ("accelerate", "distributed")]:
    try:
        require(module, extra)
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        sys.exit(f"{module} was installed without its extra")
"""


def installed(python: Path) -> set[str]:
    return set(subprocess.check_output([python, "-m", "pip", "freeze"], text=True).splitlines())


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

        def run(*command: str | Path) -> None:
            subprocess.run(command, cwd=folder, env=env, check=True)

        # One environment serves all three, so that torch is installed once
        venv.create(folder / "env", with_pip=True)
        python = folder / "env/bin/python"
        run("git", "clone", "--quiet", ROOT, "source")
        run(sys.executable, "-m", "build", "--outdir", "dist", "source")
        sources = [*folder.glob("dist/*.whl"), *folder.glob("dist/*.tar.gz"), f"git+{(folder / 'source').as_uri()}"]
        run(python, "-m", "pip", "install", "--quiet", "fastai")
        before = installed(python)
        for source in sources:
            print(f"\nInstalling {source}", flush=True)
            run(python, "-m", "pip", "install", "--quiet", source)
            run(python, "-m", "pip", "check")
            if changed := before - installed(python):
                sys.exit(f"Installing beside the current fastai replaced {', '.join(sorted(changed))}.")
            run(python, "-c", CHECKS)
            run(python.with_name("varlen-demo"), "--epochs", "1")
            run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "fastai_varlen")
        if len(sources) != 3 or len(list(folder.glob("varlen-demo*.png"))) != 3:
            sys.exit("Expected a wheel, an sdist and a checkout, and a picture from the demo of each.")
    print("\nThe wheel, the sdist and the checkout each install and run.")


if __name__ == "__main__":
    main()
