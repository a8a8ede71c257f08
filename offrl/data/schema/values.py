"""Checking values on their way in, so that nothing past this point has to."""

from typing import Any

import numpy as np

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError


class BadValueError(OffrlError):
    def __init__(self, column: str, row: int, problem: str) -> None:
        super().__init__(f'Row {row}: "{column}" {problem}. Correct it, or leave its episode out.')
        self.column, self.row, self.problem = column, row, problem


def as_numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise OffrlError(f'The rows of "{name}" differ in shape. Give them all one shape.') from None
    if array.dtype.kind not in "biuf":
        raise OffrlError(f'"{name}" holds values of type {array.dtype}. Give it as numbers.')
    return array


def checked(schema: Schema, columns: spaces.Columns, row_numbers: np.ndarray) -> spaces.Columns:
    """`columns` in the dtypes of `schema`. Raises for the earliest row that holds a bad value."""
    types, parts = schema.row_types(), schema.observed() | schema.actions()
    result, errors = {}, []
    for name, given in columns.items():
        plain = name.removeprefix("final_").removeprefix("next_")
        dtype, shape = types[plain]
        if given.shape[1:] != shape:
            raise OffrlError(f'A row of "{name}" has the shape {given.shape[1:]}, and must have {shape}.')
        with np.errstate(invalid="ignore", over="ignore"):
            result[name] = cast = given.astype(dtype, copy=False)
        bad, expected = _faults(plain, parts.get(plain), given, cast)
        if bad.any():
            where = np.unravel_index(bad.argmax(), bad.shape)
            problem = f"is {given[where]}, and must be {expected}"
            errors.append(BadValueError(name, int(row_numbers[where[0]]), problem))
    if errors:
        raise min(errors, key=lambda error: error.row)
    return result


def _faults(name: str, leaf: spaces.Leaf | None, given: np.ndarray, cast: np.ndarray) -> tuple[np.ndarray, str]:
    if name == "propensity":  # NaN stands for "not known"
        return (cast <= 0) | (cast > 1), "a probability above 0"
    if cast.dtype.kind == "f":
        return ~np.isfinite(cast), "a finite number"
    altered = np.zeros(0, bool) if cast is given else cast != given
    if leaf is not None and (ids := spaces.id_range(leaf)):
        return (cast != given) | (cast < ids[0]) | (cast > ids[1]), f"in {spaces.describe(leaf)}"
    return altered, "0 or 1" if cast.dtype == bool else f"a whole number that fits {cast.dtype}"
