"""The steps for the integer products and convolutions of models that bring their own scales."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock_native._gemm.config import int8_config
from oarlock_native._gemm.int8 import Rows, tiled_launch
from oarlock_native._gemm.int8_weights import integer_panels
from oarlock_native._kernels.int8_gemm import EPILOGUE_COLUMNS
from oarlock_native._kernels.integer_gemm import (
    STAGE_START,
    WHOLE_TILE_ROWS,
    integer_gemm,
    method_for,
    pad_levels,
    whole_gemm,
)
from oarlock_native._lowering.formulas import Int, prod
from oarlock_native._runtime.memory import ceil_div, round_up
from oarlock_native._steps.loops import StepWithEpilogue

if TYPE_CHECKING:
    from collections.abc import Collection, Hashable, Mapping, Sequence

    from oarlock.extension.devices import Storage
    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

INTEGER_KINDS = {"quant.integer_matmul": "product", "quant.integer_conv2d": "convolution"}


class IntegerStep(StepWithEpilogue):
    """uint8 levels with one zero point, by a stored weight. The epilogue applies the scales."""

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name not in INTEGER_KINDS:
            return False
        (x, zero, weight, zeros), options = node.inputs, node.attributes
        sizes = (*options.get("stride", ()), *options.get("dilation", ()))
        is_plain = options["groups"] == 1 if "groups" in options else len(weight.spec.shape) == 2
        return (
            is_plain
            and x.spec.dtype == "uint8"
            and math.prod(zero.spec.shape) == 1
            and weight.kind == zeros.kind == "state"
            and 0 not in weight.spec.shape
            and all(isinstance(size, int) for size in sizes)
        )

    def label(self, state: Mapping[Value, Storage]) -> str:
        return f"dense int8 {INTEGER_KINDS[self.node.op.name]}"

    def weights(self) -> Collection[Value]:
        return self.node.inputs[2:4]

    def launches(self, lowering: Lowering) -> list[Launch]:
        node, target, config = self.node, lowering.target, int8_config(lowering.target, "dense")
        rows, launches = (_windows if "groups" in node.attributes else _rows)(lowering, node)
        b, N = integer_panels(lowering, node, config.layout), int(self.result.spec.shape[-1])
        # The extra vector keeps a tile's rows from sharing their sets in the cache.
        pitch = min(round_up(N, config.layout.vectors * target.lanes), EPILOGUE_COLUMNS) + target.lanes
        staged = self.staged(lowering, STAGE_START, pitch)
        c, epilogue = (0, staged) if staged else self.destination(lowering)
        method = method_for(target, config.layout, b.largest)
        launch, _ = tiled_launch(
            lowering,
            config,
            rows,
            [(b.panels, c, N, 0, 0)],
            lambda mr, fetches: integer_gemm(target, config.layout, mr, fetches, method, b.zeros is not None),
            {"zero": node.inputs[1], "zeros": b.zeros, "epilogue": epilogue, "then": None}
            | {"pitch": pitch if staged else 0},
        )
        return [*launches, launch]


def _padded(
    lowering: Lowering, node: Node, shape: Sequence[Int], padding: Sequence[Int]
) -> tuple[Hashable, list[Launch]]:
    """The input as images of `shape`, padded, with whole words for each pixel."""
    (images, height, width, channels), (top, bottom, left, right) = shape, padding
    if channels % 4 == 0 and all(isinstance(one, int) and not one for one in padding):
        return node.inputs[0], []
    lines, padded_width = images * (top + height + bottom), left + width + right
    result = lowering.temporary(size := lines * padded_width * round_up(channels, 4))
    launch = pad_levels(lowering.target, channels % 4).launch(
        lowering.tasks(size / (1 if channels % 4 else 16), lines),
        source=node.inputs[0],
        zero=node.inputs[1],
        result=result,
        images=images,
        height=height,
        width=width,
        channels=channels,
        top=top,
        left=left,
        padded_height=top + height + bottom,
        padded_width=padded_width,
    )
    return result, [launch]


def _rows(lowering: Lowering, node: Node) -> tuple[Rows, list[Launch]]:
    M = prod(lowering.shape(node.inputs[0].spec.shape[:-1]))
    K = int(node.inputs[2].spec.shape[node.attributes["transpose_y"]])
    a, launches = _padded(lowering, node, (M, 1, 1, K), (0, 0, 0, 0))
    return Rows(a, None, [1, 1, M], [0, 0, round_up(K, 4)], (), round_up(K, 4)), launches


def _windows(lowering: Lowering, node: Node) -> tuple[Rows, list[Launch]]:
    options, (_, channels, *window) = lowering.attributes(node), map(int, node.inputs[2].spec.shape)
    images, height, width, _ = lowering.shape(node.inputs[0].spec.shape)
    a, launches = _padded(lowering, node, (images, height, width, channels), options["padding"])
    top, bottom, left, right = options["padding"]
    (down, across), steps, gaps = [1, *window][-2:], options["stride"], options["dilation"]
    pixel, together = round_up(channels, 4), across if gaps[1] == 1 else 1  # the pixels that make one run
    line = (left + width + right) * pixel
    rows = Rows(
        a,
        None,
        grid=lowering.shape(node.outputs[0].spec.shape)[:3],
        a_strides=[(top + height + bottom) * line, steps[0] * line, steps[1] * pixel],
        parameters_strides=(),
        run_bytes=together * pixel,
        runs=[(down, gaps[0] * line), (across // together, gaps[1] * pixel)],
    )
    return rows, launches


class WholeMatmulStep(StepWithEpilogue):
    """Any other integer product, such as attention's."""

    kind = "exact product"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "quant.whole_matmul"

    def launches(self, lowering: Lowering) -> list[Launch]:
        a, b = self.node.inputs
        (*stack, M, N), K = lowering.shape(self.result.spec.shape), lowering.shape(a.spec.shape)[-1]
        (c, epilogue), batch = self.destination(lowering), prod(stack)
        tasks = lowering.tasks(batch * M * (K + 8) * N / 16, batch * ceil_div(M, WHOLE_TILE_ROWS))
        kernel = whole_gemm(lowering.target)
        return [kernel.launch(tasks, a=a, b=b, c=c, batch=batch, M=M, K=K, N=N, epilogue=epilogue)]
