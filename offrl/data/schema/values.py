"""Checking values on their way in, so that nothing past this point has to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError


class BadValueError(OffrlError):
    """A value that its column cannot hold. A caller who knows the row by another name can reword it from its parts."""

    def __init__(self, column: str, row: int, problem: str) -> None:
        super().__init__(f'Row {row}: "{column}" {problem}. Correct it, or leave its episode out.')
        self.column = column
        self.row = row
        self.problem = problem


def as_numbers(name: str, values: Any) -> np.ndarray:
    """Turn a column's values into an array of numbers, or raise."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise OffrlError(f'The rows of "{name}" differ in shape. Give them all one shape.') from None
    if array.dtype.kind not in "biuf":
        raise OffrlError(f'"{name}" holds values of type {array.dtype}. Give it as numbers.')
    return array


def check_is_bare(space: Space, obs: Any) -> None:
    """Refuse all that an environment's `reset` or `step` returned, where only its observation is meant."""
    if not (isinstance(obs, tuple) and len(obs) in (2, 5) and isinstance(obs[-1], Mapping)):
        return
    fits_the_space = isinstance(space, Tuple) and len(space) == len(obs) and isinstance(space[-1], Dict)
    if not fits_the_space:
        unpacked = "obs, info = env.reset()" if len(obs) == 2 else "obs, *rest = env.step(action)"
        raise OffrlError(f"obs is a tuple that ends in an info. Pass only the observation, as in `{unpacked}`.")


def checked(schema: Schema, columns: spaces.Columns, row_numbers: np.ndarray) -> spaces.Columns:
    """Cast `columns` to the dtypes of `schema`, or raise for the earliest row that holds a bad value."""
    types = schema.row_types()
    leaves = schema.observed() | schema.actions()
    result = {}
    errors = []
    for name, given in columns.items():
        base_name = name.removeprefix("final_").removeprefix("next_")
        dtype, shape = types[base_name]
        if given.shape[1:] != shape:
            raise OffrlError(f'A row of "{name}" has the shape {given.shape[1:]}, and must have {shape}.')
        with np.errstate(invalid="ignore", over="ignore"):
            result[name] = given.astype(dtype, copy=False)

        bad, expected = _bad_values(base_name, leaves.get(base_name), given, result[name])
        if dtype.kind == "f" and base_name in schema.gaps:
            bad &= ~schema.is_missing(base_name, given)
        if bad.any():
            where = np.unravel_index(bad.argmax(), bad.shape)
            problem = f"is {given[where]}, and must be {expected}"
            errors.append(BadValueError(name, int(row_numbers[where[0]]), problem))
    if errors:
        raise min(errors, key=lambda error: error.row)
    return result


def _bad_values(name: str, leaf: spaces.Leaf | None, given: np.ndarray, cast: np.ndarray) -> tuple[np.ndarray, str]:
    """Return a mask of a column's bad values, and in words what they must be."""
    if name == "propensity":  # NaN stands for "not known"
        return (cast <= 0) | (cast > 1), "a probability above 0"
    if cast.dtype.kind == "f":
        return ~np.isfinite(cast), "a finite number"
    if leaf is not None and (id_range := spaces.id_range(leaf)):
        low, high = id_range
        return (cast != given) | (cast < low) | (cast > high), f"in {spaces.describe(leaf)}"
    altered = np.zeros(0, bool) if cast is given else cast != given  # spares a pass over images
    expected = "0 or 1" if cast.dtype == bool else f"a whole number that fits {cast.dtype}"
    return altered, expected
