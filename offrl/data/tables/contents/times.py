"""Dates and times, for putting rows in order.

Arrow and pandas parse them. What both would guess in silence is settled here: which of day and month comes first, and
what a time means that lacks the date or the zone that others have.
"""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tables.contents.batches import as_bools, is_text
from offrl.data.tables.contents.cells import CellError, matches, refuse, refuse_unusable, tidy

_MONTHS = 12
_DAYS = 31
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = "|".join(
    [
        r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4}))($|[ t,])",  # 2024-01-09, 9/1/24
        r"^\d\d?:\d\d",  # 14:30
        r"^\d{8}t\d",  # 20240109T1430
        rf"\d\d?(st|nd|rd|th|\.)?[- ]?{_MONTH}[-., ]*\d\d",  # 9 Jan 2024
        rf"{_MONTH}\.? \d\d?(st|nd|rd|th)?,? \d{{4}}",  # Jan 9, 2024
        rf"{_MONTH} +\d\d? \d\d:\d\d.* \d{{4}}$",  # Tue Jan  9 14:30:00 2024
    ]
)
_YEAR_FIRST_DIGITS = r"^(19|20)\d\d[01]\d[0-3]\d$"  # 20240109, which sorts rightly as a number
_YEAR_LAST_DIGITS = r"^[0-3]\d[0-3]\d(19|20)\d\d$"  # 09012024, which does not
_TIME_OF_DAY = r"^\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?)?$"
_CLOCK = r"(?:\d\d?:\d\d(?::\d\d)?|t\d{4,6})(?:[.,]\d+)?"
_OFFSET = rf"{_CLOCK} ?([ap]\.?m\.? ?)?(z\b|utc|gmt|[-+]\d)"
_ZONE_NAME = rf"{_CLOCK} ?(?:[ap]\.?m\.? ?)? (?P<name>[a-z]{{2,4}}t|msk)\b"
_DAY_AND_MONTH = r"(?:^|[ ,])(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)[-/.](?P<third>\d+)"
_NAMED_OFFSET = r"(?:GMT|UTC) ?([-+]\d[\d:]*)( \(.*\))?"
_REMEDY = "Pass --date-format, as in %d/%m/%Y or %m/%d/%Y"


def is_time(sample: pa.Array) -> bool:
    """Say whether most of a column's cells look like dates or times."""
    if not is_text(sample):
        return bool(pa.types.is_temporal(sample.type))
    cells = tidy(sample)
    if len(cells) > 1 and matches(cells, _YEAR_LAST_DIGITS).all():
        return not matches(cells, _YEAR_FIRST_DIGITS).all()
    return bool(matches(cells, _TIME).mean() > 0.5)


def is_time_of_day(sample: pa.Array) -> bool:
    """Say whether a column has times with no date, which start again at midnight."""
    if is_text(sample):
        return bool(len(sample) and matches(tidy(sample), _TIME_OF_DAY).all())
    return bool(pa.types.is_time(sample.type))


class _Dates(NamedTuple):
    """The parts of dates that begin with a day and a month in either order. Other cells have 0 and no mark."""

    first: np.ndarray
    second: np.ndarray
    third: np.ndarray
    mark: np.ndarray  # between the numbers

    @staticmethod
    def of(cells: pa.Array) -> "_Dates":
        first, mark, second, third = pc.extract_regex(cells, _DAY_AND_MONTH).flatten()
        first, second, third = (part.cast(pa.float64()).fill_null(0).to_numpy() for part in (first, second, third))
        return _Dates(first, second, third, mark.fill_null("").to_numpy(zero_copy_only=False))

    def is_day_first(self, mark: str) -> bool | None:
        """Say whether the day comes before the month in the dates with this mark, or None if they do not show it."""
        first, second, third = (part[self.mark == mark] for part in (self.first, self.second, self.third))
        if (second > _MONTHS).any() and not (first > _MONTHS).any():
            return False
        # In 24-01-09, a first number that varies less than the last may be the year.
        hardly_varies = len(set(first)) <= 2 < len(first) or len(set(first)) < len(set(third))
        if (third <= _DAYS).all() and (hardly_varies or first.max() > _DAYS) and first.max() > _MONTHS:
            return None
        return True if mark == "." or (first > _MONTHS).any() else None


def _frames(column: pa.Array) -> pa.Array:
    """Say what each time is measured against. Times can be compared only if that is the same."""
    if not is_text(column):
        frame = "a zone" if getattr(column.type, "tz", None) else "no zone"
        return pa.repeat("no date" if pa.types.is_time(column.type) else frame, len(column))
    cells = tidy(column)
    name = pc.struct_field(pc.extract_regex(cells, _ZONE_NAME), "name")
    frames = pc.coalesce(pc.binary_join_element_wise("the zone", pc.utf8_upper(name), " "), "no zone")
    frames = pc.if_else(pc.match_substring_regex(cells, _OFFSET), "a zone", frames)
    return pc.if_else(pc.match_substring_regex(cells, _TIME_OF_DAY), "no date", frames)


