"""Dates and times, for putting rows in order."""

import warnings
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tables.batches import as_bools, is_text
from offrl.data.tables.cells import CellError, matches, refuse, tidy

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4}))($|[ t,])|^\d\d?:\d\d|^\d{8}t\d"
    rf"|\d\d?(st|nd|rd|th|\.)?[- ]?{_MONTH}[-., ]*\d\d|{_MONTH}\.? \d\d?(st|nd|rd|th)?,? \d{{4}}"
)
_DAY_AND_MONTH = r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)[-/.]\d"


def is_time(sample: pa.Array) -> bool:
    return bool(pa.types.is_temporal(sample.type) or (is_text(sample) and matches(tidy(sample), _DATE).mean() > 0.5))


def _leading_numbers(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Of dates that begin with a day and a month in either order; 0 for others."""
    parts = pc.extract_regex(column, _DAY_AND_MONTH).flatten()
    return parts[0].cast(pa.int64()).fill_null(0).to_numpy(), parts[2].cast(pa.int64()).fill_null(0).to_numpy()


@dataclass(frozen=True)
class Times:
    """Reads times as int64. Those with a zone are compared in UTC."""

    format: str | None = None
    day_first: bool | None = None

    @staticmethod
    def like(sample: pa.Array, format: str | None) -> "Times":
        if format or not is_text(sample):
            return Times(format)
        first, second = _leading_numbers(plain := tidy(sample))
        if (
            matches(plain, r"^\d\d[-/.]\d\d?[-/.]\d\d\b").all()
            and len(set(first)) <= 2 < len(plain)
            and first.max() > 12
        ):
            return Times()  # the year may come first
        is_day_first = (first > 12).any() or matches(plain, r"^\d\d?\.").any()
        return Times(day_first=bool(is_day_first) if is_day_first or (second > 12).any() else None)

    def __call__(self, column: pa.Array) -> pa.Array:
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return column.cast(pa.timestamp("ns", getattr(column.type, "tz", None))).cast(pa.int64())
        if pa.types.is_duration(column.type):
            return column.cast(pa.duration("ns")).cast(pa.int64())
        column = column.cast(pa.string())
        for zone in () if self.format else (None, "UTC"):
            try:
                return column.cast(pa.timestamp("ns", zone)).cast(pa.int64())
            except pa.ArrowInvalid:
                continue
        return self._spelled_out(pc.if_else(tidy(column).is_null(), None, pc.utf8_trim_whitespace(column)))

    def _spelled_out(self, column: pa.Array) -> pa.Array:
        import pandas as pd

        remedy = "Pass --date-format, as in %d/%m/%Y or %m/%d/%Y"
        first, second = _leading_numbers(column)
        if self.format is None and self.day_first is None:
            refuse(first > 0, column, f"whose day and month cannot be told apart. {remedy}")
        elif self.format is None:
            refuse(
                (second if self.day_first else first) > 12, column, f"with day and month unlike other rows. {remedy}"
            )
        values = column.to_pandas()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                times = pd.to_datetime(values, format=self.format or "mixed", errors="coerce", utc=True)
            except ValueError as error:
                raise CellError(0, f"cannot be read with this --date-format: {error}") from None
            if self.day_first:  # only for these rows: pandas would swap 2024-01-02 too
                swapped = pd.to_datetime(values[first > 0], format="mixed", dayfirst=True, errors="coerce", utc=True)
                times = times.dt.as_unit("ns").mask(first > 0, swapped)
        parsed = pa.array(times)
        bad = as_bools(column.is_valid()) & as_bools(parsed.is_null())
        refuse(bad, column, f"which is no date{f' in the format {self.format}' if self.format else ''}. {remedy}")
        return parsed.cast(pa.timestamp("ns", "UTC")).cast(pa.int64())
