"""The recorder, which sorts the interleaved steps of parallel lanes into whole episodes in a store."""

import tempfile
import time
from collections.abc import Iterator
from typing import IO

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError
from offrl.data.store.writer import Writer
from offrl.errors import OffrlError

BUFFER_BYTES = 64 << 20
FEWEST_BUFFERED_STEPS = 8
ROWS_BETWEEN_FLUSHES = 1 << 16
SECONDS_BETWEEN_COMMITS = 2.0


class Recorder:
    """Writes episodes in the order in which they end, so the store does not depend on when it commits.

    Steps wait in a buffer of fixed size. An episode that outgrows it waits in a temporary file: it is *spilled*.
    A *flush* hands the finished episodes to the writer, and a *commit* makes them durable as well.
    """

    def __init__(self, writer: Writer, lanes: int) -> None:
        self._writer = writer
        self._lanes = lanes
        schema = writer.header.schema
        self._observed = list(schema.observed())

        types = schema.row_types()
        types |= {f"next_{name}": types[name] for name in self._observed}
        types["valid"] = (np.dtype(bool), ())
        self._row = np.dtype([(name, dtype, shape) for name, (dtype, shape) in types.items()])
        self._length = max(FEWEST_BUFFERED_STEPS, BUFFER_BYTES // (lanes * self._row.itemsize))
        self._buffer = {name: np.empty((self._length, lanes, *shape), dtype) for name, (dtype, shape) in types.items()}
        self._filled = 0  # steps in the buffer
        self._flushed = 0  # those of them that the last flush left there
        self._starts = np.zeros(lanes, np.int64)  # where each lane's open episode begins in the buffer
        self._spilled: dict[int, IO[bytes]] = {}  # by lane

        self._commit_at = time.monotonic() + SECONDS_BETWEEN_COMMITS
        self._repeats = 0  # rows still to come that the store has already, after a `resume`
        self._is_consistent = True  # false during a flush, and for good if one fails

    def add(self, step: Columns) -> None:
        self.hold(step)
        if self.is_due:
            self.catch_up()

    def hold(self, step: Columns) -> None:
        """Do the part of `add` that stays in memory. Call `catch_up` before the next step, if it `is_due`."""
        filled = self._filled
        for name, buffer in self._buffer.items():
            buffer[filled] = step.get(name, np.nan)  # only a propensity can be missing
        self._filled = filled + 1

    @property
    def is_due(self) -> bool:
        """Whether it is time to flush or to commit."""
        waiting = (self._filled - self._flushed) * self._lanes
        return self._filled == self._length or waiting >= ROWS_BETWEEN_FLUSHES or time.monotonic() >= self._commit_at

    def catch_up(self) -> None:
        """Commit or flush, if either is due."""
        if time.monotonic() >= self._commit_at:
            self.commit()
        elif self.is_due:
            self._flush()

    def commit(self) -> int:
        """Make the finished episodes durable. Return how many rows that makes since recording first began."""
        if self._is_consistent:
            self._flush()
            self._commit_written()
        self._commit_at = time.monotonic() + SECONDS_BETWEEN_COMMITS
        return self._writer.header.rows - self._repeats

    def resume(self, open_steps: list[Columns], rows: int | None) -> None:
        """Go on from where `commit` returned `rows`. What the store gained since will come again, and is skipped.

        Pass None if the steps to come will not be the same ones.
        """
        if rows is not None and rows > self._writer.header.rows:
            raise OffrlError(f"{self._writer.path} no longer holds the {rows:,} rows recorded so far. Put it back.")
        self._repeats = 0 if rows is None else self._writer.header.rows - rows
        for step in open_steps:
            self.add(step)

    def _commit_written(self) -> None:
        # An empty store must not replace one that exists.
        if self._writer.header.rows and not self._writer.mid_episode:
            self._writer.commit()

    def finish(self) -> None:
        """Commit everything, with unfinished episodes as truncated."""
        if not self._is_consistent:
            return
        self._flush()
        self.cut()
        self.commit()

    def cut(self) -> None:
        """End every lane's open episode, as truncated."""
        buffer = self._buffer
        for lane, start in enumerate(self._starts.tolist()):
            last = self._filled - 1
            while last >= start and not buffer["valid"][last, lane]:
                last -= 1
            if last >= start and not buffer["terminated"][last, lane]:
                buffer["truncated"][last, lane] = True

    def _flush(self) -> None:
        self._is_consistent = False
        lanes, starts, stops = self._finished_episodes()
        np.maximum.at(self._starts, lanes, stops)

        done = 0
        for episode in self._episodes_begun_on_disk(lanes):
            self._write(self._rows(lanes[done:episode], starts[done:episode], stops[done:episode]))
            self._commit_written()  # a bad value in what follows would take everything uncommitted with it
            for rows in self._unspill(int(lanes[episode])):
                self._write(rows)
            done = episode
        self._write(self._rows(lanes[done:], starts[done:], stops[done:]))

        self._make_room()
        self._is_consistent = True

    def _finished_episodes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the lane, start and stop of each finished episode that is not yet written, in the order of ending."""
        buffer = self._buffer
        filled = self._filled
        ended = (buffer["terminated"][:filled] | buffer["truncated"][:filled]) & buffer["valid"][:filled]
        is_unwritten = np.arange(filled)[:, None] >= self._starts
        last_steps, lanes = np.nonzero(ended & is_unwritten)
        stops = last_steps + 1

        # An episode starts where the previous one in its lane stops.
        by_lane = np.argsort(lanes, kind="stable")
        followed = np.flatnonzero(np.diff(lanes[by_lane]) == 0)
        starts = self._starts[lanes]
        starts[by_lane[followed + 1]] = stops[by_lane[followed]]
        return lanes, starts, stops

    def _episodes_begun_on_disk(self, lanes: np.ndarray) -> list[int]:
        """Return which of the finished episodes, given their lanes, are the first in a lane that has spilled."""
        if not self._spilled:
            return []
        _, firsts = np.unique(lanes, return_index=True)
        return sorted(episode for episode in firsts.tolist() if lanes[episode] in self._spilled)

    def _rows(self, lanes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Columns:
        """Return the valid rows of these stretches of the buffer, one after another."""
        lengths = stops - starts
        times = np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)
        flat = times * self._lanes + np.repeat(lanes, lengths)
        flat = flat[self._buffer["valid"].ravel()[flat]]
        return {name: part.reshape(-1, *part.shape[2:]).take(flat, axis=0) for name, part in self._buffer.items()}

    def _write(self, rows: Columns) -> None:
        """Append rows to the store. At a bad value, commit the episodes before that one, and raise."""
        skipped = min(self._repeats, len(rows["reward"]))
        if skipped:
            rows = {name: part[skipped:] for name, part in rows.items()}
            self._repeats -= skipped

        ends = np.flatnonzero(rows["terminated"] | rows["truncated"])
        try:
            self._writer.append(rows, {name: rows[f"next_{name}"][ends] for name in self._observed})
        except BadValueError as error:
            row = self._writer.header.rows + error.row
            good_rows = ends[ends < error.row].max(initial=-1) + 1
            self._write({name: part[:good_rows] for name, part in rows.items()})
            self._commit_written()
            raise OffrlError(
                f'Row {row}: "{error.column}" {error.problem}. Check the environment and the policy. '
                f"The {self._writer.committed_rows:,} rows of earlier episodes are kept."
            ) from error

    def _make_room(self) -> None:
        """Move the open episodes to the front of the buffer. If they would fill over half of it, they are spilled."""
        keep_from = int(self._starts.min())
        if self._filled - keep_from > self._length // 2:
            keep_from = self._filled - 2  # `cut` must find each lane's last valid row here
            for lane in np.flatnonzero(self._starts < keep_from).tolist():
                self._spill(lane, keep_from)

        kept = self._filled - keep_from
        for part in self._buffer.values():
            part[:kept] = part[keep_from : self._filled]
        self._starts = np.maximum(self._starts - keep_from, 0)
        self._filled = self._flushed = kept

    def _spill(self, lane: int, stop: int) -> None:
        """Append a lane's open episode, up to the step `stop`, to its temporary file."""
        rows = self._rows(np.array([lane]), self._starts[lane : lane + 1], np.array([stop]))
        records = np.empty(len(rows["reward"]), self._row)
        for name, part in rows.items():
            records[name] = part
        if lane not in self._spilled:
            self._spilled[lane] = tempfile.TemporaryFile(dir=self._writer.path.parent)  # noqa: SIM115
        self._spilled[lane].write(records.tobytes())

    def _unspill(self, lane: int) -> Iterator[Columns]:
        """Yield what a lane has spilled, in pieces much smaller than the buffer, and delete its file."""
        rows_at_once = max(1, BUFFER_BYTES // 8 // self._row.itemsize)
        with self._spilled.pop(lane) as file:
            file.seek(0)
            while content := file.read(rows_at_once * self._row.itemsize):
                records = np.frombuffer(content, self._row)
                yield {name: records[name] for name in self._buffer}
