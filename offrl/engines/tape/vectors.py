"""The innermost loops of a matrix product, written in LLVM's vectors, which every processor can run.

Matrices are given by address, and their strides count floats. An intrinsic's `generate` runs while Numba compiles, so
its Python loops are unrolled in the result.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
_HAS_AVX512 = "+avx512f" in _FEATURES
LANES = 16 if _HAS_AVX512 else 8  # floats in a vector
TILE_ROWS = 8 if _HAS_AVX512 else 6  # with two vectors a row, the sums leave a few registers free

_INT = ir.IntType(64)
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)


def _pointer(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    """Point to a value of type `kind` that lies `offset` floats past `address`."""
    pointer = builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [offset])
    return builder.bitcast(pointer, kind.as_pointer())


def _load(builder: Any, address: Any, offset: Any, kind: Any = _VECTOR) -> Any:
    return builder.load(_pointer(builder, address, offset, kind), align=4)


def _store(builder: Any, vector: Any, address: Any, offset: Any) -> None:
    builder.store(vector, _pointer(builder, address, offset, _VECTOR), align=4)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """Pick a vector's worth of lanes, which are counted through `first` and on into `second`."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), LANES), lanes))


def _broadcast(builder: Any, value: Any) -> Any:
    single = builder.insert_element(_VECTOR(ir.Undefined), value, _INT(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _tile(width: int) -> Any:
    """Make the intrinsic for tiles that are `width` vectors wide."""

    @intrinsic
    def multiply(
        typing_context: Any,
        rows: Any,
        depth: Any,
        a: Any,
        a_row_stride: Any,
        a_col_stride: Any,
        b: Any,
        b_stride: Any,
        bias: Any,
        out: Any,
        out_stride: Any,
    ) -> Any:
        """Write up to `TILE_ROWS` rows of `bias + a @ b`. The rows of `b` and `out` are contiguous."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            rows, depth, a, a_row_stride, a_col_stride, b, b_stride, bias, out, out_stride = args
            fma_type = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
            fma = cgutils.get_or_insert_function(builder.module, fma_type, f"llvm.fmuladd.v{LANES}f32")

            last = builder.sub(rows, _INT(1))  # a short tile does its last row several times over
            tile_rows = [
                builder.select(builder.icmp_signed("<", _INT(i), rows), _INT(i), last) for i in range(TILE_ROWS)
            ]
            tile_cols = [_INT(j * LANES) for j in range(width)]
            sums = [[cgutils.alloca_once_value(builder, _load(builder, bias, j)) for j in tile_cols] for _ in tile_rows]

            with cgutils.for_range(builder, depth) as loop:
                b_row = builder.mul(loop.index, b_stride)
                a_col = builder.mul(loop.index, a_col_stride)
                b_vectors = [_load(builder, b, builder.add(b_row, j)) for j in tile_cols]
                for i, row_sums in zip(tile_rows, sums, strict=True):
                    a_value = _load(builder, a, builder.add(builder.mul(i, a_row_stride), a_col), _FLOAT)
                    a_vector = _broadcast(builder, a_value)
                    for b_vector, total in zip(b_vectors, row_sums, strict=True):
                        builder.store(builder.call(fma, [a_vector, b_vector, builder.load(total)]), total)

            for i, row_sums in zip(tile_rows, sums, strict=True):
                for j, total in zip(tile_cols, row_sums, strict=True):
                    _store(builder, builder.load(total), out, builder.add(builder.mul(i, out_stride), j))
            return context.get_dummy_value()

        return types.void(*[types.int64] * 10), generate

    return multiply


narrow_tile = _tile(1)
wide_tile = _tile(2)


@intrinsic
def transpose_square(typing_context: Any, source: Any, stride: Any, out: Any, out_stride: Any) -> Any:
    """Transpose `LANES` by `LANES` floats, by zipping the first half of the rows with the second log2(LANES) times."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, stride, out, out_stride = args
        rows = [_load(builder, source, builder.mul(_INT(i), stride)) for i in range(LANES)]

        half = LANES // 2
        zips = [[first + i // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, half)]  # low lanes, high lanes
        for _ in range(LANES.bit_length() - 1):
            rows = [_shuffle(builder, rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]

        for i, row in enumerate(rows):
            _store(builder, row, out, builder.mul(_INT(i), out_stride))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), generate


@intrinsic
def copy_vector(typing_context: Any, source: Any, out: Any) -> Any:
    """Copy `LANES` floats."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, out = args
        _store(builder, _load(builder, source, _INT(0)), out, _INT(0))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate
