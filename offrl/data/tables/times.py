"""Dates and times, for putting rows in order.

Arrow and pandas parse them. Which of day and month comes first is settled here, as both would guess it in silence.
"""

import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tables.batches import as_bools, is_text
from offrl.data.tables.cells import CellError, matches, refuse, tidy

_MONTHS = 12
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = "|".join(
    [
        r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4}))($|[ t,])",  # 2024-01-09, 9/1/24
        r"^\d\d?:\d\d",  # 14:30
        r"^\d{8}t\d",  # 20240109T1430
        rf"\d\d?(st|nd|rd|th|\.)?[- ]?{_MONTH}[-., ]*\d\d",  # 9 Jan 2024
        rf"{_MONTH}\.? \d\d?(st|nd|rd|th)?,? \d{{4}}",  # Jan 9, 2024
    ]
)
_TIME_OF_DAY = r"^\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?)?$"
_DAY_AND_MONTH = r"^(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.]\d"
_NAMED_OFFSET = r"(?:GMT|UTC)([-+]\d)"
_REMEDY = "Pass --date-format, as in %d/%m/%Y or %m/%d/%Y"


def is_time(sample: pa.Array) -> bool:
    """Say whether most of a column's cells look like dates or times."""
    if is_text(sample):
        return bool(matches(tidy(sample), _TIME).mean() > 0.5)
    return bool(pa.types.is_temporal(sample.type))


def is_time_of_day(sample: pa.Array) -> bool:
    """Say whether a column has times with no date, which start again at midnight."""
    if is_text(sample):
        return bool(len(sample) and matches(tidy(sample), _TIME_OF_DAY).all())
    return bool(pa.types.is_time(sample.type))


def _leading_numbers(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the first two numbers of dates that begin with a day and a month in either order, and 0 for others."""
    first, second = pc.extract_regex(column, _DAY_AND_MONTH).flatten()
    return first.cast(pa.int64()).fill_null(0).to_numpy(), second.cast(pa.int64()).fill_null(0).to_numpy()


def _is_day_first(sample: pa.Array) -> bool | None:
    """Say whether the day comes before the month, or None if the cells do not show it."""
    first, second = _leading_numbers(sample)
    # In 24-01-09, a first number that hardly varies may be the year.
    has_short_year = matches(sample, r"^\d\d[-/.]\d\d?[-/.]\d\d\b").all()
    if has_short_year and len(set(first)) <= 2 < len(sample) and first.max() > _MONTHS:
        return None
    if (first > _MONTHS).any() or matches(sample, r"^\d\d?\.").any():
        return True
    if (second > _MONTHS).any():
        return False
    return None


@dataclass(frozen=True)
class Times:
    """Reads a column of times as int64 nanoseconds. Those with a zone are compared in UTC."""

    format: str | None = None
    day_first: bool | None = None

    @staticmethod
    def like(sample: pa.Array, format: str | None) -> "Times":
        """Make a reader for a column that has the cells in `sample`."""
        if format or not is_text(sample):
            return Times(format)
        return Times(day_first=_is_day_first(tidy(sample)))

    def __call__(self, column: pa.Array) -> pa.Array:
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return column.cast(pa.timestamp("ns", getattr(column.type, "tz", None))).cast(pa.int64())
        if pa.types.is_duration(column.type):
            return column.cast(pa.duration("ns")).cast(pa.int64())

        column = column.cast(pa.string())
        if not self.format:
            for zone in (None, "UTC"):
                with suppress(pa.ArrowInvalid):  # the quick way, for ISO 8601
                    return column.cast(pa.timestamp("ns", zone)).cast(pa.int64())

        column = pc.if_else(tidy(column).is_null(), None, pc.utf8_trim_whitespace(column))
        first, second = _leading_numbers(column)
        if self.format is None:
            self._check_day_and_month(column, first, second)
        times = self._parsed(column, has_day_and_month=first > 0)

        unreadable = as_bools(column.is_valid()) & as_bools(times.is_null())
        in_format = f" in the format {self.format}" if self.format else ""
        refuse(unreadable, column, f"which is no date{in_format}. {_REMEDY}")
        return times.cast(pa.timestamp("ns", "UTC")).cast(pa.int64())

    def _check_day_and_month(self, column: pa.Array, first: np.ndarray, second: np.ndarray) -> None:
        if self.day_first is None:
            refuse(first > 0, column, f"whose day and month cannot be told apart. {_REMEDY}")
        else:
            month = second if self.day_first else first
            refuse(month > _MONTHS, column, f"with day and month unlike other rows. {_REMEDY}")

    def _parsed(self, column: pa.Array, has_day_and_month: np.ndarray) -> pa.Array:
        """Parse times however they are spelled. What is no time becomes null."""
        import pandas as pd

        if not self.format:
            # pandas takes GMT+0200 for two hours behind, as POSIX does. Whoever writes it in a log means +0200.
            column = pc.replace_substring_regex(column, _NAMED_OFFSET, r"\1")
        values = column.to_pandas()

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                times = pd.to_datetime(values, format=self.format or "mixed", errors="coerce", utc=True)
            except ValueError as error:
                raise CellError(0, f"cannot be read with this --date-format: {error}") from None
            if self.day_first:  # only for these rows: pandas would swap 2024-01-02 too
                swapped = pd.to_datetime(
                    values[has_day_and_month], format="mixed", dayfirst=True, errors="coerce", utc=True
                )
                times = times.dt.as_unit("ns").mask(has_day_and_month, swapped)
        return pa.array(times)
