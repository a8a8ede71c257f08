"""The innermost loops of a matrix product, written in LLVM's vectors, which every processor can run.

Matrices are given by address, and their strides count floats. An intrinsic's `generate` runs while Numba compiles, so
its Python loops are unrolled in the result.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from offrl.engines.tape.machine.instruction_set import Finish

FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
_HAS_AVX512 = "+avx512f" in FEATURES
# Only AMD has SSE4a. Intel's vectors take longer over a product of pairs than over two in float32.
HAS_FAST_PAIRS = "+avx512bf16" in FEATURES and "+sse4a" in FEATURES
LANES = 16 if _HAS_AVX512 else 8  # floats in a vector
TILE_ROWS = 8 if _HAS_AVX512 else 6  # with two vectors a row, the sums leave a few registers free
BROAD_VECTORS = 4 if _HAS_AVX512 else 2  # a row of the tile that has the fewest loads for each multiplication
BROAD_ROWS = 6
SHORT_ROWS = 4  # of the tile for a broad panel's last rows

_INT = ir.IntType(64)
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_BFLOAT16_NAN = 0x7FC0
_ZEROS = _VECTOR([0.0] * LANES)


def _pointer(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    """Point to a value of type `kind` that lies `offset` floats past `address`."""
    pointer = builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [offset])
    return builder.bitcast(pointer, kind.as_pointer())


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _load(builder: Any, address: Any, offset: Any, mask: Any = None) -> Any:
    """Load a vector. Lanes outside `mask` are not read, and come as 0."""
    pointer = _pointer(builder, address, offset, _VECTOR)
    if mask is None:
        return builder.load(pointer, align=4)
    return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", _VECTOR, pointer, ir.IntType(32)(4), mask, _ZEROS)


def _store(builder: Any, vector: Any, address: Any, offset: Any, mask: Any = None) -> None:
    pointer = _pointer(builder, address, offset, _VECTOR)
    if mask is None:
        builder.store(vector, pointer, align=4)
    else:
        call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), vector, pointer, ir.IntType(32)(4), mask)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """Pick a vector's worth of lanes, which are counted through `first` and on into `second`."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), LANES), lanes))


