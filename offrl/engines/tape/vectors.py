"""The two innermost loops of a matrix product, written in LLVM's vectors, which every processor can run."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

_IS_WIDE = "+avx512f" in (
    binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
LANES = 16 if _IS_WIDE else 8
TILE_ROWS = 8 if _IS_WIDE else 6  # with two vectors a row, the sums leave a few registers free

_INT, _FLOAT = ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)


def _at(builder: Any, address: Any, floats: Any, kind: Any = _VECTOR) -> Any:
    pointer = builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [floats])
    return builder.bitcast(pointer, kind.as_pointer())


def _shuffled(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), LANES), places))


def _tile(width: int) -> Any:
    @intrinsic
    def multiply(
        typing_context: Any,
        rows: Any,
        depth: Any,
        a: Any,
        down: Any,
        across: Any,
        b: Any,
        b_down: Any,
        start: Any,
        out: Any,
        out_down: Any,
    ) -> Any:
        """Up to `TILE_ROWS` rows of `start + a @ b`, `width` vectors wide. Strides count floats."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            rows, depth, a, down, across, b, b_down, start, out, out_down = args
            fma = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{LANES}f32"
            )
            last = builder.sub(rows, _INT(1))  # a short tile does its last row several times over
            places = [builder.select(builder.icmp_signed("<", _INT(i), rows), _INT(i), last) for i in range(TILE_ROWS)]
            columns = [_INT(j * LANES) for j in range(width)]
            sums = [
                [cgutils.alloca_once_value(builder, builder.load(_at(builder, start, j), align=4)) for j in columns]
                for _ in places
            ]
            with cgutils.for_range(builder, depth) as loop:
                b_row, a_column = builder.mul(loop.index, b_down), builder.mul(loop.index, across)
                factors = [builder.load(_at(builder, b, builder.add(b_row, j)), align=4) for j in columns]
                for place, row in zip(places, sums, strict=True):
                    value = builder.load(_at(builder, a, builder.add(builder.mul(place, down), a_column), _FLOAT))
                    single = builder.insert_element(_VECTOR(ir.Undefined), value, _INT(0))
                    spread = _shuffled(builder, single, single, [0] * LANES)
                    for factor, total in zip(factors, row, strict=True):
                        builder.store(builder.call(fma, [spread, factor, builder.load(total)]), total)
            for place, row in zip(places, sums, strict=True):
                for j, total in zip(columns, row, strict=True):
                    builder.store(
                        builder.load(total), _at(builder, out, builder.add(builder.mul(place, out_down), j)), align=4
                    )
            return context.get_dummy_value()

        return types.void(*[types.int64] * 10), generate

    return multiply


narrow_tile, wide_tile = _tile(1), _tile(2)


@intrinsic
def transpose_square(typing_context: Any, source: Any, down: Any, out: Any, out_down: Any) -> Any:
    """`LANES` by `LANES` floats. Zipping the first half of the rows with the second, log2(LANES) times, transposes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, down, out, out_down = args
        rows, half = (
            [builder.load(_at(builder, source, builder.mul(_INT(i), down)), align=4) for i in range(LANES)],
            LANES // 2,
        )
        zips = [[first + i // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            rows = [_shuffled(builder, rows[i], rows[i + half], places) for i in range(half) for places in zips]
        for i, row in enumerate(rows):
            builder.store(row, _at(builder, out, builder.mul(_INT(i), out_down)), align=4)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), generate


@intrinsic
def copy_vector(typing_context: Any, source: Any, out: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(builder.load(_at(builder, args[0], _INT(0)), align=4), _at(builder, args[1], _INT(0)), align=4)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate
