"""The decorator that compiles our Numba kernels, and the raw memory access that they use.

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

_FOR_READING = 0  # the three options of llvm.prefetch
_KEEP_IN_EVERY_CACHE = 3
_DATA_CACHE = 1


@cache
def _digest(folder: Path) -> str:
    """Return a checksum of this file and of the modules in `folder`."""
    sources = (path.read_bytes() for path in [Path(__file__), *sorted(folder.glob("*.py"))])
    return f"{zlib.crc32(b''.join(sources)):08x}"


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function on first use, and keep the result on disk if there is a writable place for it."""

    def decorate(function: Callable[..., Any]) -> Any:
        # Numba notices changes only to a function's own file, and not to the neighbours whose code it takes in.
        function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
        try:
            return njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        except RuntimeError:  # Numba found nowhere to write
            return njit(nogil=True, error_model="numpy", **options)(function)

    return decorate


def _pointer_to(element: Any) -> Any:
    """Make an intrinsic that turns an address into a pointer, which is indexed as an array of `element` is."""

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
    """Copy `count` bytes between addresses. The two ranges must not overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        destination = builder.inttoptr(args[0], cgutils.voidptr_t)
        source = builder.inttoptr(args[1], cgutils.voidptr_t)
        cgutils.raw_memcpy(builder, destination, source, count=args[2], itemsize=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading a cache line, so that many random reads wait for memory together."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        builder.call(function, [pointer, int32(_FOR_READING), int32(_KEEP_IN_EVERY_CACHE), int32(_DATA_CACHE)])
        return context.get_dummy_value()

    return types.void(types.int64), generate


def _atomic(operation: str) -> Any:
    """Make an intrinsic that changes an int64 that threads share, and returns its earlier value."""

    @intrinsic
    def change(typing_context: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
            return builder.atomic_rmw(operation, pointer, args[1], "acq_rel")

        return types.int64(types.int64, types.int64), generate

    return change


atomic_add = _atomic("add")
atomic_store = _atomic("xchg")


@intrinsic
def atomic_load(typing_context: Any, address: Any) -> Any:
    """Read an int64 that threads share. What was written before it was last changed can then be seen too."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def float_from_bits(typing_context: Any, bits: Any) -> Any:
    """Read the bits of an int32 as a float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return types.float32(types.int32), generate
