"""The rules for pooling over the last two axes. PyTorch spells pooling over one axis with them.

Each sees its input as a table, with a row for each pixel and a column for each channel of each image, and works a *tap*
at a time: one place within the window, in all windows at once.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offrl.engines.tape.lowering import indexing
from offrl.engines.tape.lowering.registry import rule
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Program


class _Tap(NamedTuple):
    """Both are of the result's height and width."""

    pixels: Tensor  # where a tap lies outside the image, the window's first pixel stands in
    is_inside: Tensor


def _taps(along_height: list[list[int]], along_width: list[list[int]], width: int) -> list[_Tap]:
    """List the taps, given the places that each window covers along each axis."""

    def by_tap(windows: list[list[int]]) -> list[Tensor]:
        return [torch.tensor(places) for places in itertools.zip_longest(*windows, fillvalue=-1)]

    rows, cols = by_tap(along_height), by_tap(along_width)
    first = rows[0][:, None] * width + cols[0]
    taps = []
    for row, col in itertools.product(rows, cols):
        is_inside = (row[:, None] >= 0) & (col >= 0)
        taps.append(_Tap(torch.where(is_inside, row[:, None] * width + col, first).float(), is_inside))
    return taps


def _sliding_taps(
    image: Tensor,
    pooled: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
) -> list[_Tap]:
    def along(axis: int) -> list[list[int]]:
        size, step, pad, gap = (values[axis % len(values)] for values in (kernel, stride or kernel, padding, dilation))
        starts = [step * window - pad for window in range(pooled.shape[axis])]
        return [[at for at in range(start, start + size * gap, gap) if 0 <= at < image.shape[axis]] for start in starts]

    return _taps(along(-2), along(-1), image.shape[-1])


def _adaptive_taps(image: Tensor, pooled: Tensor) -> list[_Tap]:
    def along(axis: int) -> list[list[int]]:
        size, count = image.shape[axis], pooled.shape[axis]
        return [list(range(window * size // count, -(-(window + 1) * size // count))) for window in range(count)]

    return _taps(along(-2), along(-1), image.shape[-1])


def _as_table(images: Tensor) -> Tensor:
    return images.movedim((-2, -1), (0, 1))


def _by_window(values: Tensor, table: Tensor) -> Tensor:
    """Shape a value for each window so that it spreads over a table's columns."""
    return values.float().view(*values.shape, *[1] * (table.dim() - 2))


def _read(p: Program, table: Tensor, tap: _Tap) -> Tensor:
    values = p.new((*tap.pixels.shape, *table.shape[2:]))
    indexing.take(p, values, table, 2, tap.pixels)
    return values


def _maximum(p: Program, outs: Sequence[Tensor], a: Tensor, taps: list[_Tap]) -> None:
    """Write each window's largest value, and the first pixel that has it."""
    table = p.contiguous(_as_table(a))
    largest = _read(p, table, taps[0])
    pixel = _by_window(taps[0].pixels, table)
    for tap in taps[1:]:
        values = _read(p, table, tap)
        pixel = p.map(Op.WHERE, p.map(Op.LESS, largest, values), _by_window(tap.pixels, table), pixel)
        largest = p.map(Op.MAXIMUM, largest, values)
    p.copy(largest, _as_table(outs[0]))
    p.copy(pixel, _as_table(outs[1]))


@rule("max_pool2d_with_indices")
def _max_pool(p: Program, outs: Sequence[Tensor], a: Tensor, *options: Any) -> None:
    _maximum(p, outs, a, _sliding_taps(a, outs[0], *options[:4]))


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(p: Program, outs: Sequence[Tensor], a: Tensor, size: Sequence[int]) -> None:
    _maximum(p, outs, a, _adaptive_taps(a, outs[0]))


@rule("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward")
def _max_pool_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor, *options: Any) -> None:
    pixels = options[-1]
    starts = torch.arange(0.0, out.numel(), out.shape[-2:].numel()).view(*out.shape[:-2], 1, 1)
    p.map(Op.COPY, 0, out=out)
    indexing.put(p, Op.ADD_TO_ROWS, out, out.dim(), p.map(Op.ADD, pixels, starts), gradient)


def _average(p: Program, out: Tensor, a: Tensor, taps: list[_Tap], shares: Tensor) -> None:
    """`shares` are what one pixel counts for in each window."""
    table = p.contiguous(_as_table(a))
    total = _read(p, table, taps[0])
    for tap in taps[1:]:
        values = p.map(Op.WHERE, _by_window(tap.is_inside, table), _read(p, table, tap), 0)
        total = p.map(Op.ADD, total, values)
    p.copy(p.map(Op.MUL, total, _by_window(shares, table)), _as_table(out))


def _spread(p: Program, out: Tensor, gradient: Tensor, taps: list[_Tap], shares: Tensor) -> None:
    """Write the gradient of `_average`."""
    gradient = p.contiguous(_as_table(gradient))
    table = p.map(Op.COPY, 0, out=p.new(_as_table(out).shape))
    for tap in taps:
        sent = p.map(Op.MUL, gradient, _by_window(shares * tap.is_inside, table))
        indexing.put(p, Op.ADD_TO_ROWS, table, 2, tap.pixels, sent)
    p.copy(table, _as_table(out))


def _even_shares(taps: list[_Tap]) -> Tensor:
    return 1 / torch.stack([tap.is_inside for tap in taps]).sum(dim=0)


def _sliding_average(image: Tensor, pooled: Tensor, options: Sequence[Any]) -> tuple[list[_Tap], Tensor]:
    """Return the taps and their shares. Pooling an image of ones shows what the options make of the divisor."""
    taps = _sliding_taps(image, pooled, *options[:3])
    of_ones = torch.ops.aten.avg_pool2d(torch.ones(1, *image.shape[-2:]), *options)[0]
    return taps, of_ones * _even_shares(taps)


@rule("avg_pool2d")
def _avg_pool(p: Program, out: Tensor, a: Tensor, *options: Any) -> None:
    _average(p, out, a, *_sliding_average(a, out, options))


@rule("avg_pool2d_backward")
def _avg_pool_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor, *options: Any) -> None:
    _spread(p, out, gradient, *_sliding_average(a, gradient, options))


@rule("_adaptive_avg_pool2d")
def _adaptive_avg_pool(p: Program, out: Tensor, a: Tensor, size: Sequence[int]) -> None:
    taps = _adaptive_taps(a, out)
    _average(p, out, a, taps, _even_shares(taps))


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor) -> None:
    taps = _adaptive_taps(a, gradient)
    _spread(p, out, gradient, taps, _even_shares(taps))
