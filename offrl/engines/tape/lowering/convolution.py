"""The rules for convolutions, over any number of axes.

An image has the shape (rows, channels, *size). A *tap* is one place within the window. Where each tap of each window
lies is worked out here, once, and the machine gets that as tables.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from offrl.engines.tape.lowering import indexing
from offrl.engines.tape.lowering.registry import require, rule
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Operand, Program, as_tensor

MOST_WINDOWS = 1024  # of the images that are multiplied at a time, so that these stay in the cache


def _for_each_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * (axes // len(values))  # one value may stand for all


def _by_pixel(p: Program, images: Tensor) -> Tensor:
    """Return images as a matrix, with a row for each pixel of each and a column for each channel."""
    return p.contiguous(images.movedim(1, -1)).view(-1, images.shape[1])


@dataclass(frozen=True)
class _Convolution:
    """A convolution from `source` to `result`, which give only shapes, and its two gradients."""

    p: Program
    source: Tensor
    result: Tensor
    weight: Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    is_paired: bool = False  # whether its factors are pairs of bfloat16

    @property
    def padded_size(self) -> list[int]:
        return [size + 2 * pad for size, pad in zip(self.source.shape[2:], self.padding, strict=True)]

    @property
    def together(self) -> int:
        """How many images are multiplied at a time."""
        most = max(MOST_WINDOWS // self.result[0, 0].numel(), 1)
        return max(count for count in range(1, most + 1) if len(self.source) % count == 0)

    def forward(self, out: Tensor, images: Tensor, bias: Tensor | None) -> None:
        if self._should_pair(images.shape[1]):
            paired = replace(self, weight=self.p.paired(self.weight, 1), is_paired=True)
            paired.forward(out, self.p.paired(images, 1), bias)
            return
        images = self._padded(images)
        windows, taps = self._tables(images)
        groups = len(images) // self.together
        matrix = self.p.contiguous(self.weight).flatten(1).T
        product = self.p.new((groups, len(windows), len(self.weight)))
        self._multiply(product, images, windows, taps, matrix.expand(groups, -1, -1), bias)
        self.p.copy(product.view(out.movedim(1, -1).shape), out.movedim(1, -1))

    def weight_gradient(self, out: Tensor, images: Tensor, gradient: Tensor) -> None:
        p = self.p
        if self._should_pair(len(images)):
            images, gradient = p.paired(images, 0), p.paired(gradient, 0)
            replace(self, source=images, is_paired=True).weight_gradient(out, images, gradient)
            return
        images = self._padded(images)
        windows, taps = self._tables(images)
        groups = len(images) // self.together
        parts = p.new((groups, len(taps), len(self.weight)))
        self._multiply(parts, images, taps, windows, _by_pixel(p, gradient).view(groups, len(windows), -1), None)
        p.copy(p.reduce(Op.SUM, [0], parts).view(*out.shape[1:], -1).movedim(-1, 0), out)

    def source_gradient(self, out: Tensor, gradient: Tensor) -> None:
        """Work out what each window sends back to each of its taps, and add that up by pixel."""
        p = self.p
        canvas_shape = (self.together, *self.padded_size, out.shape[1])
        pixel_strides = torch.empty(canvas_shape[:-1], device="meta").stride()
        pixels = (self._windows(pixel_strides[0], pixel_strides[1:])[:, None] + self._taps(pixel_strides[1:])).float()
        matrix = p.contiguous(self.weight.movedim(1, -1)).flatten(1)

        for part, gradients in zip(out.split(self.together), gradient.split(self.together), strict=True):
            sent = p.new((*pixels.shape, out.shape[1]))
            p.matmul(sent.flatten(1), _by_pixel(p, gradients), matrix)
            canvas = p.map(Op.COPY, 0, out=p.new(canvas_shape))
            indexing.put(p, Op.ADD_TO_ROWS, canvas, canvas.dim() - 1, pixels, sent)
            p.copy(self._without_padding(canvas.movedim(-1, 1)), part)

    def _should_pair(self, length: int) -> bool:
        sizes = self.result[:, 0].numel(), len(self.weight), self.weight[0].numel()
        return not self.is_paired and self.p.should_pair(sizes, length)

    def _padded(self, images: Tensor) -> Tensor:
        if not any(self.padding):
            return images
        padded = self.p.map(Op.COPY, 0, out=self.p.new((*images.shape[:2], *self.padded_size)))
        self.p.copy(images, self._without_padding(padded))
        return padded

    def _without_padding(self, padded: Tensor) -> Tensor:
        for axis, pad in enumerate(self.padding, start=2):
            padded = padded.narrow(axis, pad, self.source.shape[axis])
        return padded

    def _windows(self, image_stride: int, strides: Sequence[int]) -> Tensor:
        steps = [step * stride for step, stride in zip(self.stride, strides, strict=True)]
        return indexing.grid([self.together, *self.result.shape[2:]], [image_stride, *steps])

    def _taps(self, strides: Sequence[int]) -> Tensor:
        steps = [step * stride for step, stride in zip(self.dilation, strides, strict=True)]
        return indexing.grid(self.weight.shape[2:], steps)

    def _tables(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return where each window of a group of images begins, and how far from there each channel's taps are."""
        image_stride, channel_stride, *strides = images.stride()
        taps = indexing.grid([images.shape[1]], [channel_stride])[:, None] + self._taps(strides)
        return self._windows(image_stride, strides), taps.flatten()

    def _multiply(
        self, out: Tensor, images: Tensor, rows: Tensor, columns: Tensor, b: Tensor, bias: Tensor | None
    ) -> None:
        """For each group of images, multiply the matrix of their values at `rows[i] + columns[k]` by `b`."""
        a = Operand(images, (0, 0, 0, self.together * images.stride(0)))
        bias = as_tensor(0).expand(1) if bias is None else bias
        product, factor = (Operand(matrix, (*matrix.stride()[1:], 0, matrix.stride(0))) for matrix in (out, b))
        tables = [Operand(table.view(torch.float32)) for table in (rows, columns)]  # the machine reads them as int64
        operands = [product, a, factor, Operand(bias, (0, bias.stride(0), 0, 0)), *tables]
        sizes = len(rows), out.shape[2], len(columns)
        self.p.emit(Op.GATHERED_MATMUL, sizes, *operands, batch=(1, len(out)), is_paired=self.is_paired)


