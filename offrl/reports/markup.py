"""Building HTML. Any string that is not `Html` is escaped, so a name from a file can only ever be text."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class Html(str):
    """Markup that is safe as it stands."""


@dataclass(frozen=True)
class Section:
    title: str
    body: Html


def join(parts: Iterable[str | None]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts if part))


def tag(name: str, /, *children: str | None, **attributes: str) -> Html:
    """`name` may carry classes, as in "p.note". An underscore in an attribute's name stands for a hyphen."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    pairs = "".join(f' {key.replace("_", "-")}="{html.escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{join(children)}</{name}>"))


def note(text: str) -> Html:
    return tag("p.note", text)


def cautions(messages: Iterable[str]) -> Html:
    return join(tag("p.caution", message) for message in dict.fromkeys(messages))


def card(title: str, *content: str | None) -> Html:
    return tag("figure", tag("figcaption", title), *content)


def folded(title: str, *content: str | None) -> Html:
    return tag("details", tag("summary", title), *content)


def facts(pairs: Iterable[tuple[str, str | None]]) -> Html:
    """Names and values. One without a value is left out."""
    return tag("dl", *(join([tag("dt", name), tag("dd", value)]) for name, value in pairs if value))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag("table", head, body))


def number(value: float) -> str:
    if abs(value) >= 1e12:
        return f"{value:.3g}"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}".removesuffix(".0") if abs(value) >= 100 else f"{value + 0.0:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
