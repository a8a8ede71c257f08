"""Matrix products, a panel of columns at a time (Goto and van de Geijn, 2008).

At the sizes of these networks a BLAS spends much of a call rearranging both matrices. This rearranges only `b`, and
only if it has to. Every sum runs in one order, so the result does not depend on which thread does a panel.
"""

import numpy as np

from offrl.engines.tape.vectors import LANES, TILE_ROWS, copy_vector, narrow_tile, transpose_square, wide_tile
from offrl.pointers import as_float32, compiled

PANEL = 2 * LANES
# Places in an instruction: its sizes, then its operands, each an address, an advance a step and two strides.
ROWS, COLS, DEPTH, OUT, A, B, BIAS = 1, 2, 3, 4, 8, 12, 16
ADVANCE, DOWN, ACROSS = 1, 2, 3


def room_for(depth: int) -> int:
    """Floats of working memory: the bias, a tile and a panel."""
    return PANEL * (1 + TILE_ROWS + depth)


@compiled()
def _pack(depth: int, cols: int, b: int, down: int, across: int, panel: int) -> None:
    """`cols` columns of `b` into rows of `PANEL` floats. The rest is zeroed, as stray denormals would be slow."""
    source, packed = as_float32(b), as_float32(panel)
    if cols < PANEL:
        for i in range(depth * PANEL):
            packed[i] = 0
    whole_cols = cols - cols % LANES if down == 1 or across == 1 else 0
    whole_depth = depth if across == 1 else depth - depth % LANES
    for col in range(0, whole_cols, LANES):
        if across == 1:
            for k in range(depth):
                copy_vector(b + 4 * (k * down + col), panel + 4 * (k * PANEL + col))
        else:
            for k in range(0, whole_depth, LANES):
                transpose_square(b + 4 * (col * across + k), across, panel + 4 * (k * PANEL + col), PANEL)
    for col in range(cols):
        for k in range(whole_depth if col < whole_cols else 0, depth):
            packed[k * PANEL + col] = source[k * down + col * across]


@compiled()
def multiply_panel(row: np.ndarray, step: int, number: int, room: int) -> None:
    """For an instruction whose operands are `out`, `a`, `b` and perhaps a bias, a row that is added to every other."""
    rows, all_cols, depth, first = row[ROWS], row[COLS], row[DEPTH], number * PANEL
    cols, down, across, b_down = min(PANEL, all_cols - first), row[A + DOWN], row[A + ACROSS], row[B + DOWN]
    out, a = row[OUT] + step * row[OUT + ADVANCE] + 4 * first, row[A] + step * row[A + ADVANCE]
    b, bias = (
        row[B] + step * row[B + ADVANCE] + 4 * first * row[B + ACROSS],
        as_float32(row[BIAS] + step * row[BIAS + ADVANCE]),
    )
    start, tile, panel = as_float32(room), room + 4 * PANEL, room + 4 * PANEL * (1 + TILE_ROWS)
    for col in range(PANEL):
        start[col] = bias[(first + col) * row[BIAS + ACROSS]] if row[BIAS] and col < cols else 0
    # Rows that lie far apart compete for the same few places in the cache, which matters if they are read often.
    if row[B + ACROSS] != 1 or cols % LANES or (b_down > 64 and rows > 4 * TILE_ROWS):
        _pack(depth, cols, b, b_down, row[B + ACROSS], panel)
        b, b_down = panel, PANEL
    for top in range(0, rows, TILE_ROWS):
        height, corner = min(TILE_ROWS, rows - top), out + 4 * top * all_cols
        to, to_down = (tile, PANEL) if cols % LANES else (corner, all_cols)
        if cols > LANES:
            wide_tile(height, depth, a + 4 * top * down, down, across, b, b_down, room, to, to_down)
        else:
            narrow_tile(height, depth, a + 4 * top * down, down, across, b, b_down, room, to, to_down)
        for i in range(height if cols % LANES else 0):
            for col in range(cols):
                as_float32(corner)[i * all_cols + col] = as_float32(tile)[i * PANEL + col]
