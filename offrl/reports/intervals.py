"""Draws rows of values with intervals, on a shared scale."""

from collections.abc import Sequence
from dataclasses import dataclass

from offrl.reports.markup import Html, number, tag


@dataclass(frozen=True)
class IntervalRow:
    """Holds a labelled value, its interval, and the single `points` that it was computed from."""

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


@dataclass(frozen=True)
class _Scale:
    least: float
    most: float

    def place(self, value: float) -> float:
        """Return where a value is drawn, from 0 at the left end to 1 at the right."""
        if self.most > self.least:
            return min(max((value - self.least) / (self.most - self.least), 0), 1)
        return 0.5

    def mark(self, kind: str, value: float | None) -> Html | None:
        """Draw a mark of this CSS class, unless the value is missing or off the scale."""
        if value is None or not self.least <= value <= self.most:
            return None
        return tag(f"span.{kind}", style=f"left:{self.place(value):.1%}")


def interval_rows(rows: Sequence[IntervalRow], reference: float | None = None) -> Html:
    """Draw the rows, with a dashed line down them at `reference`. Rows that are not trusted may run off the scale."""
    numbers = [each for row in rows if row.is_trusted for each in row.numbers]
    if not numbers:
        numbers = [each for row in rows for each in row.numbers]
    if reference is not None:
        numbers.append(reference)
    scale = _Scale(min(numbers, default=0.0), max(numbers, default=0.0))

    lines = [_draw_row(row, scale, reference) for row in rows]
    if scale.most > scale.least:
        ends = tag("div.ends", tag("small", number(scale.least)), tag("small", number(scale.most)))
        lines.append(tag("div.interval.scale", ends))
    return tag("div", *lines)


def _draw_row(row: IntervalRow, scale: _Scale, reference: float | None) -> Html:
    marks = [scale.mark("reference", reference)]
    marks += [scale.mark("point", point) for point in row.points]
    extent = ""
    if row.low is not None and row.high is not None:
        marks.append(tag("span.range", style=f"left:{scale.place(row.low):.1%};right:{1 - scale.place(row.high):.1%}"))
        extent = f"{number(row.low)} to {number(row.high)}"
    if any(each < scale.least for each in row.numbers):
        marks.append(tag("span.below"))
    if any(each > scale.most for each in row.numbers):
        marks.append(tag("span.above"))
    marks.append(scale.mark("dot", row.value))

    value = "none" if row.value is None else number(row.value)
    return tag(
        "div.interval" if row.is_trusted else "div.interval.doubtful",
        tag("div", row.label, tag("small", row.detail)),
        tag("div.value", tag("b", value), tag("small", extent)),
        tag("div.track", *marks, style=f"color:{row.colour}"),
    )
