"""Putting a log's rows in episode order, on disk. A log that is in order already is not sorted."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.columns.names import counts_steps
from offrl.data.tables.columns.roles import END_FLAGS, Roles
from offrl.data.tables.contents.batches import as_bools
from offrl.data.tables.parsing import Keys
from offrl.errors import OffrlError

SORT_MEMORY = "384MB"
_HALF_A_DAY = 12 * 3600 * 10**9  # in nanoseconds


class Neighbours:
    """Compares each row's keys with those of the row before it, also from one batch to the next."""

    def __init__(self) -> None:
        self._last: Keys = {}

    def __call__(self, keys: Keys, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each row begins a run of one episode's rows, and how far its order is past the row before."""
        begins = np.zeros(count, bool)
        begins[0] = not self._last
        advance = np.zeros(count)
        for name, key in keys.items():
            previous = pa.concat_arrays([self._last.get(name, key[:1]), key[:-1]])
            if name.startswith("episode"):
                begins |= as_bools(pc.not_equal(key, previous))
            else:
                now = key.to_numpy()
                before = previous.to_numpy()
                decides = (advance == 0) & (now != before)  # the first column that differs
                advance[decides] = now[decides] - before[decides]
        self._last = {name: key[-1:] for name, key in keys.items()}
        return begins, advance


class Ordering:
    """Inspects and keeps records in the file's order, and then gives them back in episode order.

    `by_time_of_day` says that the order is a time with no date.
    """

    def __init__(self, record: np.dtype, roles: Roles, reading: Reading, by_time_of_day: bool) -> None:
        self._record = record
        self._roles = roles
        self._reading = reading

        # What `keep` writes.
        self._path = reading.scratch.folder / "rows.arrow"
        self._file: pa.ipc.RecordBatchStreamWriter | None = None
        self.rows = 0

        # What `inspect` finds.
        self._file_neighbours = Neighbours()
        self._run_hashes = [np.zeros(0, np.int64)]  # of the episode's id, for each run of one episode's rows
        self._is_interleaved = False
        self._order_falls = False  # within an episode
        self._order_rises = False
        self._first_step: float | None = None
        self.restarts = False  # whether the step count has started again

        # What `mark` uses.
        self._ordered_neighbours = Neighbours()
        self._check = _OrderCheck(roles, reading, by_time_of_day)

    def keep(self, records: np.ndarray, keys: Keys) -> None:
        """Write records to a scratch file, with their keys and their places in the log."""
        packed = pa.FixedSizeBinaryArray.from_buffers(
            pa.binary(records.itemsize), len(records), [None, pa.py_buffer(records.view(np.uint8))]
        )
        batch = pa.record_batch(keys | {"serial": np.arange(self.rows, self.rows + len(records)), "record": packed})
        if self._file is None:
            self._file = self._reading.scratch.enter_context(pa.ipc.new_stream(str(self._path), batch.schema))
        self._file.write_batch(batch)
        self.rows += len(records)

    def inspect(self, keys: Keys, count: int) -> None:
        """Look for signs of disorder in the file's next `count` rows."""
        if not keys or self._is_interleaved:
            return
        begins, advance = self._file_neighbours(keys, count)
        if self._roles["episode"]:
            ids = [key.filter(begins).to_pylist() for name, key in keys.items() if name.startswith("episode")]
            hashes = np.array([hash(id) for id in zip(*ids, strict=True)], np.int64)
            self._run_hashes.append(hashes)
            self._is_interleaved = _has_repeats(hashes)
        else:
            restarts = ~begins & self._at_first_step(keys)
            self.restarts |= bool(restarts.any())
            begins |= restarts
        self._order_falls |= bool((advance[~begins] < 0).any())
        self._order_rises |= bool((advance[~begins] > 0).any())

    def _at_first_step(self, keys: Keys) -> np.ndarray:
        """Mark the rows where a step count from 0 or 1 is back where it began, which starts a new episode."""
        steps = keys["order_0"].to_numpy()
        if self._first_step is None:
            self._first_step = steps[0]
        if len(keys) == 1 and self._first_step in (0, 1):
            return steps == self._first_step
        return np.zeros(len(steps), bool)

    @property
    def is_disordered(self) -> bool:
        """Whether the rows so far have shown that the log must be sorted."""
        return self._is_interleaved or self._order_falls

    def needs_sort(self) -> bool:
        """Say whether the log must be sorted, once all rows have been inspected."""
        self._is_interleaved = self._is_interleaved or _has_repeats(np.concatenate(self._run_hashes))
        self._run_hashes = [np.zeros(0, np.int64)]
        return self.is_disordered

    def mark(self, records: np.ndarray, keys: Keys, serial: np.ndarray) -> np.ndarray | None:
        """Check the next records in episode order, and mark those that begin an episode, if the keys say.

        `serial` has their places in the log.
        """
        begins, advance = self._ordered_neighbours(keys, len(records))
        restarts = self.restarts and not self.is_disordered
        if restarts:
            begins |= self._at_first_step(keys)
        if self._roles["order"]:
            self._check.add(records, serial, begins, advance)
        return begins if self._roles["episode"] or restarts else None

    def __iter__(self) -> Iterator[tuple[np.ndarray, Keys, np.ndarray | None]]:
        """Yield the records that were kept, each batch with its keys and its `mark`."""
        assert self._file is not None
        self._file.close()
        needs_sort = self.needs_sort()
        if needs_sort:
            self._reading.notes.add(
                f"The rows were sorted by {', '.join(self._roles['episode'] + self._roles['order'])}."
            )
        if self._order_falls and self._order_rises and not self._is_interleaved and not self._check.flags_show_errors:
            self._check.refuse_if_guessed("goes up and down within an episode")

        size = self._record.itemsize
        with pa.OSFile(str(self._path)) as file:
            kept = pa.ipc.open_stream(file)
            batches = self._sorted(kept) if needs_sort else kept
            for batch in batches:
                packed = batch["record"].cast(pa.binary(size))
                _, content = packed.buffers()
                records = np.frombuffer(content, self._record, count=len(packed), offset=packed.offset * size)
                keys = {name: batch[name] for name in batch.schema.names if name not in ("serial", "record")}
                yield records, keys, self.mark(records, keys, batch["serial"].to_numpy())

    def _sorted(self, batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        import duckdb

        # Length first puts user2 before user10, and 2 before 10.
        names = [name for name in batches.schema.names if name != "record"]
        keys = [f"length({name}), {name}" if name.startswith("episode") else name for name in names]
        config: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": SORT_MEMORY,
            "threads": 2,
            "temp_directory": str(self._reading.scratch.folder / "sort"),
            "autoinstall_known_extensions": False,
        }
        try:
            with duckdb.connect(config=config) as database:
                database.execute("SET enable_progress_bar = false")
                database.register("log", batches)
                ordered = database.sql(f"SELECT * FROM log ORDER BY {', '.join(keys)}")
                yield from ordered.to_arrow_reader(limits.block_rows(self._record.itemsize))
        except (duckdb.Error, OSError) as error:
            cause = str(error).splitlines()[0]
            raise OffrlError(
                f"Cannot sort {self._reading.name}: {cause}. Make room beside the output, or sort it first."
            ) from error


def _has_repeats(hashes: np.ndarray) -> bool:
    """Say whether any value occurs twice. This sorts `hashes` in place."""
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


class _OrderCheck:
    """Looks through records in episode order for signs that this order is wrong.

    Equal times keep the file's order, if that can be trusted. A step's number never repeats, and has no gaps.
    """

    def __init__(self, roles: Roles, reading: Reading, by_time_of_day: bool) -> None:
        self._reading = reading
        self._name = ", ".join(roles["order"])
        self._counts_steps = counts_steps(self._name)
        self._by_time_of_day = by_time_of_day
        self._has_successors = bool(roles["next_obs"])
        self._has_ids = bool(roles["episode"])
        self._flags = [role for role in END_FLAGS if roles[role]]
        self.flags_show_errors = self._has_ids and bool(self._flags)  # a wrong sort puts rows after a flag

        self._was_reordered = False
        self._has_row_after_flag = False
        self._first_tie: tuple[int, int] | None = None  # the numbers of two rows

        # Of the last row of the batch before.
        self._last_serial = -1
        self._last_row = 0
        self._last_flag = False

    def refuse_if_guessed(self, sign: str) -> None:
        """Refuse a column that is only named like a time: it may be a duration, or a clock that passes midnight."""
        if self._reading.options.order is None and not self._counts_steps:
            raise OffrlError(
                f'{self._reading.name}: "{self._name}" {sign}, so it may not give the rows\' order. '
                "Name it in --order to sort by it, or pass --order none to keep the file's order."
            )

    def add(self, records: np.ndarray, serial: np.ndarray, begins: np.ndarray, advance: np.ndarray) -> None:
        """Check the next batch. `begins` and `advance` are as from `Neighbours`."""
        rows = records["row"]
        continues = ~begins & ~records["obs_only"] & ~records["incomplete"]
        moved = continues & (np.diff(serial, prepend=self._last_serial) < 0)  # the file has it before its predecessor
        self._was_reordered |= bool(moved.any())
        self._last_serial = serial[-1]

        if self.flags_show_errors:
            self._check_flags(records, continues)
        elif self._by_time_of_day and (advance[moved] > _HALF_A_DAY).any():
            self.refuse_if_guessed("seems to pass midnight within an episode")
        self._check_ties(rows, continues & (advance == 0))
        if self._counts_steps and not self._has_successors:
            self._report_gaps(rows[continues], advance[continues])

    def _check_flags(self, records: np.ndarray, continues: np.ndarray) -> None:
        flagged = np.logical_or.reduce([records[name] for name in self._flags])
        follows_flag = np.append(self._last_flag, flagged[:-1])
        self._last_flag = flagged[-1]
        self._has_row_after_flag |= bool((continues & follows_flag).any())
        if self._was_reordered and self._has_row_after_flag:
            self.refuse_if_guessed("puts rows after the end of their episode")

    def _check_ties(self, rows: np.ndarray, ties: np.ndarray) -> None:
        if ties.any():
            if self._first_tie is None:
                previous_rows = np.append(self._last_row, rows[:-1])
                self._first_tie = (previous_rows[ties.argmax()], rows[ties.argmax()])
            self._reading.notes.remark(
                f"the same {self._name} as the row before, so the file's order was kept", rows[ties]
            )
        self._last_row = rows[-1]

        if self._first_tie and (self._counts_steps or self._was_reordered):
            earlier, later = self._first_tie
            whose = "of the same episode" if self._has_ids else "and no column tells episodes apart"
            raise self._reading.error(
                later,
                f'"{self._name}" is the same as in {self._reading.where(earlier)}, {whose}. '
                "Remove a repeated row, or pass --episode, more columns in --order, or --order none.",
            )

    def _report_gaps(self, rows: np.ndarray, advance: np.ndarray) -> None:
        """Report where a step count skips ahead, if it mostly goes up by one."""
        if 2 * (advance == 1).sum() > len(advance):
            what = f"{self._name} skips ahead, so the row before may have the wrong successor"
            self._reading.notes.remark(what, rows[advance > 1])
