"""From a table's cells to records of a fixed size, one a row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.schema.encoding import name_key
from offrl.data.tables import cells
from offrl.data.tables.batches import Rows, as_bools, is_text
from offrl.data.tables.cells import CellError, Numbers, Vocabulary
from offrl.data.tables.roles import END_FLAGS, USUAL, Roles
from offrl.data.tables.sample import Sample
from offrl.data.tables.times import Times
from offrl.errors import OffrlError

Reader: TypeAlias = Numbers | Vocabulary
OrderReader: TypeAlias = Callable[[pa.Array], pa.Array]
_VALUED_ROLES = ("obs", "next_obs", "action", "reward", "propensity", "mask", "next_mask")


def read_column(reader: Callable[[pa.Array], Any], rows: Rows, name: str, reading: Reading) -> Any:
    try:
        return reader(rows.column(name))
    except CellError as error:
        raise reading.error(rows.numbers[error.index], f'column "{name}" {error.problem}.') from None
    except pa.ArrowException as error:
        raise OffrlError(
            f'{reading.name}: cannot use column "{name}", of type {rows.column(name).type}: {error}'
        ) from None


def read_matrix(readers: Sequence[tuple[str, Reader]], rows: Rows, reading: Reading) -> np.ndarray:
    """Rows by values: numbers, and the ids of labels, side by side."""
    parts = [read_column(reader, rows, name, reading) for name, reader in readers]
    return np.concatenate([part.T for part in parts]).T  # joining whole columns is quicker than interleaving them


def column_at(readers: Sequence[tuple[str, Reader]], place: int) -> str:
    return readers[int(np.searchsorted(np.cumsum([reader.size for _, reader in readers]), place, side="right"))][0]


class Parser:
    """Labels get ids in the order in which they turn up, as their sorted order is known only at the end."""

    def __init__(self, sample: Sample, roles: Roles, reading: Reading) -> None:
        self._reading, self._roles = reading, roles
        self._known = {name for name in sample.names if name not in roles.unused or sample.kind(name) != "empty"}
        self.readers, self._order = _readers(sample, roles, reading)
        self.sizes = {
            role: sum(reader.size for _, reader in readers) for role, readers in self.readers.items() if readers
        }
        self._check_sizes()
        wide = [(role, bool if role.endswith("mask") else np.float64, (count,)) for role, count in self.sizes.items()]
        marks = [*(role for role in END_FLAGS if roles[role]), "obs_only", "incomplete", "has_next"]
        self.record = np.dtype([("row", np.int64), *wide, *((name, bool) for name in marks)], align=True)
        self._first_blank: dict[str, int] = {}
        self._says_false: set[str] = set()
        self._wide: set[str] = set()  # roles with a number that float32 might round

    def _check_sizes(self) -> None:
        owner = self._reading.name
        limits.within(self.sizes["obs"], limits.MOST_VALUES, owner, "values in an observation")
        if self.sizes["reward"] != 1:
            raise OffrlError(f'{owner}: "{self._roles["reward"][0]}" has several rewards a row. Give one number.')
        if "next_mask" in self.sizes and self.sizes["next_mask"] != self.sizes.get("mask"):
            raise OffrlError(f"{owner}: the next mask has no mask of its size. Pass --mask, or --next-mask none.")

    def float_type(self, role: str) -> type[np.floating]:
        """float32 only if that loses nothing of the rows so far."""
        return np.float64 if {role, f"next_{role}"} & self._wide else np.float32

    def __call__(self, rows: Rows) -> tuple[np.ndarray, dict[str, pa.Array]]:
        """The records, and the keys that put them in order."""
        reading = self._reading
        for name in rows.columns.keys() - self._known:
            self._late_column(name, rows)
        values = {role: read_matrix(readers, rows, reading) for role, readers in self.readers.items() if readers}
        self._note_precision(rows)
        records = np.zeros(len(rows.numbers), self.record)
        records["row"] = rows.numbers
        no_action, reward = np.isnan(values["action"]).all(axis=1), values["reward"][:, 0]
        records["obs_only"] = obs_only = no_action & (np.isnan(reward) | (reward == 0)) & (not reading.options.one_step)
        reading.remark("no action, so taken as its episode's final observation", rows.numbers[obs_only])
        for role in ("obs", "action", "reward", "mask"):
            if role in values:
                records["incomplete"] |= self._lacking(role, values[role], rows, ~obs_only | (role == "obs"))
        if "next_obs" in values:
            records["has_next"] = has_next = ~np.isnan(values["next_obs"]).all(axis=1)
            records["incomplete"] |= self._lacking("next_obs", values["next_obs"], rows, has_next)
        for role, matrix in values.items():
            records[role] = self._mask(role, matrix, rows) if role.endswith("mask") else matrix
        for role in END_FLAGS:
            if self._roles[role]:
                records[role] = self._flags(role, rows, obs_only)
        return records, self._keys(rows, records)

    def _note_precision(self, rows: Rows) -> None:
        for role in {"obs", "next_obs", "action"} - self._wide:
            numeric = (name for name, reader in self.readers[role] if isinstance(reader, Numbers))
            if not all(cells.fits_float32(rows.column(name)) for name in numeric):
                self._wide.add(role)

    def _mask(self, role: str, matrix: np.ndarray, rows: Rows) -> np.ndarray:
        bad = (matrix != 0) & (matrix != 1) & ~np.isnan(matrix)
        self._refuse(role, bad, rows, "is a mask, and must hold only 0 and 1.")
        return matrix != 0

    def _refuse(self, role: str, bad: np.ndarray, rows: Rows, problem: str) -> None:
        if bad.any():
            row, place = np.unravel_index(bad.argmax(), bad.shape)
            raise self._reading.error(
                rows.numbers[row], f'column "{column_at(self.readers[role], int(place))}" {problem}'
            )

    def _lacking(self, role: str, matrix: np.ndarray, rows: Rows, needed: np.ndarray) -> np.ndarray:
        if (finite := np.isfinite(matrix)).all():
            return np.zeros(len(matrix), bool)
        bad = ~finite & needed[:, None]
        if not self._reading.options.drop_incomplete:
            is_infinite = np.isinf(matrix.flat[bad.argmax()])
            what = "is infinite. Correct" if is_infinite else "is empty, or says that it is missing. Fill"
            self._refuse(role, bad, rows, f"{what} it, or pass --drop-incomplete to skip those episodes.")
        return bad.any(axis=1)

    def _flags(self, role: str, rows: Rows, obs_only: np.ndarray) -> np.ndarray:
        """People leave a flag blank for "no". That is safe to assume only if they never write "no"."""
        (name,) = self._roles[role]
        values = read_column(cells.flags, rows, name, self._reading)
        if (blank := np.isnan(values) & ~obs_only).any():
            self._first_blank.setdefault(role, rows.numbers[blank.argmax()])
        if (values == 0).any():
            self._says_false.add(role)
        if role in self._first_blank and (role in self._says_false or role in self._roles.inverted):
            raise self._reading.error(self._first_blank[role], f'column "{name}" is empty. Write true or false.')
        return values == (role not in self._roles.inverted)

    def _keys(self, rows: Rows, records: np.ndarray) -> dict[str, pa.Array]:
        keys = {}
        for index, name in enumerate(self._roles["episode"]):
            keys[f"episode_{index}"] = key = read_column(cells.labels, rows, name, self._reading).dictionary_decode()
            if key.null_count:
                raise self._reading.error(
                    rows.numbers[as_bools(key.is_null()).argmax()],
                    f'column "{name}" is empty. Say which episode the row is in.',
                )
        for index, (name, reader) in enumerate(self._order.items()):
            key = read_column(reader, rows, name, self._reading)
            lacking = as_bools(key.is_null()) & ~records["obs_only"]
            if lacking.any() and not (self._reading.options.drop_incomplete and self._roles["episode"]):
                raise self._reading.error(
                    rows.numbers[lacking.argmax()], f'column "{name}" is empty. Fill it, or pass --order none.'
                )
            records["incomplete"] |= lacking
            keys[f"order_{index}"] = key.fill_null(np.inf if pa.types.is_floating(key.type) else np.iinfo(np.int64).max)
        return keys

    def _late_column(self, name: str, rows: Rows) -> None:
        if rows.columns[name].null_count < len(rows.numbers):
            row = rows.numbers[as_bools(rows.columns[name].is_valid()).argmax()]
            if any(
                name_key(name) in USUAL[role] and getattr(self._reading.options, role) is None for role in END_FLAGS
            ):
                raise self._reading.error(row, f'"{name}" appears for the first time. Put it in the first rows too.')
            self._reading.note(f'"{name}" first appears in {self._reading.where(row)}, and is not used.')
            self._known.add(name)


def _readers(
    sample: Sample, roles: Roles, reading: Reading
) -> tuple[dict[str, list[tuple[str, Reader]]], dict[str, OrderReader]]:
    """For each role that holds values, its columns' names and readers; and a reader for each column of the order."""
    is_label = {
        name: name in roles.categorical or _holds_labels(sample, name, role, reading)
        for role in ("obs", "action")
        for name in roles[role]
    }
    is_label |= {later: is_label[name] for name, later in zip(roles["obs"], roles["next_obs"], strict=False)}
    date_format = reading.options.date_format
    counted = [name for name in roles["order"] if sample.kind(name) != "time" and not date_format]
    amounts = [name for role in _VALUED_ROLES for name in roles[role] if not is_label.get(name)]
    numbers = sample.number_readers([*amounts, *counted])

    readers: dict[str, list[tuple[str, Reader]]] = {
        role: [(name, Vocabulary() if is_label.get(name) else numbers[name]) for name in roles[role]]
        for role in _VALUED_ROLES
    }
    readers["next_obs"] = [  # a successor has its feature's labels or width
        (later, reader if isinstance(reader, Vocabulary) else replace(numbers[later], width=reader.width))
        for later, (_, reader) in zip(roles["next_obs"], readers["obs"], strict=False)
    ]
    order = {
        name: _counter(sample, name, numbers[name]) if name in counted else Times.like(sample.values(name), date_format)
        for name in roles["order"]
    }
    return readers, order


def _holds_labels(sample: Sample, name: str, role: str, reading: Reading) -> bool:
    kind, values = sample.kind(name), sample.values(name)
    if kind == "time" and role == "obs":
        raise OffrlError(
            f'{reading.name}: the feature "{name}" holds dates or times. Turn it into a number, or leave it out.'
        )
    is_choice = role == "action" and reading.options.actions == "discrete"
    if kind == "text" and is_text(values) and cells.has_units(values) and not is_choice:
        raise OffrlError(
            f'{reading.name}: column "{name}" has amounts with units, such as "{values[0]}". '
            "Remove the units, or pass --categorical for it."
        )
    return kind == "text" or (role == "action" and kind in ("truth", "time"))


def _counter(sample: Sample, name: str, numbers: Numbers) -> OrderReader:
    """Reads an order that is a number. One as large as a time in nanoseconds stays whole, as a float would round it."""
    if len(values := sample.values(name)) and cells.matches(values.cast(pa.string()), r"^\d{16,19}$").all():
        return lambda column: pc.cast(column, pa.int64())
    remedy = "Pass --date-format if it is a date, or another --order"
    return lambda column: pa.array(replace(numbers, remedy=remedy)(column)[:, 0], from_pandas=True)
