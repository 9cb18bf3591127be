"""Takes progress bars out of stored outputs, and `show_doc`'s entries, which the site writes anew."""

from __future__ import annotations

import re

from fastcore.nbio import read_nb, write_nb

from scripts.check_notebooks import NOTEBOOKS
from scripts.site import SHOW_DOC

if __name__ == "__main__":
    for path in NOTEBOOKS:
        notebook, changed = read_nb(path), False
        for cell in notebook.cells:
            if cell.get("outputs") and SHOW_DOC.search(cell.source):
                cell["outputs"], changed = [], True
            for output in list(cell.get("outputs", ())):
                if "\r" in (text := "".join(output.get("text", ""))):
                    output["text"], changed = re.sub(r"[^\r\n]*\r(?!\n)", "", text), True
                    if not output["text"].strip():
                        cell.outputs.remove(output)
        if changed:
            write_nb(notebook, path)
