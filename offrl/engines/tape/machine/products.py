"""The machine's kernel for `a @ b + bias`, which works a panel of columns at a time (Goto and van de Geijn, 2008).

At the sizes of these networks a BLAS spends much of a call rearranging both matrices. This rearranges only `b`, and
only if it has to. Every sum runs in one order, so the result does not depend on which thread does a panel.
"""

from offrl.engines.tape.machine.instruction_set import (
    COL_STRIDE,
    DEPTH,
    OPTION,
    OUT,
    ROW_STRIDE,
    ROWS,
    A,
    B,
    C,
    D,
    E,
    address,
)
from offrl.engines.tape.machine.vectors import (
    BROAD_ROWS,
    BROAD_VECTORS,
    LANES,
    SHORT_ROWS,
    TILE_ROWS,
    broad_gathering_tile,
    broad_tile,
    copy_part,
    copy_vector,
    narrow_gathering_tile,
    narrow_tile,
    row_tile,
    short_tile,
    transpose_part,
    transpose_square,
    wide_gathering_tile,
    wide_tile,
)
from offrl.pointers import as_float32, as_int64, compiled

PANEL = 2 * LANES  # columns; a tile is a few rows of a panel
BROAD_PANEL = BROAD_VECTORS * LANES  # faster, where that many columns are left
BIAS = C  # a row that is added to every row of the product; its address is 0 if there is none

# Rows of `b` that lie far apart compete for the same few places in the cache, which matters if they are read often.
FAR_STRIDE = 64
MANY_ROWS = 4 * TILE_ROWS  # of `a`; each tile reads the panel again


def scratch_floats(depth: int) -> int:
    """Return the working memory that a product of this depth needs: for the bias, and a panel of whole squares."""
    return BROAD_PANEL * (1 + depth + LANES)


@compiled()
def panel_width(cols_left: int) -> int:
    """Return how many of a product's remaining columns its next panel has."""
    return BROAD_PANEL if cols_left >= BROAD_PANEL else min(PANEL, cols_left)


@compiled()
def pack(depth: int, cols: int, b: int, row_stride: int, col_stride: int, panel: int, stride: int) -> None:
    """Copy `cols` columns of `b` into rows of `stride` floats. A last vector is filled, as denormals are slow."""
    for col in range(0, cols, LANES):
        width = min(LANES, cols - col)
        source = b + 4 * col * col_stride
        packed = panel + 4 * col
        if col_stride == 1 and width == LANES:
            for k in range(depth):
                copy_vector(source + 4 * k * row_stride, packed + 4 * k * stride)
        elif col_stride == 1 or width == 1:
            for k in range(depth):
                copy_part(source + 4 * k * row_stride, width, packed + 4 * k * stride)
        elif row_stride == 1:
            for k in range(0, depth, LANES):
                if width == LANES and k + LANES <= depth:
                    transpose_square(source + 4 * k, col_stride, width, depth - k, packed + 4 * k * stride, stride)
                else:
                    transpose_part(source + 4 * k, col_stride, width, depth - k, packed + 4 * k * stride, stride)
        else:
            for k in range(depth):
                for lane in range(LANES):
                    value = as_float32(source)[k * row_stride + min(lane, width - 1) * col_stride]
                    as_float32(packed)[k * stride + lane] = value


@compiled(inline="always")
def copy_bias(code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, out: int) -> None:
    """Copy a panel's part of the bias, with zeros after it up to `BROAD_PANEL`."""
    code = as_int64(code_at)
    for col in range(BROAD_PANEL):
        as_float32(out)[col] = 0
    if code[BIAS]:
        given = as_float32(address(code_at + 8 * BIAS, step, outer, inner))
        for col in range(cols):
            as_float32(out)[col] = given[(first_col + col) * code[BIAS + COL_STRIDE]]


