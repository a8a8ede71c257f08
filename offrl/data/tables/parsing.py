"""From a table's cells to records of a fixed size, one a row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.schema import limits
from offrl.data.store.tags import Kind
from offrl.data.tables.columns.names import counts_steps, listed
from offrl.data.tables.columns.roles import END_FLAGS, Roles
from offrl.data.tables.columns.sample import Sample
from offrl.data.tables.columns.survey import SampleCheck
from offrl.data.tables.contents import cells
from offrl.data.tables.contents.batches import Rows, as_bools, is_text
from offrl.data.tables.contents.cells import CellError, Numbers, Vocabulary
from offrl.data.tables.contents.times import Times
from offrl.data.tables.gaps import GapCounts
from offrl.errors import OffrlError

Reader: TypeAlias = Numbers | Vocabulary
OrderReader: TypeAlias = Callable[[pa.Array], pa.Array]
Keys: TypeAlias = dict[str, pa.Array]
"""What puts rows in order: `episode_0`, `episode_1` ... as text, and then `order_0` ... as numbers."""

_MASKS = ("mask", "next_mask")
_VALUED_ROLES = ("obs", "next_obs", "action", "reward", "propensity", *_MASKS)


def read_column(reader: Callable[[pa.Array], Any], rows: Rows, name: str, reading: Reading) -> Any:
    """Apply a reader to a column. An error names the row and the column."""
    try:
        return reader(rows.column(name))
    except CellError as error:
        raise reading.error(rows.numbers[error.index], f'column "{name}" {error.problem}.') from None
    except pa.ArrowException as error:
        raise OffrlError(
            f'{reading.name}: cannot use column "{name}", of type {rows.column(name).type}: {error}'
        ) from None


def read_matrix(readers: Sequence[tuple[str, Reader]], rows: Rows, reading: Reading) -> np.ndarray:
    """Read columns into a matrix of shape (rows, values): numbers, and the ids of labels, side by side."""
    parts = [read_column(reader, rows, name, reading) for name, reader in readers]
    return np.concatenate([part.T for part in parts]).T  # joining whole columns is quicker than interleaving them


def refuse_cells(
    bad: np.ndarray, readers: Sequence[tuple[str, Reader]], rows: Rows, reading: Reading, problem: str
) -> None:
    """Raise an error that names the row and column of the first `bad` value of a `read_matrix`, if there is one."""
    if not bad.any():
        return
    row, place = np.unravel_index(bad.argmax(), bad.shape)
    ends = np.cumsum([reader.size for _, reader in readers])
    name, _ = readers[int(np.searchsorted(ends, place, side="right"))]
    raise reading.error(rows.numbers[row], f'column "{name}" {problem}')


class Parser:
    """Turns batches of rows into NumPy records of the type `record`.

    Labels get ids in the order in which they turn up, as their sorted order is known only at the end. A record has
    room for `more_fields`, which the caller fills.
    """

    def __init__(
        self, sample: Sample, roles: Roles, reading: Reading, more_fields: Sequence[tuple[str, np.dtype]]
    ) -> None:
        self._reading = reading
        self._roles = roles
        self._sample_check = SampleCheck(sample, roles, reading)
        self.readers, self._order_readers = _readers(sample, roles, reading)
        self.sizes = {  # values a row, of the roles that the log has
            role: sum(reader.size for _, reader in readers) for role, readers in self.readers.items() if readers
        }
        self._check_sizes()

        values = [(role, bool if role in _MASKS else np.float64, (size,)) for role, size in self.sizes.items()]
        flags = [*(role for role in END_FLAGS if roles[role]), "obs_only", "incomplete", "has_next"]
        self.record = np.dtype(
            [("row", np.int64), *more_fields, *values, *((name, bool) for name in flags)], align=True
        )

        self.gaps = GapCounts(self.readers["obs"], self.readers["next_obs"])
        self._first_blank: dict[str, int] = {}  # the row, for each end flag that has been left blank
        self._says_false: set[str] = set()  # end flags that have been written out as false
        self._need_float64: set[str] = set()  # roles with a number that float32 might round

    def _check_sizes(self) -> None:
        owner = self._reading.name
        limits.within(self.sizes["obs"], limits.MOST_VALUES, owner, "values in an observation")
        if self.sizes.get("reward", 1) != 1:
            raise OffrlError(f'{owner}: "{self._roles["reward"][0]}" has several rewards a row. Give one number.')
        if "next_mask" in self.sizes and self.sizes["next_mask"] != self.sizes.get("mask"):
            raise OffrlError(f"{owner}: the next mask has no mask of its size. Pass --mask, or --next-mask none.")

    def float_type(self, role: str) -> type[np.floating]:
        """Return float32 if that loses nothing of the rows so far, and else float64."""
        return np.float64 if {role, f"next_{role}"} & self._need_float64 else np.float32

    def __call__(self, rows: Rows) -> tuple[np.ndarray, Keys]:
        """Return the records, and the keys that put them in order."""
        self._sample_check.check(rows)
        try:
            values = {role: read_matrix(self.readers[role], rows, self._reading) for role in self.sizes}
        except OffrlError:
            self._sample_check.check_kinds(rows, [*self.readers["obs"], *self.readers["action"]])
            raise
        self._note_precision(rows)

        records = np.zeros(len(rows.numbers), self.record)
        records["row"] = rows.numbers
        self.gaps.rows += len(records)
        obs_only = self._final_observations(values, rows)
        records["obs_only"] = obs_only

        if "next_obs" in values:
            records["has_next"] = self._reading.states_all_successors | ~np.isnan(values["next_obs"]).all(axis=1)
        if "reward" in values:
            self._fill_rewards(values["reward"][:, 0], rows, obs_only)

        needed = {"obs": np.ones(len(records), bool), "next_obs": records["has_next"]}
        for role in ("obs", "action", "reward", "mask", "next_obs"):
            if role in values:
                records["incomplete"] |= self._lacking(role, values[role], rows, needed.get(role, ~obs_only))

        for role, matrix in values.items():
            records[role] = self._mask(role, matrix, rows) if role in _MASKS else matrix
        for role in END_FLAGS:
            if self._roles[role]:
                records[role] = self._flags(role, rows, obs_only)
        return records, self._episode_keys(rows) | self._order_keys(rows, records)

    def _final_observations(self, values: dict[str, np.ndarray], rows: Rows) -> np.ndarray:
        """Mark the rows that have no action and no reward, and so hold only an episode's final observation."""
        if self._reading.options.one_step:
            return np.zeros(len(rows.numbers), bool)
        obs_only = np.isnan(values["action"]).all(axis=1)
        if "reward" in values:
            obs_only &= np.nan_to_num(values["reward"][:, 0]) == 0
        self._reading.notes.remark("no action, so taken as its episode's final observation", rows.numbers[obs_only])
        return obs_only

    def _fill_rewards(self, rewards: np.ndarray, rows: Rows, obs_only: np.ndarray) -> None:
        """Replace blank rewards, in place, if the caller said what they count as."""
        value = self._reading.options.blank_reward
        if value is not None:
            blank = np.isnan(rewards) & ~obs_only
            rewards[blank] = value
            self._reading.notes.remark(f"a blank reward, counted as {value:g}", rows.numbers[blank])

    def _note_precision(self, rows: Rows) -> None:
        for role in {"obs", "next_obs", "action"} - self._need_float64:
            numeric = (name for name, reader in self.readers[role] if isinstance(reader, Numbers))
            if not all(cells.fits_float32(rows.column(name)) for name in numeric):
                self._need_float64.add(role)

    def _mask(self, role: str, matrix: np.ndarray, rows: Rows) -> np.ndarray:
        bad = (matrix != 0) & (matrix != 1) & ~np.isnan(matrix)
        refuse_cells(bad, self.readers[role], rows, self._reading, "is a mask, and must hold only 0 and 1.")
        return matrix != 0

    def _lacking(self, role: str, matrix: np.ndarray, rows: Rows, needed: np.ndarray) -> np.ndarray:
        """Mark the `needed` rows that have a value that is not finite, if their episodes are to be dropped.

        If not, a missing feature is counted as a gap, and any other such value is refused.
        """
        finite = np.isfinite(matrix)
        if finite.all():
            return np.zeros(len(matrix), bool)
        bad = ~finite & needed[:, None]
        if self._reading.options.drop_incomplete:
            return bad.any(axis=1)

        if role in ("obs", "next_obs"):
            missing = bad & np.isnan(matrix)
            matrix[missing] = np.nan  # NaN has many bit patterns, which checksums would tell apart
            self.gaps.add(role, missing)
            bad &= ~missing
        if bad.any():
            if np.isinf(matrix.flat[bad.argmax()]):
                problem = "is infinite. Correct it,"
            else:
                problem = "is empty, or says that it is missing. Fill it,"
                problem += " pass --blank-reward 0 to count it as 0," if role == "reward" else ""
            problem += " or pass --drop-incomplete to skip those episodes."
            refuse_cells(bad, self.readers[role], rows, self._reading, problem)
        return np.zeros(len(matrix), bool)

    def _flags(self, role: str, rows: Rows, obs_only: np.ndarray) -> np.ndarray:
        """Read an end flag. People leave one blank for "no", which is safe to assume only if they never write "no"."""
        (name,) = self._roles[role]
        values = read_column(cells.flags, rows, name, self._reading)
        blank = np.isnan(values) & ~obs_only
        if blank.any():
            self._first_blank.setdefault(role, rows.numbers[blank.argmax()])
        if (values == 0).any():
            self._says_false.add(role)

        is_inverted = role in self._roles.inverted
        if role in self._first_blank and (role in self._says_false or is_inverted):
            raise self._reading.error(self._first_blank[role], f'column "{name}" is empty. Write true or false.')
        return values == (0 if is_inverted else 1)

    def _episode_keys(self, rows: Rows) -> Keys:
        keys = {}
        for index, name in enumerate(self._roles["episode"]):
            key = read_column(cells.labels, rows, name, self._reading).dictionary_decode()
            if key.null_count:
                raise self._reading.error(
                    rows.numbers[as_bools(key.is_null()).argmax()],
                    f'column "{name}" is empty. Say which episode the row is in.',
                )
            keys[f"episode_{index}"] = key
        return keys

    def _order_keys(self, rows: Rows, records: np.ndarray) -> Keys:
        """Read the columns of the order. A row that has none goes last, and its record is marked incomplete."""
        keys = {}
        for index, (name, reader) in enumerate(self._order_readers.items()):
            key = read_column(reader, rows, name, self._reading)
            lacking = as_bools(key.is_null()) & ~records["obs_only"]
            if lacking.any() and not (self._reading.options.drop_incomplete and self._roles["episode"]):
                raise self._reading.error(
                    rows.numbers[lacking.argmax()], f'column "{name}" is empty. Fill it, or pass --order none.'
                )
            records["incomplete"] |= lacking
            last = np.inf if pa.types.is_floating(key.type) else np.iinfo(np.int64).max
            keys[f"order_{index}"] = key.fill_null(last)
        return keys


