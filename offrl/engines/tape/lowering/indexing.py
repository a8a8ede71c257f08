"""The rules that read and write a tensor at indices.

Each sees the tensor as a table, with the indexed axes first, and works out which of its rows are meant. Every index is
checked at every step, so one that is out of range raises an error, as it does in PyTorch.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offrl.engines.tape.draws import LARGEST_EXACT_INTEGER
from offrl.engines.tape.lowering.registry import element_of, require, rule
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Program, Value, as_tensor


def _checked(p: Program, index: Tensor, size: int, wraps: bool = False) -> Tensor:
    """Check an index along an axis of this size. If it `wraps`, a negative one counts from the end."""
    p.check(index, -size if wraps else 0, size, f"An index is out of range for an axis of size {size}")
    return p.map(Op.MUL_ADD, p.map(Op.LESS, index, 0), size, index) if wraps else index


def _sizes(table: Tensor, axes: int, rows: Tensor) -> tuple[int, int, int]:
    length = math.prod(table.shape[:axes])
    require(length <= LARGEST_EXACT_INTEGER, f"indices into over {LARGEST_EXACT_INTEGER:,} places")
    return rows.numel(), math.prod(table.shape[axes:]), length


def take(p: Program, out: Tensor, table: Tensor, axes: int, rows: Tensor) -> None:
    """Read `rows` of a table. They are counted through its first `axes`."""
    p.dense(Op.TAKE_ROWS, _sizes(table, axes, rows), [out], table, rows)


def put(p: Program, op: Op, table: Tensor, axes: int, rows: Tensor, values: Tensor) -> None:
    """Overwrite `rows` of a table, or add to them."""
    values = values.expand((*rows.shape, *table.shape[axes:]))
    changed = p.contiguous(table)
    p.dense(op, _sizes(table, axes, rows), [changed], values, rows)
    p.copy(changed, table)


def grid(sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """List the offsets of all points of a grid, with its last axis the fastest."""
    offsets = torch.zeros(1, dtype=torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        offsets = (offsets[:, None] + stride * torch.arange(size)).flatten()
    return offsets


def _gathered_rows(p: Program, a: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return the places in a contiguous `a` that `gather` and `scatter` mean by `index`."""
    strides = [math.prod(a.shape[axis + 1 :]) for axis in range(a.dim())]
    sizes = [1 if axis == dim % a.dim() else size for axis, size in enumerate(index.shape)]
    starts = grid(sizes, strides[: len(sizes)]).view(sizes).float()
    return p.map(Op.MUL_ADD, _checked(p, index, a.shape[dim]), strides[dim], starts)


