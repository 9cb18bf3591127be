"""Takes progress bars and `show_doc`'s entries out of stored outputs, and shrinks large plots."""

from __future__ import annotations

import base64
import io
import re

from fastcore.nbio import read_nb, write_nb
from PIL import Image

from scripts.check_notebooks import NOTEBOOKS
from scripts.site import SHOW_DOC


def smaller(png: str) -> str:
    """A large picture in 256 colours, which takes about a third of the space."""
    if len(png) < 100_000 or (image := Image.open(io.BytesIO(base64.b64decode(png)))).mode == "P":
        return png
    image.convert("RGB").quantize().save(saved := io.BytesIO(), "png", optimize=True, **image.info)
    return base64.b64encode(saved.getvalue()).decode()


if __name__ == "__main__":
    for path in NOTEBOOKS:
        notebook, changed = read_nb(path), False
        for cell in notebook.cells:
            if cell.get("outputs") and SHOW_DOC.search(cell.source):
                cell["outputs"], changed = [], True
            for output in list(cell.get("outputs", ())):
                if (png := "".join(output.get("data", {}).get("image/png", ""))) != (small := smaller(png)):
                    output["data"]["image/png"], changed = small, True
                if "\r" in (text := "".join(output.get("text", ""))):
                    output["text"], changed = re.sub(r"[^\r\n]*\r(?!\n)", "", text), True
                    if not output["text"].strip():
                        cell.outputs.remove(output)
        if changed:
            write_nb(notebook, path)