@dataclass(frozen=True)
class Times:
    """Reads a column of times as int64 nanoseconds. Those with a zone are compared in UTC."""

    format: str | None = None
    day_first: dict[str, bool | None] = field(default_factory=dict)  # by the mark between a date's numbers
    frame: str | None = None  # of `_frames`, which all times must have

    @staticmethod
    def like(sample: pa.Array, format: str | None) -> "Times":
        """Make a reader for a column that has the cells in `sample`."""
        if format or not len(sample):
            return Times(format)
        frame = _frames(sample[:1])[0].as_py()
        if not is_text(sample):
            return Times(frame=frame)
        dates = _Dates.of(tidy(sample))
        return Times(None, {mark: dates.is_day_first(mark) for mark in set(dates.mark) - {""}}, frame)

    def __call__(self, column: pa.Array) -> pa.Array:
        refuse_unusable(column)
        if pa.types.is_duration(column.type):
            return column.cast(pa.duration("ns")).cast(pa.int64())
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            self._check_frames(column)
            return column.cast(pa.timestamp("ns", getattr(column.type, "tz", None))).cast(pa.int64())

        column = column.cast(pa.string())
        if self.frame in ("no zone", "a zone"):
            with suppress(pa.ArrowInvalid):  # the quick way, for ISO 8601
                return column.cast(pa.timestamp("ns", "UTC" if self.frame == "a zone" else None)).cast(pa.int64())

        column = pc.if_else(tidy(column).is_null(), None, pc.utf8_trim_whitespace(column))
        times = self._parsed(column, self.format) if self.format else self._guessed(column)
        unreadable = as_bools(column.is_valid()) & as_bools(times.is_null())
        in_format = f" in the format {self.format}" if self.format else ""
        refuse(unreadable, column, f"which is no date{in_format}. {_REMEDY}")
        return times.cast(pa.int64())

    def _guessed(self, column: pa.Array) -> pa.Array:
        """Parse times however they are spelled, unless they could mean two things. What is no time becomes null."""
        cells = tidy(column)
        dates = _Dates.of(cells)
        day_first = self._rows_with_day_first(column, dates)
        _check_half_converted(column, dates)

        # pandas takes GMT+0200 for two hours behind, as POSIX does. Whoever writes it in a log means +0200.
        spelled = pc.replace_substring_regex(column, _NAMED_OFFSET, r"\1")
        # It also finds a date in "now" and "2024", and swaps the numbers of 2024-13-01.
        is_whole = matches(cells, f"{_TIME}|{_YEAR_FIRST_DIGITS}|{_MONTH}.*\\d{{4}}")
        spelled = pc.if_else(is_whole & ~matches(cells, r"^\d{4}[-/.](1[3-9]|[23]\d)[-/.]"), spelled, None)

        # Each spelling by itself, as pandas would put the day first in 2024-01-02 too.
        times = pc.coalesce(
            self._parsed(pc.if_else(day_first, spelled, None), "mixed", day_first=True),
            self._parsed(pc.if_else(day_first, None, spelled), "mixed"),
        )
        self._check_frames(pc.if_else(times.is_valid(), column, None))
        return times

    def _check_frames(self, column: pa.Array) -> None:
        if self.frame is None:
            return
        frames = _frames(column)
        differs = as_bools(pc.not_equal(frames, self.frame)) & as_bools(column.is_valid())
        found = frames[int(differs.argmax())].as_py()
        problem = f"which has {found}, unlike the first times. Write all alike, or pass --order none"
        refuse(differs, column, problem)

    def _rows_with_day_first(self, column: pa.Array, dates: _Dates) -> np.ndarray:
        """Mark the dates that have the day first. Those whose order is unknown or differs are refused."""
        day_first = np.zeros(len(column), bool)
        for mark in sorted(set(dates.mark) - {""}):
            has_mark = dates.mark == mark
            is_day_first = self.day_first.get(mark)
            if is_day_first is None:
                refuse(has_mark, column, f"whose day and month cannot be told apart. {_REMEDY}")
            month = dates.second if is_day_first else dates.first
            refuse(has_mark & (month > _MONTHS), column, f"with day and month unlike other rows. {_REMEDY}")
            day_first |= has_mark & bool(is_day_first)
        return day_first

    @staticmethod
    def _parsed(column: pa.Array, format: str, day_first: bool = False) -> pa.Array:
        import pandas as pd

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                times = pd.to_datetime(column.to_pandas(), format=format, dayfirst=day_first, errors="coerce", utc=True)
            except ValueError as error:
                raise CellError(0, f"cannot be read with this --date-format: {error}") from None
        is_in_range = times.dt.year.between(pd.Timestamp.min.year + 1, pd.Timestamp.max.year - 1)
        return pa.array(times.where(is_in_range)).cast(pa.timestamp("ns", "UTC"))


def _check_half_converted(column: pa.Array, dates: _Dates) -> None:
    """Refuse dates that a spreadsheet has read with day and month swapped wherever it could, and else left as text."""
    is_left = dates.mark != ""
    is_converted = matches(column, r"^\d{4}-\d\d-\d\d \d")
    if not is_left.any() or (np.maximum(dates.first, dates.second)[is_left] <= _MONTHS).any():
        return
    if not matches(column, r"^\d{4}-\d\d-(1[3-9]|[23]\d)").any():
        problem = "whose day and month a spreadsheet may have swapped, as it left later days as text. Write all alike"
        refuse(is_converted, column, problem)
