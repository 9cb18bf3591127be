"""Takes progress bars out of stored outputs, and keeps the text that a terminal would be left showing."""

from __future__ import annotations

import re

from fastcore.nbio import read_nb, write_nb

from scripts.check_notebooks import NOTEBOOKS

if __name__ == "__main__":
    for path in NOTEBOOKS:
        notebook, changed = read_nb(path), False
        for cell in notebook.cells:
            for output in list(cell.get("outputs", ())):
                if "\r" in (text := "".join(output.get("text", ""))):
                    output["text"], changed = re.sub(r"[^\r\n]*\r(?!\n)", "", text), True
                    if not output["text"].strip():
                        cell.outputs.remove(output)
        if changed:
            write_nb(notebook, path)