def _convolution_of(
    p: Program, source: Tensor, result: Tensor, weight: Tensor, geometry: Sequence[Sequence[int]], groups: int
) -> _Convolution:
    require(groups == 1, "a convolution in groups")
    require(bool(source.numel() and result.numel()), "a convolution of nothing")
    stride, padding, dilation = (_for_each_axis(values, source.dim() - 2) for values in geometry)
    return _Convolution(p, source, result, weight, stride, padding, dilation)


@rule("convolution")
def _convolve(p: Program, out: Tensor, a: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> None:
    """Convolve. A transposed convolution is the gradient of a plain one that goes the other way."""
    *geometry, is_transposed, _output_padding, groups = options
    if not is_transposed:
        _convolution_of(p, a, out, weight, geometry, groups).forward(out, a, bias)
        return
    _convolution_of(p, out, a, weight, geometry, groups).source_gradient(out, a)
    if bias is not None:
        p.map(Op.ADD, out.movedim(1, -1), bias, out=out.movedim(1, -1))


@rule("convolution_backward")
def _convolve_backward(p: Program, outs: Any, gradient: Tensor, a: Tensor, weight: Tensor, *options: Any) -> None:
    _bias_shape, *geometry, is_transposed, _output_padding, groups, _wanted = options
    of_input, of_weight, of_bias = outs
    source, result = (gradient, a) if is_transposed else (a, gradient)
    convolution = _convolution_of(p, source, result, weight, geometry, groups)
    if of_input is not None and is_transposed:
        convolution.forward(of_input, gradient, None)
    elif of_input is not None:
        convolution.source_gradient(of_input, gradient)
    if of_weight is not None:
        convolution.weight_gradient(of_weight, source, result)
    if of_bias is not None:
        p.reduce(Op.SUM, [0], p.reduce(Op.SUM, range(2, gradient.dim()), gradient), out=of_bias)
