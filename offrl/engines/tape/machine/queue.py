"""The loop that runs a tape on several threads, a wave at a time.

A wave's *pieces* are its products' panels, and its other instructions whole. The thread that runs the tape offers them
in a queue, and whoever is free claims the next one. So it never waits for a piece that has not begun: if other work
keeps the workers from a core, it does every piece itself.

It claims from the queue's front, and the workers from the back. So where two networks pass through the same waves,
each tends to stay with one thread, and in its cache.
"""

import numpy as np

from offrl.engines.tape.machine.instruction_set import KERNEL, ROW_LENGTH, call
from offrl.engines.tape.machine.interpreter import FINISHED, run_instruction
from offrl.pointers import as_int64, atomic_add, atomic_load, atomic_store, compiled

# A piece is a row of: its instruction's number; and for a panel, its matrix (outer, inner), first column and columns.
WHOLE = (0, 0, 0, 0)

# Places in the queue, an int64 array. Those that threads contend for have cache lines of their own.
UNCLAIMED = 0  # pieces that no thread has taken; below 0 is none
BACK = 1  # the piece after the last that no worker has taken
STEP = 2
DONE = 8  # pieces that the workers have finished
IS_CLOSED = 16  # set to make the workers return
QUEUE_LENGTH = 24


@compiled()
def _run_piece(tape_at: int, piece: np.ndarray, step: int, scratch: int) -> bool:
    """Run a piece, and say whether all went well, as `run_instruction` does."""
    number, outer, inner, first_col, cols = piece
    code_at = tape_at + 8 * ROW_LENGTH * number
    if not cols:
        return run_instruction(code_at, step, scratch)
    call(as_int64(code_at)[KERNEL], (code_at, step, outer, inner, first_col, cols, scratch))
    return True


@compiled()
def execute(
    tape_at: int,
    pieces: np.ndarray,
    waves: np.ndarray,
    starts: np.ndarray,
    variants: np.ndarray,
    queue: np.ndarray,
    scratch: int,
) -> int:
    """Do what `interpreter.execute` does. Variant `v` is waves `starts[v]` to `starts[v + 1]`.

    A wave is a row of: its first piece, the piece after its last, and whether to share them. A `CHECK` is never shared.
    """
    queue_at = np.int64(queue.ctypes.data)
    for step in range(len(variants)):
        for wave in range(starts[variants[step]], starts[variants[step] + 1]):
            front, back, is_shared = waves[wave]
            if not is_shared:
                for piece in range(front, back):
                    if not _run_piece(tape_at, pieces[piece], step, scratch):
                        return pieces[piece, 0]
                continue

            queue[BACK] = back
            queue[STEP] = step
            queue[DONE] = 0
            atomic_store(queue_at + 8 * UNCLAIMED, back - front)  # last, because it sets the workers going
            while atomic_add(queue_at + 8 * UNCLAIMED, -1) > 0:
                _run_piece(tape_at, pieces[front], step, scratch)
                front += 1
            while atomic_load(queue_at + 8 * DONE) < back - front:
                pass
    return FINISHED


@compiled()
def work(tape_at: int, pieces: np.ndarray, queue: np.ndarray, scratch: int) -> None:
    """Run a worker thread, which claims pieces as they are offered until the queue is closed."""
    queue_at = np.int64(queue.ctypes.data)
    while not atomic_load(queue_at + 8 * IS_CLOSED):
        if atomic_load(queue_at + 8 * UNCLAIMED) > 0 and atomic_add(queue_at + 8 * UNCLAIMED, -1) > 0:
            piece = atomic_add(queue_at + 8 * BACK, -1) - 1
            _run_piece(tape_at, pieces[piece], queue[STEP], scratch)
            atomic_add(queue_at + 8 * DONE, 1)
