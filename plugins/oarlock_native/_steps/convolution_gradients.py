"""A convolution's two gradients, as GEMMs over windows."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock_native._gemm.operands import FusedEnding, Gemm, Offsets, Pairing, config_for
from oarlock_native._gemm.windows import (
    Padded,
    Range,
    forward_windows,
    is_depthwise,
    is_grouped,
    is_supported,
    window_gemm,
)
from oarlock_native._kernels.windows import require_finite
from oarlock_native._lowering.commands import Inside
from oarlock_native._lowering.formulas import Int, largest, later, later_fields, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import ceil_div
from oarlock_native._steps.loops import StepWithEpilogue
from oarlock_native._steps.movement import copying, transposing
from oarlock_native._steps.reductions import reducing

if TYPE_CHECKING:
    from collections.abc import Hashable

    from oarlock.extension.programs import Node
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_SMALL_WEIGHT = 1 << 16  # elements; too few to share among threads, which take parts of the batch instead


class _Phase(NamedTuple):
    """Along one axis: pixels a stride apart, the weight's taps that reach them, and from how far away."""

    pixels: Range
    taps: Range
    shifts: Range


def _taps(pixel: int, window: int, stride: int, dilation: int, before: int) -> Range:
    first = next((tap for tap in range(window) if (pixel + before - tap * dilation) % stride == 0), window)
    step = stride // math.gcd(stride, dilation)
    return Range(first, ceil_div(window - first, step), step)


