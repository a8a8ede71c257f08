"""Sharing a large matrix product's panels with other threads.

Whoever is free claims the next panel, so the running thread never waits for one that has not begun. If other work
keeps the helpers from a core, it does every panel itself.
"""

import numpy as np

from offrl.engines.tape.products import COLS, DEPTH, PANEL, ROWS, multiply_panel
from offrl.pointers import atomic_add, atomic_load, atomic_store, compiled

# Places in the board, an int64 array. Those that threads contend for have cache lines of their own.
TICKETS, DONE, PRODUCT, STEP, IS_OVER = 0, 8, 16, 17, 24
BOARD = 32
FEWEST_SHARED = 1 << 21  # multiplications, below which handing over costs more than it saves


@compiled()
def _claim_panels(code: np.ndarray, board: np.ndarray, room: int) -> None:
    at = np.int64(board.ctypes.data)
    while True:
        ticket = atomic_add(at + 8 * TICKETS, -1)
        if ticket <= 0:
            return
        multiply_panel(code[board[PRODUCT]], board[STEP], ticket - 1, room)
        atomic_add(at + 8 * DONE, 1)


@compiled()
def multiply(code: np.ndarray, k: int, step: int, board: np.ndarray, room: int) -> None:
    """With an empty `board`, alone."""
    panels, at = -(-code[k, COLS] // PANEL), np.int64(board.ctypes.data)
    if len(board) == 0 or panels < 2 or code[k, ROWS] * code[k, COLS] * code[k, DEPTH] < FEWEST_SHARED:
        for number in range(panels):
            multiply_panel(code[k], step, number, room)
        return
    board[PRODUCT], board[STEP], board[DONE] = k, step, 0
    atomic_store(at + 8 * TICKETS, panels)
    _claim_panels(code, board, room)
    while atomic_load(at + 8 * DONE) < panels:
        pass


@compiled()
def assist(code: np.ndarray, board: np.ndarray, room: int) -> None:
    at = np.int64(board.ctypes.data)
    while not atomic_load(at + 8 * IS_OVER):
        if atomic_load(at + 8 * TICKETS) > 0:
            _claim_panels(code, board, room)
