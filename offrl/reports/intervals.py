"""Rows of values with intervals, on a shared scale."""

from collections.abc import Sequence
from dataclasses import dataclass

from offrl.reports.markup import Html, number, tag


@dataclass(frozen=True)
class Interval:
    label: str
    detail: str
    colour: str
    value: float | None
    low: float | None = None
    high: float | None = None
    points: Sequence[float] = ()
    is_trusted: bool = True

    @property
    def numbers(self) -> list[float]:
        return [each for each in (self.value, self.low, self.high, *self.points) if each is not None]


def interval_rows(rows: Sequence[Interval], reference: float | None = None) -> Html:
    """A dashed line runs down the rows at `reference`. Rows that are not trusted may run off the scale."""
    numbers = [each for row in rows if row.is_trusted for each in row.numbers]
    numbers = numbers or [each for row in rows for each in row.numbers]
    numbers += [] if reference is None else [reference]
    least, most = min(numbers, default=0.0), max(numbers, default=0.0)

    def place(value: float) -> float:
        return min(max((value - least) / (most - least), 0), 1) if most > least else 0.5

    def mark(kind: str, value: float | None) -> Html | None:
        is_on_scale = value is not None and least <= value <= most
        return tag(f"span.{kind}", style=f"left:{place(value):.1%}") if value is not None and is_on_scale else None

    def line(row: Interval) -> Html:
        marks, extent = [mark("reference", reference), *(mark("point", each) for each in row.points)], ""
        if row.low is not None and row.high is not None:
            marks.append(tag("span.range", style=f"left:{place(row.low):.1%};right:{1 - place(row.high):.1%}"))
            extent = f"{number(row.low)} to {number(row.high)}"
        marks += [tag("span.below")] * any(each < least for each in row.numbers)
        marks += [tag("span.above")] * any(each > most for each in row.numbers)
        return tag(
            "div.interval" if row.is_trusted else "div.interval.doubtful",
            tag("div", row.label, tag("small", row.detail)),
            tag("div.value", tag("b", "none" if row.value is None else number(row.value)), tag("small", extent)),
            tag("div.track", *marks, mark("dot", row.value), style=f"color:{row.colour}"),
        )

    ends = tag("div.ends", tag("small", number(least)), tag("small", number(most)))
    return tag("div", *map(line, rows), tag("div.interval.scale", ends) if most > least else None)