def _phases(size: Int, window: Int, stride: int, dilation: int, before: Int) -> list[_Phase]:
    phases = []
    for pixel in range(stride):
        taps = later_fields(Range, _taps, pixel, window, stride, dilation, before)
        shift, step = (
            (pixel + before - taps.start * dilation) // stride,
            -dilation // math.gcd(stride, dilation),
        )
        pixels = Range(pixel, (size + (stride - 1 - pixel)) // stride, stride)
        phases.append(_Phase(pixels, taps, Range(shift, taps.length, step)))
    return phases


def _span(phases: list[_Phase]) -> tuple[Int, Int]:
    """From where, and up to where, they read the gradient. Shifts fall, and a phase may have none."""
    before = [
        (one.taps.length > 0) * -(one.shifts.start + (one.taps.length - 1) * one.shifts.step)
        for one in phases
    ]
    stops = [(one.taps.length > 0) * (one.pixels.length + one.shifts.start) for one in phases]
    return -largest(*before), largest(*stops)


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
        (grad, weight), options, config = (
            self.node.inputs,
            lowering.attributes(self.node),
            config_for(self.node),
        )
        assert config is not None
        images, *size, N = lowering.shape(self.result.spec.shape)
        shape, stride, itemsize = (
            lowering.shape(weight.spec.shape),
            options["stride"],
            weight.spec.dtype.itemsize,
        )
        phases = list(map(_phases, size, shape[2:], stride, options["dilation"], options["padding"][::2]))
        padded = Padded.spanning(lowering, grad, *zip(*map(_span, phases), strict=True))
        count, tap_size = prod(shape), shape[0] * shape[1]
        by_taps = lowering.temporary(itemsize * count)
        groups = options["groups"]
        is_parted = is_grouped(self.node) and not is_depthwise(self.node)  # a row of B has all the groups
        parted = (groups, shape[0] // groups, *shape[1:]) if is_parted else shape
        order = (3, 4, 1, 0, 2) if is_parted else (2, 3, 0, 1)
        launches = [*padded.launches, *transposing(lowering, weight, by_taps, parted, order, itemsize)]
        if padded.launches:  # those zeros, times an infinite weight, would be NaN
            tasks = lowering.tasks(count / 4, count)
            launches.append(require_finite(lowering.target).launch(tasks, source=by_taps, count=count))

        ending = None if is_grouped(self.node) else self.narrowing()
        result, epilogue = self.ended(lowering, ending)
        is_strided, b, c = math.prod(stride) > 1, by_taps, result
        if is_strided:
            b = lowering.temporary(by_taps.size)
            c = lowering.temporary(itemsize * images * prod(map(ceil_div, size, stride)) * N)
        for down, across in itertools.product(*phases):
            corners, shifts = (
                [Range(0, one.pixels.length, 1) for one in (down, across)],
                (down.shifts, across.shifts),
            )
            windows = padded.windows(lowering, corners, shifts, groups)
            sizes: dict[str, Any] = {
                "M": windows.M,
                "N": N,
                "K": windows.K,
                "ending": ending or FusedEnding(),
            }
            gemm = Gemm(
                config=config, a=padded.buffer, offsets=windows.offsets, b=b, c=c, epilogue=epilogue, **sizes
            )
            launches += windows.launches
            if is_strided:
                taps, axes = _part(by_taps, (1, *shape[2:], tap_size), down.taps, across.taps, itemsize)
                launches.append(copying(lowering, taps, b, axes, tap_size, itemsize, gathers=True))
            launches.append(window_gemm(lowering, self.node, gemm))
            if is_strided:
                pixels, axes = _part(result, (images, *size, N), down.pixels, across.pixels, itemsize)
                launches.append(copying(lowering, pixels, c, axes, N, itemsize, gathers=False))
        return launches


def _part(
    buffer: Hashable, shape: tuple[Int, ...], down: Range, across: Range, itemsize: int
) -> tuple[Inside, list[tuple[Int, Int]]]:
    """Where `images[:, down, across]` starts, and the size and stride of those three axes."""
    images, height, width, pixel = shape
    line = width * pixel
    axes = [(images, height * line), (down.length, down.step * line), (across.length, across.step * pixel)]
    return Inside(buffer, itemsize * (down.start * line + across.start * pixel)), axes


def _batch_parts(images: int, weight_size: int) -> int:
    divisors = (count for count in range(min(images, 8), 65) if count and images % count == 0)
    return next(divisors, 1) if weight_size <= _SMALL_WEIGHT else 1


class WeightGradientStep(Step):
    """The windows, transposed, times the gradient of the result."""

    kind = "convolution's weight gradient"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "conv2d_weight_grad" and is_supported(node)

    def launches(self, lowering: Lowering) -> list[Launch]:
        grad, result, config = self.node.inputs[1], self.node.outputs[0], config_for(self.node)
        assert config is not None
        images, *positions, _ = lowering.shape(grad.spec.shape)
        N, channels, *window = shape = lowering.shape(result.spec.shape)
        size, itemsize = prod(shape), result.spec.dtype.itemsize
        depth, options = config.dense.depth, lowering.attributes(self.node)
        pairs = Padded.in_pairs(lowering, self.node.inputs[0]) if depth > 1 else None
        padded, windows = forward_windows(lowering, self.node, positions, window, options, pairs)
        is_large = isinstance(size, int) and size > _SMALL_WEIGHT
        parts = 1 if is_large else later(_batch_parts, padded.shape[0], size)
        gemm = Gemm(
            config=config,
            a=padded.buffer,
            offsets=Offsets(windows.offsets.ks, windows.offsets.rows, 1),
            b=grad,
            pairing=Pairing(prod(positions), images * prod(positions)) if pairs else None,
            c=(total := lowering.temporary(itemsize * parts * size)),
            M=windows.K,
            N=N,
            K=windows.M // parts * depth,
            batch=parts,
            a_stride=prod(padded.shape) // parts * depth,
        )
        launches = [*padded.launches, *windows.launches, window_gemm(lowering, self.node, gemm)]
        if parts != 1:
            total = lowering.temporary(itemsize * size)
            launches += reducing(lowering, "sum", gemm.c, total, 1, parts, size)
        return launches + transposing(lowering, total, result, (*window, channels, N), (3, 2, 0, 1), itemsize)
