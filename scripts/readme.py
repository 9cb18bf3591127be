"""Writes README.md from nbs/index.ipynb. Unlike `nbdev-readme` it needs no Quarto, and its links work in a checkout."""

from __future__ import annotations

import base64
import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PICTURE = "nbs/images/readme.png"


def readme_files() -> dict[Path, bytes]:
    """The README and its picture. A cell with `#| echo: false` gives its picture, and any other its code."""
    parts, files = ["<!-- Generated from nbs/index.ipynb by `make export`. Edit the notebook. -->"], {}
    for cell in json.loads((ROOT / "nbs/index.ipynb").read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            parts.append(re.sub(r"\]\((?!#|\w+:)", "](nbs/", source).replace("nbs/changelog.md", "CHANGELOG.md"))
        elif "#| echo: false" in source:
            (image,) = (out["data"]["image/png"] for out in cell["outputs"] if "image/png" in out.get("data", ()))
            files[ROOT / PICTURE] = base64.b64decode("".join(image))
            parts.append(f"![{re.findall('fig-alt: (.*)', source)[0]}]({PICTURE})")
        elif "#| hide" not in source:
            parts.append("```python\n" + re.sub(r"(?m)^#\|.*\n", "", source) + "\n```")
    return files | {ROOT / "README.md": ("\n\n".join(parts) + "\n").encode()}


if __name__ == "__main__":
    for path, content in readme_files().items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