@compiled(inline="always")
def _prepare(
    code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int
) -> tuple[int, int, int]:
    """Return where a panel of `b` lies in rows of whole vectors, the stride of those, and where its bias lies."""
    code = as_int64(code_at)
    bias = scratch
    copy_bias(code_at, step, outer, inner, first_col, cols, bias)

    b = address(code_at + 8 * B, step, outer, inner) + 4 * first_col * code[B + COL_STRIDE]
    b_stride = code[B + ROW_STRIDE]
    is_ragged = cols % LANES != 0  # whole vectors would reach past the ends of the rows of `b`
    if code[B + COL_STRIDE] != 1 or is_ragged or (b_stride > FAR_STRIDE and code[ROWS] > MANY_ROWS):
        panel = scratch + 4 * BROAD_PANEL
        packed_stride = max(cols, PANEL)
        pack(code[DEPTH], cols, b, b_stride, code[B + COL_STRIDE], panel, packed_stride)
        b = panel
        b_stride = packed_stride
    return b, b_stride, bias


@compiled(inline="always")
def _panel(
    code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int, is_paired: bool
) -> None:
    """Compute a panel of one matrix of a `MATMUL`'s result. It has `BROAD_PANEL` columns, or at most `PANEL`."""
    code = as_int64(code_at)
    rows, depth = code[ROWS], code[DEPTH]
    a_row_stride, a_col_stride = code[A + ROW_STRIDE], code[A + COL_STRIDE]
    out_stride = code[OUT + ROW_STRIDE]

    out = address(code_at + 8 * OUT, step, outer, inner) + 4 * first_col
    gate = address(code_at + 8 * D, step, outer, inner) + 4 * first_col
    a = address(code_at + 8 * A, step, outer, inner)
    b, b_stride, bias = _prepare(code_at, step, outer, inner, first_col, cols, scratch)

    height = BROAD_ROWS if cols == BROAD_PANEL else TILE_ROWS
    finish = code[OPTION]
    for top in range(0, rows, height):
        sizes = min(height, rows - top), cols, depth
        inputs = a + 4 * top * a_row_stride, a_row_stride, a_col_stride, b, b_stride, bias
        outputs = out + 4 * top * out_stride, out_stride, finish, gate + 4 * top * out_stride
        if cols <= LANES:
            narrow_tile(sizes, inputs, outputs, is_paired)
        elif cols < BROAD_PANEL:
            wide_tile(sizes, inputs, outputs, is_paired)
        elif rows - top > SHORT_ROWS:
            broad_tile(sizes, inputs, outputs, is_paired)
        elif rows - top > 1:
            short_tile(sizes, inputs, outputs, is_paired)
        else:
            row_tile(sizes, inputs, outputs, is_paired)


@compiled(inline="always")
def _gathered_panel(
    code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int, is_paired: bool
) -> None:
    """Do the same for a `GATHERED_MATMUL`. So a convolution reads its windows where they lie, and copies none."""
    code = as_int64(code_at)
    rows = code[ROWS]
    out_stride = code[OUT + ROW_STRIDE]
    out = address(code_at + 8 * OUT, step, outer, inner) + 4 * first_col
    a = address(code_at + 8 * A, step, outer, inner)
    b, b_stride, bias = _prepare(code_at, step, outer, inner, first_col, cols, scratch)

    height = BROAD_ROWS if cols == BROAD_PANEL else TILE_ROWS
    for top in range(0, rows, height):
        sizes = min(height, rows - top), cols, code[DEPTH]
        inputs = a, code[D] + 8 * top, code[E], b, b_stride, bias
        outputs = out + 4 * top * out_stride, out_stride, code[OPTION], out
        if cols <= LANES:
            narrow_gathering_tile(sizes, inputs, outputs, is_paired)
        elif cols < BROAD_PANEL:
            wide_gathering_tile(sizes, inputs, outputs, is_paired)
        else:
            broad_gathering_tile(sizes, inputs, outputs, is_paired)


# Each kind of product has a kernel of its own, so that only those in use are compiled.


@compiled()
def multiply_panel(code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int) -> None:
    _panel(code_at, step, outer, inner, first_col, cols, scratch, False)


@compiled()
def multiply_paired_panel(
    code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int
) -> None:
    _panel(code_at, step, outer, inner, first_col, cols, scratch, True)


@compiled()
def multiply_gathered_panel(
    code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int
) -> None:
    _gathered_panel(code_at, step, outer, inner, first_col, cols, scratch, False)


@compiled()
def multiply_gathered_paired_panel(
    code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int
) -> None:
    _gathered_panel(code_at, step, outer, inner, first_col, cols, scratch, True)
