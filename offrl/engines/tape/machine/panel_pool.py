"""The compiled side of a pool of threads that share the panels of a large matrix product.

The thread that runs the tape offers a product's panels in a *queue*, and whoever is free claims the next one. So it
never waits for a panel that has not begun: if other work keeps the workers from a core, it does every panel itself.
"""

import numpy as np

from offrl.engines.tape.machine.instruction_set import COLS, DEPTH, INNER, KERNEL, OUTER, ROWS, call
from offrl.engines.tape.machine.products import BROAD_PANEL, PANEL
from offrl.pointers import as_int64, atomic_add, atomic_load, atomic_store, compiled

# Places in the queue, an int64 array. Those that threads contend for have cache lines of their own.
UNCLAIMED = 0  # panels that no thread has taken; below 0 is none
FINISHED = 8  # panels that are done
INSTRUCTION = 16  # the address of the product that is on offer
STEP = 17
IS_CLOSED = 24  # set to make the workers return
QUEUE_LENGTH = 32

NO_QUEUE = 0  # the address for working alone
FEWEST_SHARED = 1 << 21  # multiplications, below which handing over costs more than it saves


@compiled()
def _claim_panels(queue_at: int, scratch: int) -> None:
    """Multiply panels of the product on offer until none is unclaimed. They are counted through its whole batch."""
    queue = as_int64(queue_at)
    while True:
        number = atomic_add(queue_at + 8 * UNCLAIMED, -1) - 1
        if number < 0:
            return
        code = as_int64(queue[INSTRUCTION])
        matrix, panel = divmod(number, -(-code[COLS] // PANEL))
        outer, inner = divmod(matrix, code[INNER])
        cols = min(PANEL, code[COLS] - panel * PANEL)
        call(code[KERNEL], (queue[INSTRUCTION], queue[STEP], outer, inner, panel * PANEL, cols, scratch))
        atomic_add(queue_at + 8 * FINISHED, 1)


@compiled()
def multiply(code_at: int, step: int, queue_at: int, scratch: int) -> None:
    """Run one of the `PRODUCTS`. The workers share it if it is large, unless the queue is `NO_QUEUE`."""
    code = as_int64(code_at)
    panels = -(-code[COLS] // PANEL)  # rounded up
    matrices = code[OUTER] * code[INNER]
    multiplications = matrices * code[ROWS] * code[COLS] * code[DEPTH]
    if queue_at == NO_QUEUE or matrices * panels < 2 or multiplications < FEWEST_SHARED:
        for outer in range(code[OUTER]):
            for inner in range(code[INNER]):
                left = code[COLS]
                while left:
                    cols = BROAD_PANEL if left >= BROAD_PANEL else min(PANEL, left)
                    call(code[KERNEL], (code_at, step, outer, inner, code[COLS] - left, cols, scratch))
                    left -= cols
        return

    queue = as_int64(queue_at)
    queue[INSTRUCTION] = code_at
    queue[STEP] = step
    queue[FINISHED] = 0
    atomic_store(queue_at + 8 * UNCLAIMED, matrices * panels)  # last, because it sets the workers going
    _claim_panels(queue_at, scratch)
    while atomic_load(queue_at + 8 * FINISHED) < matrices * panels:
        pass


@compiled()
def work(queue: np.ndarray, scratch: int) -> None:
    """Run a worker thread, which claims panels as they are offered until the queue is closed."""
    queue_at = np.int64(queue.ctypes.data)
    while not atomic_load(queue_at + 8 * IS_CLOSED):
        if atomic_load(queue_at + 8 * UNCLAIMED) > 0:
            _claim_panels(queue_at, scratch)
