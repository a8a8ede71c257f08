"""Asking the kernel for rows before they are drawn, while a store is being read from the disk."""

import copy
import mmap
import resource
import threading

import numpy as np
from numba import types

from offrl.pointers import compiled
from offrl.replay.samplers import Blocks, Sampler, Shuffle, Uniform
from offrl.replay.table import Part, Table

ROWS_BETWEEN_LOOKS = 2048  # at whether the disk is being read
HORIZONS_UNTIL_WARM = 8  # drawn without a read from the disk, after which the store counts as being in memory
RANGES_AT_ONCE = 256
MOST_BYTES_AT_ONCE = 128 << 10  # Linux cuts a longer request to the disk's read-ahead, which is this by default
_PAGE = mmap.PAGESIZE
_WILLNEED = mmap.MADV_WILLNEED
# Called from compiled code, as `mmap.madvise` would cost a Python call for each row and column.
_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))


@compiled()
def _request(addresses: np.ndarray, shift: int, row_bytes: int, starts: np.ndarray, stops: np.ndarray) -> None:
    """Ask the kernel to read these ranges of a column's rows. Its chunks, of 2**shift rows, lie at `addresses`."""
    for i in range(len(starts)):
        row = starts[i]
        while row < stops[i]:
            chunk = row >> shift
            count = min(stops[i], (chunk + 1) << shift) - row
            first = addresses[chunk] + (row - (chunk << shift)) * row_bytes
            end = first + count * row_bytes
            page_start = first & -_PAGE
            for start in range(page_start, end, MOST_BYTES_AT_ONCE):
                _madvise(start, min(end - start, MOST_BYTES_AT_ONCE), np.int32(_WILLNEED))
            row += count


def disk_reads() -> int:
    """Return a count that rises whenever this process reads from a disk, or waits for a page."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


class Prefetcher:
    """Requests the rows that a sampler will soon draw, for as long as the process keeps reading from the disk.

    It looks ahead with a copy of the sampler, so it changes no result and has no state worth saving.
    """

    def __init__(
        self, table: Table, sampler: Sampler, rows_before: int, rows_after: int, part: Part | None = None
    ) -> None:
        self._table = table
        self._sampler = sampler
        self._part = part
        self._rows_before = rows_before  # that are read with a drawn row
        self._rows_after = rows_after
        # Scattered rows of a store that fits are best left to the kernel, which reads their neighbours too.
        can_help = isinstance(sampler, Blocks) or (table.exceeds_memory and isinstance(sampler, Uniform | Shuffle))
        self._is_on = can_help and table.store is not None

        self._reads = disk_reads()
        self._rows_since_look = 0
        self._rows_requested = 0  # and not yet drawn
        self._rows_until_warm = 0
        self._thread: threading.Thread | None = None

    def expect(self, count: int) -> None:
        """Request more rows if too few are on their way. Call this before the sampler draws `count` rows."""
        if not self._is_on:
            return
        sampler = self._sampler
        least_horizon = sampler.window_rows // 2 if isinstance(sampler, Blocks) else ROWS_BETWEEN_LOOKS
        horizon = max(count, least_horizon)  # how many rows to stay ahead by

        self._rows_since_look += count
        if self._rows_since_look >= ROWS_BETWEEN_LOOKS:
            self._rows_since_look = 0
            reads = disk_reads()
            if reads != self._reads:
                self._reads = reads
                self._rows_until_warm = HORIZONS_UNTIL_WARM * horizon

        if self._rows_until_warm > 0 and self._rows_requested < count + horizon:
            wanted = count + 2 * horizon
            starts, stops = self._upcoming(self._rows_requested, wanted)
            self._start(starts, stops)
            self._rows_requested = wanted

        self._rows_requested = max(self._rows_requested - count, 0)
        self._rows_until_warm = max(self._rows_until_warm - count, 0)

    def _upcoming(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and stops of the ranges of rows that draws `start` to `stop` from now will read."""
        sampler = copy.copy(self._sampler)
        if isinstance(sampler, Blocks):
            firsts, lasts = sampler.upcoming(start, stop)
        else:
            index, _ = sampler.draw(stop)
            firsts = lasts = index[start:]
        if self._part:
            firsts = self._part.rows(firsts)
            lasts = self._part.rows(lasts)

        starts = np.maximum(firsts - self._rows_before, 0)
        stops = np.minimum(lasts + 1 + self._rows_after, len(self._table))
        return starts, stops

    def _start(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Request these ranges in a thread, once the one before has finished."""
        if self._thread:
            self._thread.join()
        self._thread = threading.Thread(target=self._request_ranges, args=(starts, stops), name="offrl-prefetch")
        self._thread.start()

    def _request_ranges(self, starts: np.ndarray, stops: np.ndarray) -> None:
        for first in range(0, len(starts), RANGES_AT_ONCE):  # all columns of the rows that are needed soonest
            some = slice(first, first + RANGES_AT_ONCE)
            for name, column in self._table.columns.items():
                if not name.startswith("final_"):
                    _request(column.addresses, column.shift, column.row_bytes, starts[some], stops[some])
