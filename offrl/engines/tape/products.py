"""The machine's kernel for `a @ b + bias`, which works a panel of columns at a time (Goto and van de Geijn, 2008).

At the sizes of these networks a BLAS spends much of a call rearranging both matrices. This rearranges only `b`, and
only if it has to. Every sum runs in one order, so the result does not depend on which thread does a panel.
"""

import numpy as np

from offrl.engines.tape.instruction_set import ADVANCE, COL_STRIDE, COLS, DEPTH, OUT, ROW_STRIDE, ROWS, A, B, C
from offrl.engines.tape.vectors import LANES, TILE_ROWS, copy_vector, narrow_tile, transpose_square, wide_tile
from offrl.pointers import as_float32, compiled

PANEL = 2 * LANES  # columns; a tile is `TILE_ROWS` rows of a panel
BIAS = C  # a row that is added to every row of the product; its address is 0 if there is none

# Rows of `b` that lie far apart compete for the same few places in the cache, which matters if they are read often.
FAR_STRIDE = 64
MANY_ROWS = 4 * TILE_ROWS  # of `a`; each tile reads the panel again


def scratch_floats(depth: int) -> int:
    """Return the working memory that a product of this depth needs: for the bias, a tile and a panel."""
    return PANEL * (1 + TILE_ROWS + depth)


@compiled()
def _pack(depth: int, cols: int, b: int, row_stride: int, col_stride: int, panel: int) -> None:
    """Copy `cols` columns of `b` into rows of `PANEL` floats. The rest is zeroed, as stray denormals are slow."""
    source = as_float32(b)
    packed = as_float32(panel)
    if cols < PANEL:
        for i in range(depth * PANEL):
            packed[i] = 0

    # If rows or columns are contiguous, most of it moves as whole vectors.
    whole_cols = cols - cols % LANES if row_stride == 1 or col_stride == 1 else 0
    whole_depth = depth if col_stride == 1 else depth - depth % LANES
    for col in range(0, whole_cols, LANES):
        if col_stride == 1:
            for k in range(depth):
                copy_vector(b + 4 * (k * row_stride + col), panel + 4 * (k * PANEL + col))
        else:
            for k in range(0, whole_depth, LANES):
                transpose_square(b + 4 * (col * col_stride + k), col_stride, panel + 4 * (k * PANEL + col), PANEL)

    for col in range(cols):
        copied = whole_depth if col < whole_cols else 0
        for k in range(copied, depth):
            packed[k * PANEL + col] = source[k * row_stride + col * col_stride]


@compiled()
def multiply_panel(instruction: np.ndarray, step: int, number: int, scratch: int) -> None:
    """Compute the panel with this number of a `MATMUL` instruction's result."""
    rows, all_cols, depth = instruction[ROWS], instruction[COLS], instruction[DEPTH]
    first_col = number * PANEL
    cols = min(PANEL, all_cols - first_col)
    a_row_stride, a_col_stride = instruction[A + ROW_STRIDE], instruction[A + COL_STRIDE]
    b_stride = instruction[B + ROW_STRIDE]

    out = instruction[OUT] + step * instruction[OUT + ADVANCE] + 4 * first_col
    a = instruction[A] + step * instruction[A + ADVANCE]
    b = instruction[B] + step * instruction[B + ADVANCE] + 4 * first_col * instruction[B + COL_STRIDE]
    bias = as_float32(instruction[BIAS] + step * instruction[BIAS + ADVANCE])
    panel_bias = scratch
    tile = scratch + 4 * PANEL
    panel = scratch + 4 * PANEL * (1 + TILE_ROWS)

    cols_with_bias = cols if instruction[BIAS] else 0
    for col in range(PANEL):
        if col < cols_with_bias:
            as_float32(panel_bias)[col] = bias[(first_col + col) * instruction[BIAS + COL_STRIDE]]
        else:
            as_float32(panel_bias)[col] = 0

    is_ragged = cols % LANES != 0  # whole vectors would reach past the ends of the rows of `b` and `out`
    if instruction[B + COL_STRIDE] != 1 or is_ragged or (b_stride > FAR_STRIDE and rows > MANY_ROWS):
        _pack(depth, cols, b, b_stride, instruction[B + COL_STRIDE], panel)
        b = panel
        b_stride = PANEL

    # LLVM unrolls the last copy only as this is written: a shared name for `a`'s rows, or an `if`, costs up to 5%.
    for top in range(0, rows, TILE_ROWS):
        height = min(TILE_ROWS, rows - top)
        corner = out + 4 * top * all_cols
        to = tile if is_ragged else corner
        to_stride = PANEL if is_ragged else all_cols
        if cols > LANES:
            wide_tile(
                height,
                depth,
                a + 4 * top * a_row_stride,
                a_row_stride,
                a_col_stride,
                b,
                b_stride,
                panel_bias,
                to,
                to_stride,
            )
        else:
            narrow_tile(
                height,
                depth,
                a + 4 * top * a_row_stride,
                a_row_stride,
                a_col_stride,
                b,
                b_stride,
                panel_bias,
                to,
                to_stride,
            )

        rows_to_copy = height if is_ragged else 0
        for i in range(rows_to_copy):
            for col in range(cols):
                as_float32(corner)[i * all_cols + col] = as_float32(tile)[i * PANEL + col]
