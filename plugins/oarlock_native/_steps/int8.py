"""The steps for the quantization plugin's products and convolutions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock.extension.devices import Group
from oarlock_native._gemm.config import int8_config
from oarlock_native._gemm.int8 import Rows, int8_launch
from oarlock_native._gemm.operands import FusedEnding
from oarlock_native._kernels.endings import BOUNDS
from oarlock_native._kernels.quantization import PARAMETER_BYTES, measure_lines, quantize_images
from oarlock_native._lowering.commands import Inside
from oarlock_native._lowering.formulas import Int, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import round_up
from oarlock_native._steps.integer import INTEGER_KINDS
from oarlock_native._steps.loops import StepWithEpilogue

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence

    from oarlock.extension.devices import Storage
    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._kernels.int8_layout import RowFormat
    from oarlock_native._lowering.steps import Lowering

_KINDS = {"quant.linear": "product", "quant.conv2d": "convolution"}
_PATTERNS = {"dense": "dense", "2:4": "sparse 2:4", "paired": "paired"}


def reads_rows(node: Node) -> bool:
    """Whether this is an int8 op with a scale for each row or pixel, and not for each image."""
    if node.op.name == "quant.conv2d":
        return bool(node.attributes["shape"][2:] == (1, 1) and node.attributes["padding"] == (0, 0, 0, 0))
    return node.op.name == "quant.linear"


def has_edited_weight(node: Node, mutable: frozenset[Value]) -> bool:
    """Whether this is an int8 op whose weight the plan assigns. Its panels cannot be laid out in mid-run."""
    return node.op.name in (*_KINDS, *INTEGER_KINDS) and not mutable.isdisjoint(node.inputs[2:4])


class Int8Step(StepWithEpilogue):
    """If it `reads_rows`, its input has been quantized already."""

    @staticmethod
    def supports(node: Node) -> bool:
        sizes = (*node.attributes.get("stride", ()), *node.attributes.get("dilation", ()))
        has_weight = node.op.name in _KINDS and all(one.kind == "state" for one in node.inputs[2:4])
        return has_weight and all(isinstance(size, int) for size in sizes)

    def label(self, state: Mapping[Value, Storage]) -> str:
        return f"{_PATTERNS[self.node.attributes['pattern']]} int8 {_KINDS[self.node.op.name]}"

    def weights(self) -> Collection[Value]:
        return self.node.inputs[2:4]

    def ending(self, *, may_narrow: bool = False) -> FusedEnding | None:
        """It has a bias already. And it must not decline a bound, since only the kernel reads its input."""
        found = super().ending()
        return found if found and not found.bias and set(found.ops).isdisjoint(BOUNDS) else None

    def may_overwrite(self) -> tuple[Value, Value] | None:
        residual = (ending := self.ending()) and ending.arguments.get("residual")
        return (self.group.outputs[0], residual) if residual else None

    def finishes_rows_of(self, value: Value) -> bool:
        return value in self.group.outputs and value.spec.shape == self.result.spec.shape

    def launches(self, lowering: Lowering) -> list[Launch]:
        return self.launches_then(lowering, None)[0]

    def launches_then(self, lowering: Lowering, then: Launch | None) -> tuple[list[Launch], Int]:
        rows, launches = (_rows if reads_rows(self.node) else _windows)(lowering, self.node)
        ending = self.ending()
        c, epilogue = (self.group.outputs[0], None) if ending else self.destination(lowering)
        launch, has_handed = int8_launch(lowering, rows, [(self.node, c)], epilogue, then, ending)
        return [*launches, launch], has_handed


class JointInt8Step(Step):
    """Products of one input, such as Q, K and V, as one GEMM."""

    def __init__(self, members: Sequence[Step]) -> None:
        nodes = tuple(member.node for member in members)
        inputs = tuple(dict.fromkeys(value for node in nodes for value in node.inputs))
        super().__init__(Group(nodes, inputs, tuple(node.outputs[0] for node in nodes)), members[0].mutable)
        self._members = members

    @staticmethod
    def supports(node: Node) -> bool:
        return False

    def label(self, state: Mapping[Value, Storage]) -> str:
        return self._members[0].label(state)

    def weights(self) -> Collection[Value]:
        return [value for member in self._members for value in member.weights()]

    def launches(self, lowering: Lowering) -> list[Launch]:
        products = [(node, node.outputs[0]) for node in self.group.nodes]
        return [int8_launch(lowering, _rows(lowering, self.node)[0], products)[0]]


def _format(lowering: Lowering, node: Node) -> tuple[RowFormat, int]:
    """That of its input, and the bytes of a row's or a pixel's levels."""
    form = int8_config(lowering.target, node.attributes["pattern"]).layout.rows
    return form, round_up(int(node.inputs[1].spec.shape[0]), form.depth) * form.spread


def _rows(lowering: Lowering, node: Node) -> tuple[Rows, list[Launch]]:
    a, (*positions, _) = node.inputs[0], lowering.shape(node.outputs[0].spec.shape)
    *leading, stride = lowering.shape(a.spec.shape)
    grid, strides = [1, 1, prod(positions)], [0, 0, stride]
    if (steps := node.attributes.get("stride", (1, 1))) != (1, 1):
        line = leading[2] * stride
        grid, strides = positions, [leading[1] * line, steps[0] * line, steps[1] * stride]
    return Rows(
        a, Inside(a, stride - PARAMETER_BYTES), grid, strides, strides, _format(lowering, node)[1]
    ), []


def _windows(lowering: Lowering, node: Node) -> tuple[Rows, list[Launch]]:
    (x, smoothing), options, target = node.inputs[:2], lowering.attributes(node), lowering.target
    (images, height, width, K), (form, pixel) = lowering.shape(x.spec.shape), _format(lowering, node)
    top, bottom, left, right = options["padding"]
    padded_height, padded_width = top + height + bottom, left + width + right
    line, work = padded_width * pixel, images * height * width * (K / 6 + 4)
    a, parameters = (
        lowering.temporary(images * padded_height * line),
        lowering.temporary(images * PARAMETER_BYTES),
    )
    common = {"source": x, "smoothing": smoothing, "K": K, "width": width}
    common["reaches"] = lowering.temporary(8 * images * height)
    launches = [
        measure_lines(target).launch(lowering.tasks(work, images * height), lines=images * height, **common),
        quantize_images(target, form).launch(
            lowering.tasks(work, images * padded_height),
            result=a,
            parameters=parameters,
            images=images,
            height=height,
            padded_height=padded_height,
            padded_width=padded_width,
            top=top,
            left=left,
            stride=pixel,
            **common,
        ),
    ]
    (down, across), steps, gaps = options["shape"][2:], options["stride"], options["dilation"]
    together = across if gaps[1] == 1 else 1  # the pixels that make one run
    rows = Rows(
        a,
        parameters,
        grid=lowering.shape(node.outputs[0].spec.shape)[:3],
        a_strides=[padded_height * line, steps[0] * line, steps[1] * pixel],
        parameters_strides=[PARAMETER_BYTES, 0, 0],
        run_bytes=together * pixel,
        runs=[(down, gaps[0] * line), (across // together, gaps[1] * pixel)],
    )
    return rows, launches
