"""The compiled side of a pool of threads that share the panels of a large matrix product.

The thread that runs the tape offers a product's panels in a *queue*, and whoever is free claims the next one. So it
never waits for a panel that has not begun: if other work keeps the workers from a core, it does every panel itself.
"""

import numpy as np

from offrl.engines.tape.instruction_set import COLS, DEPTH, ROWS
from offrl.engines.tape.products import PANEL, multiply_panel
from offrl.pointers import atomic_add, atomic_load, atomic_store, compiled

# Places in the queue, an int64 array. Those that threads contend for have cache lines of their own.
UNCLAIMED = 0  # panels that no thread has taken; below 0 is none
FINISHED = 8  # panels that are done
INSTRUCTION = 16  # the number of the product that is on offer
STEP = 17
IS_CLOSED = 24  # set to make the workers return
QUEUE_LENGTH = 32

NO_QUEUE = np.zeros(0, np.int64)  # for working alone
FEWEST_SHARED = 1 << 21  # multiplications, below which handing over costs more than it saves


@compiled()
def _claim_panels(code: np.ndarray, queue: np.ndarray, scratch: int) -> None:
    """Multiply panels of the product on offer until none is unclaimed."""
    queue_at = np.int64(queue.ctypes.data)
    while True:
        unclaimed = atomic_add(queue_at + 8 * UNCLAIMED, -1)
        if unclaimed <= 0:
            return
        multiply_panel(code[queue[INSTRUCTION]], queue[STEP], unclaimed - 1, scratch)
        atomic_add(queue_at + 8 * FINISHED, 1)


@compiled()
def multiply(code: np.ndarray, k: int, step: int, queue: np.ndarray, scratch: int) -> None:
    """Run instruction `k`, a matrix product. The workers share it if it is large, unless `queue` is `NO_QUEUE`."""
    panels = -(-code[k, COLS] // PANEL)  # rounded up
    queue_at = np.int64(queue.ctypes.data)
    if len(queue) == 0 or panels < 2 or code[k, ROWS] * code[k, COLS] * code[k, DEPTH] < FEWEST_SHARED:
        for number in range(panels):
            multiply_panel(code[k], step, number, scratch)
        return

    queue[INSTRUCTION] = k
    queue[STEP] = step
    queue[FINISHED] = 0
    atomic_store(queue_at + 8 * UNCLAIMED, panels)  # last, because it sets the workers going
    _claim_panels(code, queue, scratch)
    while atomic_load(queue_at + 8 * FINISHED) < panels:
        pass


@compiled()
def work(code: np.ndarray, queue: np.ndarray, scratch: int) -> None:
    """Run a worker thread, which claims panels as they are offered until the queue is closed."""
    queue_at = np.int64(queue.ctypes.data)
    while not atomic_load(queue_at + 8 * IS_CLOSED):
        if atomic_load(queue_at + 8 * UNCLAIMED) > 0:
            _claim_panels(code, queue, scratch)
