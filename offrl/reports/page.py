"""Builds the document around the sections."""

import itertools
import re
from collections.abc import Sequence
from importlib.metadata import version
from importlib.resources import files

from offrl.reports.markup import Html, Section, tag

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
)


def page(title: str, sections: Sequence[Section]) -> str:
    """Return the whole HTML file, with its styles inline."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=CONTENT_SECURITY_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(files(__package__).joinpath("style.css").read_text())),
    )

    links = []
    contents = []
    for index, section in enumerate(sections):
        anchor = f"section-{index}"
        links.append(tag("a", section.title, href=f"#{anchor}"))
        contents.append(tag("section", tag("h2", section.title), section.body, id=anchor))
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("nav", *links) if len(links) > 1 else None),
        *contents,
        tag("footer", f"Made by offrl {version('offrl')}"),
    )
    document = tag("html", head, body, lang="en")
    return f"<!DOCTYPE html>\n{_with_unique_ids(document)}\n"


def _with_unique_ids(document: str) -> str:
    """Give each chart's ids a prefix. Charts share the page's ids, and matplotlib uses the same ones in each."""
    numbers = itertools.count()

    def rename(picture: re.Match[str]) -> str:
        return re.sub(r'( id="|href="#|url\(#)', rf"\1chart-{next(numbers)}-", picture[0])

    return re.sub(r"<svg.*?</svg>", rename, document, flags=re.DOTALL)
