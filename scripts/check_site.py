"""Fails if the built site has a dead internal link, a page that the sidebar omits, or loads from another host."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fastai_varlen import __version__


class Page(HTMLParser):
    def __init__(self, path: Path):
        super().__init__()
        self.ids: set[str] = set()
        self.links: list[tuple[str, str]] = []
        self.feed(source := path.read_text(encoding="utf-8"))
        self.has_raw_link = "</code>](/" in source or "</a>](" in source  # nbdev links names, also inside a link

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.ids.update(value for name, value in attrs if name == "id" and value)
        self.links += [(tag, value) for name, value in attrs if name in ("href", "src") and value]


def problems(site: Path) -> Iterator[str]:
    pages = {path: Page(path) for path in site.rglob("*.html") if "site_libs" not in path.parts}
    if site / "index.html" not in pages:
        yield f"{site} has no index.html."
    elif f"Version {__version__}" not in (site / "index.html").read_text(encoding="utf-8"):
        yield f"The navigation bar in _quarto.yml does not show version {__version__}."
    unlisted = set(pages)
    for path, page in pages.items():
        if page.has_raw_link:
            yield f"{path.relative_to(site)} has a link inside a link. Take the backticks out of the link's text."
        for tag, link in dict.fromkeys(page.links):
            url = urlsplit(link)
            if url.scheme or url.netloc:
                if tag != "a" and url.scheme != "data":
                    yield f"{path.relative_to(site)} loads {link} from another host."
                continue
            start = site if url.path.startswith("/") else path.parent
            target = (start / unquote(url.path).lstrip("/")).resolve() if url.path else path
            target = target / "index.html" if target.is_dir() else target
            if not target.exists() or (
                url.fragment and target in pages and unquote(url.fragment) not in pages[target].ids
            ):
                yield f"{path.relative_to(site)} has a dead link to {link}"
            if path == site / "index.html":
                unlisted.discard(target)
    yield from (f"{path.relative_to(site)} is missing from nbs/sidebar.yml." for path in sorted(unlisted))


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]).resolve())) or None)
