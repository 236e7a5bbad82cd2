"""A convolution's two gradients, as products of windows."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock.extension import resolve
from oarlock_native._commands import Inside
from oarlock_native._kernels.windows import require_finite
from oarlock_native._lowering import Step
from oarlock_native._memory import ceil_div
from oarlock_native._products.operands import Offsets, Product
from oarlock_native._products.windows import (
    Padded,
    forward_windows,
    is_depthwise,
    is_supported,
    window_product,
)
from oarlock_native._steps.loops import StepWithEpilogue
from oarlock_native._steps.movement import copying, transposing
from oarlock_native._steps.reductions import reducing

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from oarlock.extension import Node
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering

_SMALL_WEIGHT = 1 << 16  # elements; too few to share among threads, which take parts of the batch instead


class _Phase(NamedTuple):
    """Along one axis: pixels a stride apart, the weight's taps that reach them, and from how far away."""

    pixels: range
    taps: range
    shifts: range


def _phases(size: int, window: int, axis: int, options: Mapping[str, Any]) -> Iterator[_Phase]:
    stride, dilation, before = (
        options["stride"][axis],
        options["dilation"][axis],
        options["padding"][2 * axis],
    )
    common = math.gcd(stride, dilation)
    for pixel in range(min(stride, size)):
        first = next(
            (tap for tap in range(window) if (pixel + before - tap * dilation) % stride == 0), window
        )
        taps = range(first, window, stride // common)
        shift, step = (pixel + before - first * dilation) // stride, -dilation // common
        yield _Phase(range(pixel, size, stride), taps, range(shift, shift + len(taps) * step, step))


class InputGradientStep(StepWithEpilogue):
    """A convolution of the gradient for each phase of the stride, so that no tap is wasted."""

    kind = "convolution's input gradient"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "conv2d_input_grad" and is_supported(node)

    @staticmethod
    def takes_epilogue(node: Node) -> bool:
        return math.prod(node.attributes["stride"]) == 1

    def launches(self, lowering: Lowering) -> list[Launch]:
        (grad, weight), options = self.node.inputs, resolve(self.node.attributes, lowering.sizes)
        images, *size, columns = lowering.shape(self.result.spec.shape)
        if not images * math.prod(size) * columns:
            return []
        shape, stride = lowering.shape(weight.spec.shape), options["stride"]
        phases = [list(_phases(size[axis], shape[2 + axis], axis, options)) for axis in (0, 1)]
        starts = [min((shift for one in own for shift in one.shifts), default=0) for own in phases]
        stops = [max((len(one.pixels) + s for one in own for s in one.shifts), default=0) for own in phases]
        padded = Padded.spanning(lowering, grad, starts, stops)
        count, tap_size = math.prod(shape), shape[0] * shape[1]
        by_taps = lowering.temporary(4 * count)
        launches = [*padded.launches, *transposing(lowering, weight, by_taps, shape, (2, 3, 0, 1))]
        if padded.launches:  # those zeros, times an infinite weight, would be NaN
            tasks = lowering.tasks(count / 4, count)
            launches.append(require_finite(lowering.target).launch(tasks, source=by_taps, count=count))

        result, epilogue = self.destination(lowering)
        is_strided, own_taps, own_pixels = math.prod(stride) > 1, by_taps, result
        if is_strided:
            own_taps = lowering.temporary(by_taps.size)
            own_pixels = lowering.temporary(4 * images * math.prod(map(ceil_div, size, stride)) * columns)
        for down, across in itertools.product(*phases):
            corners = range(len(down.pixels)), range(len(across.pixels))
            offsets = padded.windows(corners, (down.shifts, across.shifts), depthwise=is_depthwise(self.node))
            product = Product(
                left=padded.buffer,
                offsets=offsets,
                right=own_taps,
                result=own_pixels,
                epilogue=epilogue,
                rows=len(offsets.rows),
                depth=len(offsets.levels),
                columns=columns,
            )
            own = [window_product(lowering, self.node, product)]
            if is_strided:
                start, axes = _part((1, *shape[2:], tap_size), down.taps, across.taps)
                own.insert(
                    0, copying(lowering, Inside(by_taps, start), own_taps, axes, tap_size, gathers=True)
                )
                start, axes = _part((images, *size, columns), down.pixels, across.pixels)
                own.append(copying(lowering, Inside(result, start), own_pixels, axes, columns, gathers=False))
            launches += own
        return launches


def _part(shape: tuple[int, ...], down: range, across: range) -> tuple[int, list[tuple[int, int]]]:
    """The byte at which `images[:, down, across]` starts, and the size and step of those three axes."""
    images, height, breadth, pixel = shape
    line = breadth * pixel
    axes = [(images, height * line), (len(down), down.step * line), (len(across), across.step * pixel)]
    return 4 * (down.start * line + across.start * pixel), axes


class WeightGradientStep(Step):
    """The windows, transposed, times the gradient of the result."""

    kind = "convolution's weight gradient"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "conv2d_weight_grad" and is_supported(node)

    def launches(self, lowering: Lowering) -> list[Launch]:
        grad, result = self.node.inputs[1], self.node.outputs[0]
        images, *positions, _ = lowering.shape(grad.spec.shape)
        columns, channels, *window = lowering.shape(result.spec.shape)
        if not (size := (rows := channels * math.prod(window)) * columns):
            return []
        options = resolve(self.node.attributes, lowering.sizes)
        padded, offsets = forward_windows(lowering, self.node, positions, window, options)
        divisors = (count for count in range(min(images, 8), 65) if count and images % count == 0)
        stacks = next(divisors, 1) if size <= _SMALL_WEIGHT else 1
        depth = len(offsets.rows) // stacks
        product = Product(
            left=padded.buffer,
            offsets=Offsets(offsets.levels, offsets.rows[:depth], 1),
            right=grad,
            result=(total := lowering.temporary(4 * stacks * size)),
            rows=rows,
            depth=depth,
            columns=columns,
            stacks=stacks,
            left_step=math.prod(padded.shape) // stacks,
        )
        launches = [*padded.launches, window_product(lowering, self.node, product)]
        if stacks > 1:
            total = lowering.temporary(4 * size)
            launches.append(reducing(lowering, "sum", product.result, total, 1, stacks, size))
        return launches + transposing(lowering, total, result, (*window, channels, columns), (3, 2, 0, 1))
