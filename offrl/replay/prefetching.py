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

ROWS_BETWEEN_LOOKS = 2048
MOST_BYTES_AT_ONCE = 128 << 10  # Linux cuts a longer request to the disk's read-ahead, which is this by default
_PAGE, _WILLNEED = mmap.PAGESIZE, mmap.MADV_WILLNEED
_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))


@compiled()
def _request(addresses: np.ndarray, shift: int, row_bytes: int, starts: np.ndarray, stops: np.ndarray) -> None:
    for i in range(len(starts)):
        row = starts[i]
        while row < stops[i]:
            chunk = row >> shift
            count = min(stops[i], (chunk + 1) << shift) - row
            first = addresses[chunk] + (row - (chunk << shift)) * row_bytes
            end = first + count * row_bytes
            for start in range(first & -_PAGE, end, MOST_BYTES_AT_ONCE):
                _madvise(start, min(end - start, MOST_BYTES_AT_ONCE), np.int32(_WILLNEED))
            row += count


def disk_reads() -> int:
    """It rises whenever this process reads from a disk, or waits for a page."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


class Prefetcher:
    """It looks ahead with a copy of the sampler, so it changes no result and has no state worth saving."""

    def __init__(self, table: Table, sampler: Sampler, n_step: int, frame_stack: int, part: Part | None = None) -> None:
        self._table, self._sampler, self._part, self._reach = table, sampler, part, (frame_stack - 1, n_step)
        # Scattered rows of a store that fits are best left to the kernel, which reads their neighbours too.
        can_help = isinstance(sampler, Blocks) or (table.exceeds_memory and isinstance(sampler, Uniform | Shuffle))
        self._is_on = can_help and table.store is not None
        self._reads = disk_reads()
        self._unwatched = self._lead = self._patience = 0  # rows: since a look, requested, and until it is warm
        self._thread: threading.Thread | None = None

    def expect(self, count: int) -> None:
        """Call this before the sampler draws `count` rows."""
        if not self._is_on:
            return
        sampler = self._sampler
        horizon = max(count, sampler.window_rows // 2 if isinstance(sampler, Blocks) else ROWS_BETWEEN_LOOKS)
        self._unwatched += count
        if self._unwatched >= ROWS_BETWEEN_LOOKS:
            earlier, self._reads, self._unwatched = self._reads, disk_reads(), 0
            if self._reads != earlier:
                self._patience = 8 * horizon
        if self._patience > 0 and self._lead < count + horizon:
            wanted = count + 2 * horizon
            self._start(*self._upcoming(self._lead, wanted))
            self._lead = wanted
        self._lead, self._patience = max(self._lead - count, 0), max(self._patience - count, 0)

    def _upcoming(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        scout = copy.copy(self._sampler)
        if isinstance(scout, Blocks):
            firsts, lasts = scout.upcoming(start, stop)
        else:
            firsts = lasts = scout.draw(stop)[0][start:]
        if self._part:
            firsts, lasts = self._part.rows(firsts), self._part.rows(lasts)
        return np.maximum(firsts - self._reach[0], 0), np.minimum(lasts + 1 + self._reach[1], len(self._table))

    def _start(self, starts: np.ndarray, stops: np.ndarray) -> None:
        def request() -> None:
            for first in range(0, len(starts), 256):  # all columns of the rows that are needed soonest
                some = slice(first, first + 256)
                for name, column in self._table.columns.items():
                    if not name.startswith("final_"):
                        _request(column.addresses, column.shift, column.row_bytes, starts[some], stops[some])

        if self._thread:
            self._thread.join()
        self._thread = threading.Thread(target=request, name="offrl-prefetch")
        self._thread.start()
