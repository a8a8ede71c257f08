"""The machine's operations, and how an instruction is written as a row of int64.

A row is `op, rows, cols, depth`, and then up to eight operands, the output first. An operand is four numbers, so
`row[A]` is the address of the first input and `row[A + ROW_STRIDE]` its row stride. All values are float32: ids and
booleans are whole numbers. An address counts bytes and a stride counts values, hence the `4 *` in the kernels.
"""

from enum import IntEnum, auto

OP, ROWS, COLS, DEPTH = range(4)  # DEPTH is the length of a matrix product's sums, or of an indexed table
INPUT_COUNT = DEPTH  # what an elementwise instruction keeps in that place

ROW_LENGTH = 36
OUT, A, B, C, D, E, F, G = range(4, ROW_LENGTH, 4)  # where each operand begins, with its address

ADVANCE = 1  # bytes that the address moves at each step; 0 unless it is of the step's inputs or result
ROW_STRIDE = 2
COL_STRIDE = 3


class Op(IntEnum):
    """An operation of the machine. It tells the groups apart by their first members, `SUM` and `MATMUL`."""

    # Elementwise, from a, b and c.
    COPY = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    POW = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    WHERE = auto()  # b where a is true, and c elsewhere
    LERP = auto()  # a + c * (b - a)
    MUL_ADD = auto()  # a * b + c
    RELU = auto()
    RELU_BACKWARD = auto()  # the gradient a, where b is positive
    TANH = auto()
    TANH_BACKWARD = auto()  # the gradient a, where tanh gave b
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    ERF = auto()
    SQRT = auto()
    ABS = auto()
    TRUNC = auto()
    # One value for each row.
    SUM = auto()
    DOT = auto()
    MAX = auto()
    ARGMAX = auto()
    # Whole arrays.
    MATMUL = auto()
    ADAM = auto()
    TAKE_ROWS = auto()  # the rows of a that b lists
    ADD_TO_ROWS = auto()  # adds each row of a to the output's row that b lists
    LAYER_NORM = auto()
    LAYER_NORM_BACKWARD = auto()
