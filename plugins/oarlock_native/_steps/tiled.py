"""The steps for a weight that trains in split tiles: its three products, and the ways in and out."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from oarlock_native._gemm.config import GemmTypes, find_config
from oarlock_native._gemm.kept import kept_gradient_launches
from oarlock_native._gemm.operands import Gemm
from oarlock_native._gemm.sparse import SplitB, sparse_launches
from oarlock_native._gemm.windows import Padded, Range, forward_windows
from oarlock_native._kernels.windows import require_finite
from oarlock_native._lowering.formulas import prod
from oarlock_native._lowering.steps import Step
from oarlock_native._steps.loops import StepWithEpilogue
from oarlock_native._steps.movement import transposing
from oarlock_native._steps.tiled_ops import EXPAND, GATHER

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping

    from oarlock.extension.devices import Storage
    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._gemm.tiling import Tiling
    from oarlock_native._gemm.windows import Windows
    from oarlock_native._lowering.steps import Lowering

_FLOAT32 = np.dtype("float32")
_PRODUCTS = {
    "tiled.matmul": "product",
    "tiled.linear": "product",
    "tiled.conv2d": "convolution",
    "tiled.conv2d_input_grad": "convolution's input gradient",
}
_GRADIENTS = {"kept.matmul": "weight gradient", "kept.conv2d_weight_grad": "convolution's weight gradient"}


class TiledProductStep(StepWithEpilogue):
    """A convolution's input gradient has a stride of 1."""

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name in _PRODUCTS

    def label(self, state: Mapping[Value, Storage]) -> str:
        return f"sparse {self.node.attributes['tiling']} {_PRODUCTS[self.node.op.name]}"

    def launches(self, lowering: Lowering) -> list[Launch]:
        x, tiles, *bias = self.node.inputs
        tiling, used = self.node.attributes["tiling"], self.node.attributes["used"]
        config = find_config(lowering.target, GemmTypes(_FLOAT32, _FLOAT32, _FLOAT32))
        assert config is not None
        b, launches = SplitB(tiles, tiling.words), []
        if used is not tiling:
            b, launch = tiling.transposing(lowering, tiles, used)
            launches.append(launch)
        a: Hashable = x
        offsets = None
        if len(tiling.shape) > 2:
            padded, windows = self._windows(lowering, tiling)
            a, offsets = padded.buffer, windows.offsets
            launches += (*padded.launches, *windows.launches)
            if padded.launches and used is not tiling:  # those zeros, times an infinite weight, would be NaN
                check = require_finite(lowering.target)
                launches.append(check.launch(tiling.tasks(lowering), source=tiles, count=tiling.kept.size))
        c, epilogue = self.destination(lowering)
        gemm = Gemm(
            config=config,
            a=a,
            offsets=offsets,
            b=b,
            c=c,
            bias=next(iter(bias), None),
            epilogue=epilogue,
            M=prod(lowering.shape(self.result.spec.shape[:-1])),
            N=used.N,
            K=used.K,
        )
        return launches + sparse_launches(lowering, gemm, tiling.layout)

    def _windows(self, lowering: Lowering, tiling: Tiling) -> tuple[Padded, Windows]:
        size, options = lowering.shape(self.result.spec.shape)[1:3], lowering.attributes(self.node)
        if self.node.op.name == "tiled.conv2d":
            return forward_windows(lowering, self.node, size, tiling.shape[2:], options)
        axes = zip(options["padding"][::2], tiling.shape[2:], options["dilation"], strict=True)
        shifts = [Range(before, taps, -gap) for before, taps, gap in axes]
        starts = [one.start + (one.length - 1) * one.step for one in shifts]
        stops = [one.start + length for one, length in zip(shifts, size, strict=True)]
        padded = Padded.spanning(lowering, self.node.inputs[0], starts, stops)
        return padded, padded.windows(lowering, [Range(0, one, 1) for one in size], shifts)


class KeptGradientStep(Step):
    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name in _GRADIENTS

    def label(self, state: Mapping[Value, Storage]) -> str:
        return f"sparse {self.node.attributes['tiling']} {_GRADIENTS[self.node.op.name]}"

    def launches(self, lowering: Lowering) -> list[Launch]:
        inputs, tiling, result = self.node.inputs, self.node.attributes["tiling"], self.node.outputs[0]
        rows = lowering.shape(inputs[1].spec.shape[:-1])
        if len(tiling.shape) == 2:
            a, g = (inputs[axis] for axis in tiling.order)
            return kept_gradient_launches(lowering, tiling, a, g, result, rows[0])
        options = lowering.attributes(self.node)
        padded, windows = forward_windows(lowering, self.node, rows[1:], tiling.shape[2:], options)
        return [
            *padded.launches,
            *windows.launches,
            *kept_gradient_launches(
                lowering, tiling, padded.buffer, inputs[1], result, windows.M, windows.offsets
            ),
        ]


class RetilingStep(Step):
    """From tiles to the dense array, or back."""

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op in (EXPAND, GATHER)

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "unpacking" if self.node.op is EXPAND else "packing"

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source,), (result,), tiling = self.node.inputs, self.node.outputs, self.node.attributes["tiling"]
        tasks, order = tiling.tasks(lowering), tiling.order
        if self.node.op is GATHER and source.spec.shape != tiling.shape:
            return [tiling.gathering(tasks, source, result, is_one_line=True)]
        if order == (0, 1):
            return [(tiling.expanding if self.node.op is EXPAND else tiling.gathering)(tasks, source, result)]
        matrix = lowering.temporary(4 * math.prod(tiling.shape))
        if self.node.op is GATHER:
            arranging = transposing(lowering, source, matrix, tiling.shape, order, 4)
            return [*arranging, tiling.gathering(tasks, matrix, result)]
        back = [order.index(axis) for axis in range(len(order))]
        return [
            tiling.expanding(tasks, source, matrix),
            *transposing(lowering, matrix, result, tiling.arranged, back, 4),
        ]
