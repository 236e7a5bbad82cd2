"""A convolution as a GEMM: a row for each window, and a column for each output channel."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from oarlock.extension.sparsity import find_pattern
from oarlock_native._gemm.operands import FusedEnding, Gemm
from oarlock_native._gemm.windows import (
    for_few_channels,
    forward_windows,
    is_depthwise,
    is_grouped,
    is_supported,
    weight_layout,
    window_gemm,
)
from oarlock_native._kernels.depthwise import LARGEST_WINDOW, depthwise_convolution
from oarlock_native._lowering.formulas import Int, later, prod
from oarlock_native._runtime.memory import ceil_div
from oarlock_native._steps.gemm import GemmStep, takes_packed
from oarlock_native._steps.movement import transposing

if TYPE_CHECKING:
    from collections.abc import Collection, Hashable, Mapping

    from oarlock.extension.devices import Storage
    from oarlock.extension.programs import Node, Value
    from oarlock.extension.sparsity import NMPattern
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_WEIGHT_ORDER = (2, 3, 1, 0)


class ConvolutionStep(GemmStep):
    """A pruned weight that the plan does not train is sparse.

    Its groups must be whole, since a short last one would run into the next place in the window.
    """

    kind = "convolution"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name == "oarlock.packed_conv2d":
            options = node.attributes
            is_whole = options["groups"] == options["axis"] == 1 and options["shape"][1] % options["m"] == 0
            return is_whole and takes_packed(node) and is_supported(node)
        return node.op.name == "conv2d" and is_supported(node)

    def label(self, state: Mapping[Value, Storage]) -> str:
        if is_grouped(self.node):
            return "depthwise convolution" if is_depthwise(self.node) else "grouped convolution"
        return super().label(state)

    def weights(self) -> Collection[Value]:
        return () if is_grouped(self.node) else super().weights()

    def pattern_of_values(self, state: Mapping[Value, Storage]) -> NMPattern | None:
        weight = self.node.inputs[1]
        pattern = find_pattern(state[weight], 1) if self.has_constant_weight() and weight in state else None
        return pattern if pattern and weight.spec.shape[1] % pattern.m == 0 else None

    def launches(self, lowering: Lowering) -> list[Launch]:
        weight, options = self.node.inputs[1], lowering.attributes(self.node)
        launches: list[Launch] = []
        shape: tuple[Int, ...]
        b: Hashable
        if self.packed:
            shape, b = self.packed.shape, self.packed_b(_WEIGHT_ORDER)
        else:
            shape, b = weight_layout(lowering, weight, _WEIGHT_ORDER)
        if not (self.packed or self.has_constant_weight()):
            b = lowering.temporary(lowering.bytes_of(weight))
            launches += transposing(lowering, weight, b, shape, _WEIGHT_ORDER, weight.spec.dtype.itemsize)
        is_direct = is_depthwise(self.node) and all(
            isinstance(n, int) and n <= LARGEST_WINDOW for n in shape[2:]
        )
        takes_ending = is_direct or not (is_grouped(self.node) or self.is_sparse(lowering.state))
        ending = self.ending(may_narrow=not is_direct) if takes_ending else None
        c, epilogue = self.ended(lowering, ending)
        ending = ending or FusedEnding()
        if is_direct:
            return [*launches, self._depthwise(lowering, b, c, ending, epilogue)]

        *positions, _ = lowering.shape(self.result.spec.shape)
        is_narrow = isinstance(shape[0], int) and shape[0] <= lowering.target.lanes
        config = for_few_channels(self.config) if is_narrow else self.config
        gemm = functools.partial(
            Gemm, config=config, b=b, c=c, N=shape[0], bias=ending.bias, ending=ending, epilogue=epilogue
        )
        if (options["groups"], *shape[2:], *options["stride"], *options["padding"]) == (1,) * 5 + (0,) * 4:
            return launches + self.multiply(
                lowering, gemm(a=self.node.inputs[0], M=prod(positions), K=shape[1])
            )
        padded, windows = forward_windows(lowering, self.node, positions[1:], shape[2:], options)
        launches += (*padded.launches, *windows.launches)
        whole = gemm(a=padded.buffer, offsets=windows.offsets, M=windows.M, K=windows.K)
        if is_grouped(self.node):
            return [*launches, window_gemm(lowering, self.node, whole)]
        return launches + self.multiply(lowering, whole)

    def _depthwise(
        self,
        lowering: Lowering,
        weights: Hashable,
        result: Hashable,
        ending: FusedEnding,
        epilogue: Launch | None,
    ) -> Launch:
        (source, weight), options = self.node.inputs, lowering.attributes(self.node)
        images, height, width, _ = lowering.shape(source.spec.shape)
        _, down, across, channels = lowering.shape(self.result.spec.shape)
        (lines, taps), zeros = map(int, weight.spec.shape[2:]), np.zeros(options["groups"], "float32")
        pixels = later(_tile_pixels, across)
        kernel = depthwise_convolution(
            lowering.target, pixels, taps, options["stride"][1], options["dilation"][1], ending.ops
        )
        return kernel.launch(
            lowering.tasks(images * down * across * channels * (lines * taps + 8) / 16, images * down),
            source=source,
            weights=weights,
            bias=ending.bias or zeros,
            zeros=zeros,
            result=result,
            images=images,
            height=height,
            width=width,
            channels=channels,
            down=down,
            across=across,
            lines=lines,
            stride=options["stride"][0],
            gap=options["dilation"][0],
            top=options["padding"][0],
            left=options["padding"][2],
            epilogue=epilogue,
            **ending.arguments,
        )


def _tile_pixels(across: int) -> int:
    return ceil_div(across, ceil_div(across, 8) or 1)
