"""The machine's operations, and how an instruction is written as a row of int64.

A row has a header, and then up to eight operands, the output first. An operand is six numbers, so `row[A]` is the
address of the first input and `row[A + ROW_STRIDE]` its row stride. An instruction works on a matrix, or on a *batch*
of `OUTER` by `INNER` matrices. All values are float32: ids and booleans are whole numbers. An address counts bytes and
a stride counts values, hence the `4 *` in the kernels.
"""

from enum import IntEnum, auto
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from offrl.pointers import as_int64, compiled

OP, ROWS, COLS, DEPTH, OUTER, INNER, OPTION, KERNEL = range(8)  # DEPTH is the length of a product's sums, or of a table
INPUT_COUNT = DEPTH  # what an elementwise instruction keeps in that place

ROW_LENGTH = 56
OUT, A, B, C, D, E, F, G = range(8, ROW_LENGTH, 6)  # where each operand begins, with its address

ADVANCE = 1  # bytes that the address moves at each step; 0 unless it is of the step's inputs or result
ROW_STRIDE = 2
COL_STRIDE = 3
OUTER_STRIDE = 4
INNER_STRIDE = 5


@compiled()
def address(operand_at: int, step: int, outer: int, inner: int) -> int:
    """Return where an operand's matrix lies at this step, and at this place in the batch."""
    operand = as_int64(operand_at)
    return operand[0] + step * operand[ADVANCE] + 4 * (outer * operand[OUTER_STRIDE] + inner * operand[INNER_STRIDE])


@intrinsic
def call(typing_context: Any, kernel_at: Any, arguments: Any) -> Any:
    """Call the kernel at an address, such as `row[KERNEL]`, with a tuple of as many int64 as it takes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(arguments))
        values = [builder.extract_value(args[1], i) for i in range(len(arguments))]
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


class Op(IntEnum):
    """An operation of the machine. The interpreter tells their kinds apart by this order."""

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
    # Elementwise, in a kernel that is compiled only if a tape uses one of them.
    FLOOR = auto()
    ROUND = auto()  # halves go to the even neighbour
    SIGMOID = auto()
    SOFTPLUS = auto()
    GELU = auto()
    GELU_BACKWARD = auto()  # the gradient a, where GELU was given b
    SIN = auto()
    COS = auto()
    PAIR = auto()  # a and b, rounded to bfloat16, in the room of one value
    # The same, but not vectorised.
    FMOD = auto()
    ATAN2 = auto()
    ASIN = auto()
    ACOS = auto()
    SINH = auto()
    COSH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    LOG2 = auto()
    LOG10 = auto()
    ERFC = auto()
    ERFINV = auto()
    LGAMMA = auto()
    DIGAMMA = auto()
    TRIGAMMA = auto()
    # One value for each row.
    SUM = auto()
    DOT = auto()
    MAX = auto()
    ARGMAX = auto()
    # Whole arrays.
    MATMUL = auto()  # its option is a `Finish`
    GATHERED_MATMUL = auto()  # a[i, k] lies at D[i] + E[k], where these are tables of int64
    ADAM = auto()
    CHECK = auto()  # stops the machine unless all of its one operand is at least the option and below the depth
    TAKE_ROWS = auto()  # the rows of a that b lists
    ADD_TO_ROWS = auto()  # adds each row of a to the output's row that b lists
    PUT_ROWS = auto()  # the same, but it overwrites
    SORT = auto()  # each row's values and their places; its option is 1 for descending
    WIDEN = auto()  # a holds bytes, four in the room of a value
    CUMSUM = auto()
    CUMPROD = auto()
    LOGCUMSUMEXP = auto()
    SOFTMAX = auto()  # if its option is 1, a row that is all -inf gives zeros
    SOFTMAX_BACKWARD = auto()  # the gradient a, where softmax gave b
    LAYER_NORM = auto()
    LAYER_NORM_BACKWARD = auto()


PRODUCTS = (Op.MATMUL, Op.GATHERED_MATMUL)


class Finish(IntEnum):
    """What a matrix product does to its sums before it writes them."""

    NOTHING = 0
    RELU = 1
    RELU_BACKWARD = 2  # keeps them where the operand D, which is laid out as the output is, is positive
