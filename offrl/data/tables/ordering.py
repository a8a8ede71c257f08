"""Putting a log's rows in episode order, on disk. A log that is in order already is not sorted."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.batches import as_bools
from offrl.data.tables.roles import END_FLAGS, Roles, counts_steps
from offrl.errors import OffrlError

SORT_MEMORY = "384MB"


class Neighbours:
    """Compares each row's keys with those of the row before it, also from one batch to the next."""

    def __init__(self) -> None:
        self._last: dict[str, pa.Array] = {}

    def __call__(self, keys: dict[str, pa.Array], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether the row begins a run of one episode's rows, and how far its order lies past the previous row's."""
        begins, advance = np.zeros(count, bool), np.zeros(count)
        begins[0] = not self._last
        for name, key in keys.items():
            previous = pa.concat_arrays([self._last.get(name, key[:1]), key[:-1]])
            if name.startswith("episode"):
                begins |= as_bools(pc.not_equal(key, previous))
            else:
                now, before = key.to_numpy(), previous.to_numpy()
                undecided = (advance == 0) & (now != before)
                advance[undecided] = now[undecided] - before[undecided]
        self._last = {name: key[-1:] for name, key in keys.items()}
        return begins, advance


class Ordering:
    """Inspects and keeps records in the file's order, and then gives them back in episode order."""

    def __init__(self, record: np.dtype, roles: Roles, reading: Reading) -> None:
        self._record, self._roles, self._reading = record, roles, reading
        self._path = reading.scratch / "rows.arrow"
        self._file: pa.ipc.RecordBatchStreamWriter | None = None
        self._neighbours, self._runs = Neighbours(), [np.zeros(0, np.int64)]
        self._is_interleaved = self._goes_back = self._goes_on = False
        self.restarts = False  # whether the step count has started again
        self._ordered_neighbours, self._check = Neighbours(), _OrderCheck(roles, reading)
        self._lowest: float | None = None
        self.rows = 0

    def keep(self, records: np.ndarray, keys: dict[str, pa.Array]) -> None:
        packed = pa.FixedSizeBinaryArray.from_buffers(
            pa.binary(records.itemsize), len(records), [None, pa.py_buffer(records.view(np.uint8))]
        )
        batch = pa.record_batch(keys | {"serial": np.arange(self.rows, self.rows + len(records)), "record": packed})
        if self._file is None:
            self._file = self._reading.enter_context(pa.ipc.new_stream(str(self._path), batch.schema))
        self._file.write_batch(batch)
        self.rows += len(records)

    def inspect(self, keys: dict[str, pa.Array], count: int) -> None:
        if not keys or self._is_interleaved:
            return
        begins, advance = self._neighbours(keys, count)
        if self._roles["episode"]:
            ids = [key.filter(begins).to_pylist() for name, key in keys.items() if name.startswith("episode")]
            self._runs.append(np.array([hash(id) for id in zip(*ids, strict=True)], np.int64))
            self._is_interleaved = _repeats(self._runs[-1])
        else:  # a step count that falls back to where it began starts a new episode
            steps = keys["order_0"].to_numpy()
            self._lowest = steps[0] if self._lowest is None else self._lowest
            restarts = ~begins & (steps == self._lowest) & (len(keys) == 1 and self._lowest in (0, 1))
            self.restarts |= bool(restarts.any())
            begins |= restarts
        self._goes_back |= bool((advance[~begins] < 0).any())
        self._goes_on |= bool((advance[~begins] > 0).any())

    @property
    def is_disordered(self) -> bool:
        """As far as the rows so far have shown."""
        return self._is_interleaved or self._goes_back

    def needs_sort(self) -> bool:
        """Once all rows have been inspected."""
        self._is_interleaved = self._is_interleaved or _repeats(np.concatenate(self._runs))
        self._runs = self._runs[:1]
        return self.is_disordered

    def mark(self, records: np.ndarray, keys: dict[str, pa.Array], serial: np.ndarray) -> np.ndarray | None:
        """For the next records in episode order: which begin an episode, if the keys say."""
        begins, advance = self._ordered_neighbours(keys, len(records))
        if restarts := self.restarts and not self.is_disordered:
            begins |= keys["order_0"].to_numpy() == self._lowest
        if self._roles["order"]:
            self._check.add(records, serial, begins, advance)
        return begins if self._roles["episode"] or restarts else None

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """The records that were kept, each batch with its `mark`."""
        assert self._file is not None
        self._file.close()
        if needs_sort := self.needs_sort():
            self._reading.note(f"The rows were sorted by {', '.join(self._roles['episode'] + self._roles['order'])}.")
        has_proof = self._roles["episode"] and any(self._roles[role] for role in END_FLAGS)  # flags show a wrong sort
        if self._goes_back and self._goes_on and not self._is_interleaved and not has_proof:
            self._check.doubt("goes up and down within an episode")
        with pa.OSFile(str(self._path)) as file:
            batches = pa.ipc.open_stream(file)
            for batch in self._sorted(batches) if needs_sort else batches:
                packed, size = batch["record"].cast(pa.binary(self._record.itemsize)), self._record.itemsize
                records = np.frombuffer(packed.buffers()[1], self._record, len(packed), packed.offset * size)
                keys = {name: batch[name] for name in batch.schema.names if name not in ("serial", "record")}
                yield records, self.mark(records, keys, batch["serial"].to_numpy())

    def _sorted(self, batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        import duckdb

        # Length first puts user2 before user10, and 2 before 10.
        keys = [f"length({name}), {name}" if name.startswith("episode") else name for name in batches.schema.names[:-1]]
        config: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": SORT_MEMORY,
            "threads": 2,
            "temp_directory": str(self._reading.scratch / "sort"),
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


def _repeats(hashes: np.ndarray) -> bool:
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


class _OrderCheck:
    """Equal times keep the file's order, if that can be trusted. A step's number never repeats, and has no gaps."""

    def __init__(self, roles: Roles, reading: Reading) -> None:
        self._reading, self._name = reading, ", ".join(roles["order"])
        self._counts_steps, self._has_successors = counts_steps(self._name), bool(roles["next_obs"])
        self._has_ids, self._flags = bool(roles["episode"]), [role for role in END_FLAGS if roles[role]]
        self._last_serial, self._last_row = -1, 0
        self._tie: tuple[int, int] | None = None
        self._was_reordered = self._has_inner_flag = self._last_flag = False

    def doubt(self, sign: str) -> None:
        """A column that is only named like a time may be a duration, or a clock that passes midnight."""
        if self._reading.options.order is None and not self._counts_steps:
            raise OffrlError(
                f'{self._reading.name}: "{self._name}" {sign}, so it may not give the rows\' order. '
                "Name it in --order to sort by it, or pass --order none to keep the file's order."
            )

    def add(self, records: np.ndarray, serial: np.ndarray, begins: np.ndarray, advance: np.ndarray) -> None:
        rows, inside = records["row"], ~begins & ~records["obs_only"] & ~records["incomplete"]
        self._was_reordered |= bool((inside & (np.diff(serial, prepend=self._last_serial) < 0)).any())
        flagged = np.logical_or.reduce([np.zeros(len(rows), bool), *(records[name] for name in self._flags)])
        self._has_inner_flag |= self._has_ids and bool((inside & np.append(self._last_flag, flagged[:-1])).any())
        if self._was_reordered and self._has_inner_flag:
            self.doubt("puts rows after the end of their episode")
        if (ties := inside & (advance == 0)).any():
            self._tie = self._tie or (np.append(self._last_row, rows)[ties.argmax()], rows[ties.argmax()])
            self._reading.remark(f"the same {self._name} as the row before, so the file's order was kept", rows[ties])
        if self._tie and (self._counts_steps or self._was_reordered):
            whose = "of the same episode" if self._has_ids else "and no column tells episodes apart"
            raise self._reading.error(
                self._tie[1],
                f'"{self._name}" is the same as in {self._reading.where(self._tie[0])}, {whose}. '
                "Remove a repeated row, or pass --episode, more columns in --order, or --order none.",
            )
        if self._counts_steps and not self._has_successors and 2 * (inside & (advance == 1)).sum() > inside.sum():
            what = f"{self._name} skips ahead, so the row before may have the wrong successor"
            self._reading.remark(what, rows[inside & (advance > 1)])
        self._last_serial, self._last_row, self._last_flag = serial[-1], rows[-1], flagged[-1]
