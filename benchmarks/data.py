"""The data that several benchmarks use. Real sets are installed outside the repository."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np


def heavy_tail(n: int = 20_000) -> np.ndarray:
    return np.random.default_rng(0).lognormal(5.3, 0.9, n).clip(4, 8000).astype(np.int64)


def uniform(n: int = 20_000) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 1001, n)


def installed_folder(variable: str, default: str, packages: str) -> Path:
    """The folder that Debian's `packages` install, or the one that the environment `variable` names."""
    folder = Path(os.environ.get(variable, default))
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. Run `apt-get install {packages}`, or set {variable} to a copy.")
    return folder


def asterisk_folder() -> Path:
    return installed_folder(
        "ASTERISK_SOUNDS", "/usr/share/asterisk/sounds", "asterisk-core-sounds-{en,es,fr,it,ru}-wav"
    )


def ud_english() -> list[tuple[list[str], list[str]]]:
    """The words and the parts of speech of each sentence in the development split of UD English EWT."""
    path = Path(os.environ.get("UD_ENGLISH", "UD_English-EWT"), "en_ewt-ud-dev.conllu")
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Clone UniversalDependencies/UD_English-EWT, and set UD_ENGLISH to it.")
    blocks = path.read_text(encoding="utf-8").strip().split("\n\n")
    tables = [
        [line.split("\t") for line in block.splitlines() if line.partition("\t")[0].isdigit()] for block in blocks
    ]
    return [([row[1] for row in rows], [row[3] for row in rows]) for rows in tables]