@rule("gather")
def _gather(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> None:
    take(p, out, a, a.dim(), _gathered_rows(p, a, dim, index))


@rule("scatter")
def _scatter(
    p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, source: Value, reduce: str | None = None
) -> None:
    require(reduce in (None, "add"), f"scatter with reduce={reduce}")
    if isinstance(source, Tensor):
        source = source[tuple(slice(size) for size in index.shape)]
    rows = _gathered_rows(p, a, dim, index)
    p.copy(a, out)
    put(p, _writing(out, accumulate=reduce == "add"), out, out.dim(), rows, element_of(out, source))


def _writing(out: Tensor, accumulate: bool) -> Op:
    require(not (accumulate and out.dtype == torch.bool), "booleans that are added at indices")
    return Op.ADD_TO_ROWS if accumulate else Op.PUT_ROWS


@rule("scatter_add")
def _scatter_add(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    _scatter(p, out, a, dim, index, source, "add")


@rule("index_select")
def _index_select(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor) -> None:
    take(p, out.movedim(dim, 0), a.movedim(dim, 0), 1, _checked(p, index, a.shape[dim]))


@rule("flip")
def _flip(p: Program, out: Tensor, a: Tensor, dims: Sequence[int]) -> None:
    front = tuple(range(len(dims)))
    table = a.movedim(tuple(dims), front)
    backwards = torch.arange(float(math.prod(table.shape[: len(dims)]))).flip(0)
    take(p, out.movedim(tuple(dims), front), table, len(dims), backwards)


def _write_along(p: Program, op: Op, out: Tensor, a: Tensor, dim: int, rows: Tensor, source: Tensor) -> None:
    p.copy(a, out)
    put(p, op, out.movedim(dim, 0), 1, torch.atleast_1d(rows), source.movedim(dim, 0) if source.dim() else source)


@rule("index_add")
def _index_add(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> None:
    if alpha != 1:
        source = p.map(Op.MUL, source, alpha)
    _write_along(p, _writing(out, accumulate=True), out, a, dim, _checked(p, index, a.shape[dim]), source)


@rule("replication_pad1d_backward")
def _replication_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor, pad: Sequence[int]) -> None:
    sources = (torch.arange(gradient.shape[-1]) - pad[0]).clamp(0, a.shape[-1] - 1)
    _write_along(p, Op.ADD_TO_ROWS, out, as_tensor(0), -1, sources, gradient)


@rule("index_copy")
def _index_copy(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    _write_along(p, Op.PUT_ROWS, out, a, dim, _checked(p, index, a.shape[dim]), source)


@rule("index_fill")
def _index_fill(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, value: Value) -> None:
    _write_along(p, Op.PUT_ROWS, out, a, dim, _checked(p, index, a.shape[dim], wraps=True), element_of(out, value))


def _by_axis(indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {axis: index for axis, index in enumerate(indices) if index is not None}


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _indexed_rows(p: Program, a: Tensor, indices: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
    """Return `a` as a table with the indexed axes first, and the rows of it that `a[indices]` means."""
    require(not any(map(_is_mask, indices.values())), "a mask to pick values, so that a shape depends on the data")
    rows, *others = (_checked(p, index, a.shape[axis], wraps=True) for axis, index in indices.items())
    for axis, index in zip(list(indices)[1:], others, strict=True):
        rows = p.map(Op.MUL_ADD, rows, a.shape[axis], index)
    return a.movedim(tuple(indices), tuple(range(len(indices)))), rows


def _rows_first(picked: Tensor, indices: dict[int, Tensor], rows: Tensor) -> Tensor:
    """Move the axes of `rows` to the front of `a[indices]`. They stand where adjacent indices did."""
    are_adjacent = max(indices) - min(indices) == len(indices) - 1
    first = min(indices) if are_adjacent else 0
    return picked.movedim(tuple(range(first, first + rows.dim())), tuple(range(rows.dim())))


@rule("index", "_unsafe_index")
def _index(p: Program, out: Tensor, a: Tensor, indices: Sequence[Tensor | None]) -> None:
    given = _by_axis(indices)
    table, rows = _indexed_rows(p, a, given)
    take(p, _rows_first(out, given, rows), table, len(given), rows)


@rule("index_put", "_unsafe_index_put")
def _index_put(
    p: Program, out: Tensor, a: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> None:
    given = _by_axis(indices)
    op = _writing(out, accumulate)
    (axis, mask), *others = given.items()
    if _is_mask(mask) and not others:
        later_axes = a.dim() - axis - mask.dim()
        is_one_value = math.prod(values.shape[: max(values.dim() - later_axes, 0)]) == 1
        require(is_one_value, "a mask to place values, so that a shape depends on the data")
        values = p.map(Op.ADD, a, values) if accumulate else values
        p.map(Op.WHERE, mask[(..., *[None] * later_axes)], values, a, out=out)
        return

    table, rows = _indexed_rows(p, out, given)
    picked_shape = torch.ops.aten.index(out, list(indices)).shape
    extra_axes = max(values.dim() - len(picked_shape), 0)  # all of size 1
    values = values[(0,) * extra_axes].expand(picked_shape)
    p.copy(a, out)
    put(p, op, table, len(given), rows, _rows_first(values, given, rows))


@rule("embedding")
def _embedding(p: Program, out: Tensor, table: Tensor, index: Tensor, *options_of_backward: Any) -> None:
    take(p, out, table, 1, _checked(p, index, len(table)))


@rule("embedding_dense_backward")
def _embedding_backward(
    p: Program, out: Tensor, gradient: Tensor, index: Tensor, length: int, padding: int, by_frequency: bool
) -> None:
    require(not by_frequency, "an embedding with scale_grad_by_freq")
    p.map(Op.COPY, 0, out=out)
    put(p, Op.ADD_TO_ROWS, out, 1, index, gradient)  # the forward pass has checked the index
    if padding >= 0:
        p.map(Op.COPY, 0, out=out[padding])