def _broadcast(builder: Any, value: Any) -> Any:
    single = builder.insert_element(_VECTOR(ir.Undefined), value, _INT(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _first_lanes(builder: Any, count: Any) -> Any:
    """Make the mask of the first `count` lanes."""
    limit = _broadcast(builder, builder.sitofp(count, _FLOAT))
    return builder.fcmp_ordered("<", _VECTOR([float(lane) for lane in range(LANES)]), limit)


def _first_rows(builder: Any, count: Any, most: int) -> list[Any]:
    """List the numbers of `most` rows. If there are only `count`, the last comes several times over."""
    last = builder.sub(count, _INT(1))
    return [builder.select(builder.icmp_signed("<", _INT(i), count), _INT(i), last) for i in range(most)]


def _write_tile(builder: Any, sums: list[list[Any]], tile_rows: list[Any], outputs: Any, last_mask: Any) -> None:
    """Finish a tile's sums and store them. `last_mask` is for the last vector of each row."""
    out_stride = builder.extract_value(outputs, 1)
    cells = [
        (total, builder.add(builder.mul(i, out_stride), _INT(j * LANES)), last_mask if total is row[-1] else None)
        for i, row in zip(tile_rows, sums, strict=True)
        for j, total in enumerate(row)
    ]
    _write_cells(builder, cells, outputs)


def _write_cells(builder: Any, cells: list[tuple[Any, Any, Any]], outputs: Any) -> None:
    """Finish and store vectors of sums, of which each comes with its offset in the output and its mask."""
    out, _, finish, gate = cgutils.unpack_tuple(builder, outputs)
    with builder.if_then(builder.icmp_signed("==", finish, _INT(int(Finish.RELU)))):
        for total, _, _ in cells:
            is_off = builder.fcmp_ordered("<", builder.load(total), _ZEROS)
            builder.store(builder.select(is_off, _ZEROS, builder.load(total)), total)
    with builder.if_then(builder.icmp_signed("==", finish, _INT(int(Finish.RELU_BACKWARD)))):
        for total, offset, mask in cells:
            is_off = builder.fcmp_ordered("<=", _load(builder, gate, offset, mask), _ZEROS)
            builder.store(builder.select(is_off, _ZEROS, builder.load(total)), total)
    for total, offset, mask in cells:
        _store(builder, builder.load(total), out, offset, mask)


def _add_product(builder: Any, a: Any, b: Any, total: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, a, b, total)


@intrinsic
def pair(typing_context: Any, low: Any, high: Any) -> Any:
    """Round two values to bfloat16, halves to even, and return their bits as one value. Numba would take 64 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = _WORDS.element
        halves = []
        for value in args:
            bits = builder.bitcast(value, word)
            is_odd = builder.and_(builder.lshr(bits, word(16)), word(1))
            rounded = builder.lshr(builder.add(builder.add(bits, word(0x7FFF)), is_odd), word(16))
            halves.append(builder.select(builder.fcmp_unordered("uno", value, value), word(_BFLOAT16_NAN), rounded))
        return builder.bitcast(builder.or_(halves[0], builder.shl(halves[1], word(16))), _FLOAT)

    return types.float32(types.float32, types.float32), generate


def _add_products_of_pairs(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Add two products in each lane, where `Op.PAIR` made the lanes of `a` and `b`.

    The way without AVX-512's instruction gains nothing. It lets any processor test and study this arithmetic.
    """
    words = [builder.bitcast(factor, _WORDS) for factor in (a, b)]
    if HAS_FAST_PAIRS:
        return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, total, *words)
    highs = [builder.bitcast(builder.and_(pairs, _WORDS([-1 << 16] * LANES)), _VECTOR) for pairs in words]
    lows = [builder.bitcast(builder.shl(pairs, _WORDS([16] * LANES)), _VECTOR) for pairs in words]
    return _add_product(builder, lows[0], lows[1], _add_product(builder, highs[0], highs[1], total))


def _look_up(builder: Any, index: Any, table: Any) -> Any:
    return builder.load(builder.gep(builder.inttoptr(table, _INT.as_pointer()), [index]))


def _tile(height: int, width: int, may_be_ragged: bool = False, gathers: bool = False) -> Any:
    """Make the intrinsic for tiles of up to `height` rows that are `width` vectors wide.

    One that `gathers` takes the addresses of tables of offsets in place of the strides of `a`.
    """
    offset = _look_up if gathers else ir.IRBuilder.mul

    @intrinsic(prefer_literal=True)
    def multiply(typing_context: Any, sizes: Any, inputs: Any, outputs: Any, is_paired: Any) -> Any:
        """Write a tile of `bias + a @ b`. The rows of `b` are whole vectors, and those of the output contiguous.

        `is_paired` must be a constant. It says whether `a` and `b` hold pairs of bfloat16.
        """
        add = _add_products_of_pairs if is_paired.literal_value else _add_product

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            rows, cols, depth = cgutils.unpack_tuple(builder, args[0])
            a, a_row_stride, a_col_stride, b, b_stride, bias = cgutils.unpack_tuple(builder, args[1])
            tile_rows = _first_rows(builder, rows, height)
            tile_cols = [_INT(j * LANES) for j in range(width)]
            sums = [[cgutils.alloca_once_value(builder, _load(builder, bias, j)) for j in tile_cols] for _ in tile_rows]
            a_rows = [_pointer(builder, a, offset(builder, i, a_row_stride), _FLOAT) for i in tile_rows]

            with cgutils.for_range(builder, depth) as loop:
                b_row = builder.mul(loop.index, b_stride)
                a_col = offset(builder, loop.index, a_col_stride)
                b_vectors = [_load(builder, b, builder.add(b_row, j)) for j in tile_cols]
                for a_row, row_sums in zip(a_rows, sums, strict=True):
                    a_vector = _broadcast(builder, builder.load(builder.gep(a_row, [a_col])))
                    for b_vector, total in zip(b_vectors, row_sums, strict=True):
                        builder.store(add(builder, a_vector, b_vector, builder.load(total)), total)

            if not may_be_ragged:
                _write_tile(builder, sums, tile_rows, args[2], None)
                return context.get_dummy_value()
            with builder.if_else(builder.icmp_signed("==", cols, _INT(width * LANES))) as (whole, ragged):
                with whole:
                    _write_tile(builder, sums, tile_rows, args[2], None)
                with ragged:
                    mask = _first_lanes(builder, builder.sub(cols, tile_cols[-1]))
                    _write_tile(builder, sums, tile_rows, args[2], mask)
            return context.get_dummy_value()

        return types.void(*(types.UniTuple(types.int64, count) for count in (3, 6, 4)), is_paired), generate

    return multiply


narrow_tile = _tile(TILE_ROWS, 1, may_be_ragged=True)
wide_tile = _tile(TILE_ROWS, 2, may_be_ragged=True)
broad_tile = _tile(BROAD_ROWS, BROAD_VECTORS)
short_tile = _tile(SHORT_ROWS, BROAD_VECTORS)
row_tile = _tile(1, BROAD_VECTORS)
narrow_gathering_tile = _tile(TILE_ROWS, 1, may_be_ragged=True, gathers=True)
wide_gathering_tile = _tile(TILE_ROWS, 2, may_be_ragged=True, gathers=True)
broad_gathering_tile = _tile(BROAD_ROWS, BROAD_VECTORS, gathers=True)


@intrinsic
def write_sums(typing_context: Any, sums: Any, cols: Any, outputs: Any) -> Any:
    """Finish and store a row of sums, as a tile does. It has `cols` of them, or two vectors' worth if that is less."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for first in (_INT(0), _INT(LANES)):
            total = cgutils.alloca_once_value(builder, _load(builder, args[0], first))
            _write_cells(builder, [(total, first, _first_lanes(builder, builder.sub(args[1], first)))], args[2])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.UniTuple(types.int64, 4)), generate


def _transposer(is_whole: bool) -> Any:
    """Make the intrinsic that transposes a square of `LANES`. Unless `is_whole`, it reads only `rows` by `cols`."""

    @intrinsic
    def transpose(
        typing_context: Any, source: Any, stride: Any, rows: Any, cols: Any, out: Any, out_stride: Any
    ) -> Any:
        """Zip the first half of the rows with the second, log2(LANES) times."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            source, stride, height, width, out, out_stride = args
            numbers = map(_INT, range(LANES)) if is_whole else _first_rows(builder, height, LANES)
            mask = None if is_whole else _first_lanes(builder, width)
            rows = [_load(builder, source, builder.mul(i, stride), mask) for i in numbers]

            half = LANES // 2
            zips = [[first + i // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, half)]  # low, high lanes
            for _ in range(LANES.bit_length() - 1):
                rows = [_shuffle(builder, rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]

            for i, row in enumerate(rows):
                _store(builder, row, out, builder.mul(_INT(i), out_stride))
            return context.get_dummy_value()

        return types.void(*[types.int64] * 6), generate

    return transpose


transpose_square = _transposer(is_whole=True)
transpose_part = _transposer(is_whole=False)


@intrinsic
def copy_vector(typing_context: Any, source: Any, out: Any) -> Any:
    """Copy `LANES` floats."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, out = args
        _store(builder, _load(builder, source, _INT(0)), out, _INT(0))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


@intrinsic
def copy_part(typing_context: Any, source: Any, count: Any, out: Any) -> Any:
    """Copy `count` floats, and write zeros after them up to `LANES`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, count, out = args
        _store(builder, _load(builder, source, _INT(0), _first_lanes(builder, count)), out, _INT(0))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 3), generate
