"""Builds HTML. Any string that is not `Html` is escaped, so a name from a file can only ever be text."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_VOID_ELEMENTS = ("img", "meta")  # they have no end tag


class Html(str):
    """Marks a string as markup that is safe as it stands."""


@dataclass(frozen=True)
class Section:
    title: str
    body: Html


def join(parts: Iterable[str | None]) -> Html:
    """Concatenate the parts, escaping plain strings and skipping None."""
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts if part))


def tag(name: str, /, *children: str | None, **attributes: str) -> Html:
    """Build an element. `name` may carry classes, as in "p.note". In an attribute's name, _ stands for a hyphen."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    pairs = "".join(f' {key.replace("_", "-")}="{html.escape(value)}"' for key, value in attributes.items())
    if name in _VOID_ELEMENTS:
        return Html(f"<{name}{pairs}>")
    return Html(f"<{name}{pairs}>{join(children)}</{name}>")


def note(text: str) -> Html:
    return tag("p.note", text)


def cautions(messages: Iterable[str]) -> Html:
    """Show each distinct message as a warning."""
    return join(tag("p.caution", message) for message in dict.fromkeys(messages))


def card(title: str, *content: str | None) -> Html:
    return tag("figure", tag("figcaption", title), *content)


def folded(title: str, *content: str | None) -> Html:
    return tag("details", tag("summary", title), *content)


def facts(pairs: Iterable[tuple[str, str | None]]) -> Html:
    """List names and values. One without a value is left out."""
    return tag("dl", *(join([tag("dt", name), tag("dd", value)]) for name, value in pairs if value))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag("table", head, body))


def number(value: float) -> str:
    """Round a number for reading, keeping at least three significant digits."""
    if abs(value) >= 1e12:
        return f"{value:.3g}"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if abs(value) >= 100:
        return f"{value:.1f}".removesuffix(".0")
    return f"{value + 0.0:.3g}"  # adding 0.0 turns -0.0 into 0.0


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