def _readers(
    sample: Sample, roles: Roles, reading: Reading
) -> tuple[dict[str, list[tuple[str, Reader]]], dict[str, OrderReader]]:
    """Make a named reader for each column of each role that holds values, and one for each column of the order."""
    is_label = {
        name: name in roles.categorical or _holds_labels(sample, name, role, reading)
        for role in ("obs", "action")
        for name in roles[role]
    }
    is_label |= {later: is_label[name] for name, later in zip(roles["obs"], roles["next_obs"], strict=False)}

    date_format = reading.options.date_format
    kinds = {name: order_kind(sample, name, reading.options) for name in roles["order"]}
    counted = [name for name, kind in kinds.items() if kind != "time"]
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
    order: dict[str, OrderReader] = {}
    for name, kind in kinds.items():
        if kind == "time":
            order[name] = Times.like(sample.values(name), date_format)
        else:
            order[name] = number_reader(kind, numbers[name], "--order")
    return readers, order


def _holds_labels(sample: Sample, name: str, role: str, reading: Reading) -> bool:
    """Say whether a feature or action holds labels, and not amounts. One that can be used as neither is refused."""
    kind = sample.kind(name)
    values = sample.values(name)
    if kind == "time" and role == "obs":
        raise OffrlError(
            f'{reading.name}: the feature "{name}" holds dates or times. Turn it into a number, or leave it out.'
        )
    is_choice = role == "action" and reading.options.actions in ("discrete", "multi-discrete")
    if kind == "text" and is_text(values) and cells.has_units(values) and not is_choice:
        raise OffrlError(
            f'{reading.name}: column "{name}" has amounts with units, such as "{values[0]}". '
            "Remove the units, or pass --categorical for it."
        )
    return kind == "text" or (role == "action" and kind in ("truth", "time"))


def order_kind(sample: Sample, name: str, options: ReadOptions) -> Kind:
    """Say how to read a column that puts rows or episodes in order: as a "time", an "integer" or a "number"."""
    is_step_beside_time = counts_steps(name) and listed(options.time)  # the format is then meant for that time
    if sample.kind(name) == "time" or (options.date_format and not is_step_beside_time):
        return "time"
    values = sample.values(name)
    # One as large as a time in nanoseconds stays whole, as a float would round it.
    if sample.kind(name) in ("number", "text") and cells.matches(values.cast(pa.string()), r"^\d{16,19}$").all():
        return "integer"
    return "number"


def number_reader(kind: Kind, numbers: Numbers, option: str) -> OrderReader:
    """Make a reader for an order that is no time. `option` is what named its column."""
    if kind == "integer":
        return lambda column: pc.cast(column, pa.int64())
    numbers = replace(numbers, remedy=f"Pass --date-format if it is a date, or another {option}")
    return lambda column: pa.array(numbers(column)[:, 0], from_pandas=True)
