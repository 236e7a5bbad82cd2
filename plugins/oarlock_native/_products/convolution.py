"""Convolutions and their gradients as products, on images with their channels last.

The windows are never copied: the product reads them from the padded images, through two tables of offsets.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension import convolution_weight, resolve
from oarlock_native._kernels.windows import pad_images
from oarlock_native._lowering import Step
from oarlock_native._products.choice import SparseOrDense, sparse_layout
from oarlock_native._products.dense import dense_launch
from oarlock_native._products.operands import Constant, Offsets, Product
from oarlock_native._steps.movement import transposing
from oarlock_native._steps.reductions import reducing

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock.extension import Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._kernels.sparse_layout import Layout
    from oarlock_native._lowering import Lowering

_SMALL_WEIGHT = 1 << 16  # elements; too few to share among threads, which take parts of the batch instead


@attrs.frozen
class _Windows:
    """Padded images, the launches that fill them, and where their windows are."""

    images: Hashable
    launches: list[Launch]
    offsets: Offsets
    image_size: int


def _grid(*axes: tuple[int, int]) -> NDArray[np.int64]:
    """The offsets along some axes, each given as its size and step, in order."""
    offsets = np.zeros((), np.int64)
    for size, step in axes:
        offsets = np.add.outer(offsets, np.arange(size) * step)
    return offsets.ravel()


def _windows(
    lowering: Lowering,
    source: Value,
    positions: Sequence[int],
    window: Sequence[int],
    options: Mapping[str, Any],
    spread: Sequence[int] = (1, 1),
) -> _Windows:
    """The source's pixels are first moved `spread` apart. Padding, before them, may be negative."""
    images, *size, channels = lowering.shape(source.spec.shape)
    stride, dilation, before = options["stride"], options["dilation"], options["padding"][::2]
    padded, origin = [], []
    for axis in (0, 1):
        reach = (positions[axis] - 1) * stride[axis] + (window[axis] - 1) * dilation[axis] + 1
        padded.append(
            max(before[axis], 0) + max((size[axis] - 1) * spread[axis] + 1, reach - before[axis], 0)
        )
        origin.append(max(-before[axis], 0))
    line, image = padded[1] * channels, math.prod(padded) * channels
    offsets = Offsets(
        _grid((images, image), (positions[0], stride[0] * line), (positions[1], stride[1] * channels)),
        _grid((window[0], dilation[0] * line), (window[1], dilation[1] * channels), (channels, 1))
        + (origin[0] * line + origin[1] * channels),
        channels * (window[1] if dilation[1] == 1 else 1),
    )
    if padded == size:
        return _Windows(source, [], offsets, image)
    runs, run = (1, size[1] * channels) if spread[1] == 1 else (size[1], channels)
    launch = pad_images(lowering.target).launch(
        lowering.tasks(images * image / 2, images * padded[0]),
        source=source,
        result=(result := lowering.temporary(4 * images * image)),
        images=images,
        height=size[0],
        padded_height=padded[0],
        line_words=line,
        top=max(before[0], 0),
        spread=spread[0],
        left=max(before[1], 0) * channels,
        runs=runs,
        run=run,
        run_step=spread[1] * channels,
    )
    return _Windows(result, [launch], offsets, image)


def _is_plain(node: Node) -> bool:
    return bool(node.inputs[0].spec.dtype == "float32" and node.attributes["groups"] == 1)


class ConvolutionStep(SparseOrDense):
    """`conv2d` and its input's gradient. A pruned weight that the plan does not train is sparse."""

    kind = "convolution"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name == "conv2d_input_grad":  # the zeros between spread pixels are multiplied too
            return _is_plain(node) and math.prod(node.attributes["stride"]) <= 4
        return node.op.name == "conv2d" and _is_plain(node)

    def _is_constant(self) -> bool:
        return convolution_weight(self.node) is not None and self.node.inputs[1] not in self.mutable

    def layout(self, state: Mapping[Value, Storage]) -> Layout | None:
        weight = self.node.inputs[1]
        layout = sparse_layout(state[weight], 1) if self._is_constant() and weight in state else None
        # A short last group would run into the next place in the window.
        return layout if layout and state[weight].spec.shape[1] % layout.m == 0 else None

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source, weight), options = self.node.inputs, resolve(self.node.attributes, lowering.sizes)
        (images, *positions, columns), shape = (
            lowering.shape(one.spec.shape) for one in (self.result, weight)
        )
        if not (rows := images * math.prod(positions)) or not columns:
            return []
        order: tuple[int, ...] = (2, 3, 1, 0)
        if self.node.op.name == "conv2d":
            windows = _windows(lowering, source, positions, shape[2:], options)
        else:  # a convolution of the spread gradient, whose windows are read backwards
            order, before = (2, 3, 0, 1), options["padding"][::2]
            top, left = ((shape[2 + a] - 1) * options["dilation"][a] - before[a] for a in (0, 1))
            own = {**options, "stride": (1, 1), "padding": (top, 0, left, 0)}
            windows = _windows(lowering, source, positions, shape[2:], own, options["stride"])
            levels = windows.offsets.levels.reshape(math.prod(shape[2:]), shape[0])[::-1].ravel()
            windows = attrs.evolve(windows, offsets=Offsets(windows.offsets.rows, levels, shape[0]))

        right: Hashable
        if self._is_constant():
            right, launches = Constant(lowering.state[weight], order), []
        else:
            right = lowering.temporary(4 * math.prod(shape))
            launches = transposing(lowering, weight, right, shape, order)
        result, epilogue = self.destination(lowering)
        product = Product(
            left=windows.images,
            offsets=windows.offsets,
            right=right,
            result=result,
            epilogue=epilogue,
            rows=rows,
            depth=len(windows.offsets.levels),
            columns=columns,
        )
        return [*launches, *windows.launches, *self.multiply(lowering, product)]


class WeightGradientStep(Step):
    """The windows, transposed, times the gradient of the result."""

    kind = "convolution's weight gradient"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "conv2d_weight_grad" and _is_plain(node)

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source, grad), (result,) = self.node.inputs, self.node.outputs
        (images, *positions, _), (columns, channels, *window) = (
            lowering.shape(v.spec.shape) for v in (grad, result)
        )
        if not (size := (rows := channels * math.prod(window)) * columns):
            return []
        windows = _windows(lowering, source, positions, window, resolve(self.node.attributes, lowering.sizes))
        divisors = (count for count in range(min(images, 8), 65) if count and images % count == 0)
        stacks = next(divisors, 1) if size <= _SMALL_WEIGHT else 1
        depth = len(windows.offsets.rows) // stacks
        product = Product(
            left=windows.images,
            offsets=Offsets(windows.offsets.levels, windows.offsets.rows[:depth], 1),
            right=grad,
            result=(total := lowering.temporary(4 * stacks * size)),
            rows=rows,
            depth=depth,
            columns=columns,
            stacks=stacks,
            left_step=images // stacks * windows.image_size,
        )
        launches = [*windows.launches, dense_launch(lowering, product)]
        if stacks > 1:
            total = lowering.temporary(4 * size)
            launches.append(reducing(lowering, "sum", product.result, total, 1, stacks, size))
        return launches + transposing(lowering, total, result, (*window, channels, columns), (3, 2, 0, 1))
