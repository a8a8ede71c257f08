"""Raw memory access for Numba code.

Compiled loops take plain addresses, so that one compilation serves every dtype, shape and model. Nothing
here checks bounds: the caller owns the memory and keeps it alive.
"""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic


@cache
def _digest(folder: Path) -> str:
    sources = (path.read_bytes() for path in [Path(__file__), *sorted(folder.glob("*.py"))])
    return f"{zlib.crc32(b''.join(sources)):08x}"


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile on first use, and keep the result on disk if there is a writable place for it."""

    def decorate(function: Callable[..., Any]) -> Any:
        # Numba notices changes only to a function's own file, and not to the neighbours whose code it takes in.
        function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
        try:
            return njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        except RuntimeError:
            return njit(nogil=True, error_model="numpy", **options)(function)

    return decorate


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def cast(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return cast


as_uint8 = _pointer_to(types.uint8)
as_int64 = _pointer_to(types.int64)
as_float32 = _pointer_to(types.float32)
as_float64 = _pointer_to(types.float64)


@intrinsic
def copy_bytes(typing_context: Any, destination: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading a cache line, so that many random reads wait for memory together."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), int32(0), int32(3), int32(1)])
        return context.get_dummy_value()

    return types.void(types.int64), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(typing_context: Any, address: Any, value: Any) -> Any:
        """Of an int64 that threads share. Returns its earlier value."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
            return builder.atomic_rmw(operation, pointer, args[1], "acq_rel")

        return types.int64(types.int64, types.int64), generate

    return change


atomic_add, atomic_store = _atomic("add"), _atomic("xchg")


@intrinsic
def atomic_load(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def float_from_bits(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return types.float32(types.int32), generate
