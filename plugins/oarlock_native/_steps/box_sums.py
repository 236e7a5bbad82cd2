"""The step for average pooling's sums and their gradients, on images with their channels last."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._kernels.box_sums import box_sums
from oarlock_native._lowering.formulas import Int, largest
from oarlock_native._runtime.memory import ceil_div
from oarlock_native._steps.loops import StepWithEpilogue

if TYPE_CHECKING:
    from oarlock.extension.programs import Node
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

BOX_SUMS = ("oarlock.window_sums", "oarlock.window_sums_grad", "oarlock.bin_sums")
_LONGEST_SUM = 1 << 12  # in float32


class BoxSumsStep(StepWithEpilogue):
    kind = "average pooling"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name in BOX_SUMS and node.inputs[0].spec.dtype == "float32"

    def _boxes(self, lowering: Lowering, axis: int, size: Int, count: Int) -> tuple[Int, Int, Int, Int]:
        """The kernel's step, start, stop and divisor, for `count` boxes over `size` pixels."""
        if self.node.op.name == "oarlock.bin_sums":
            return size, 0, size + count - 1, largest(count, 1)
        options = lowering.attributes(self.node)
        window, stride, before = (
            options["window"][axis],
            options["stride"][axis],
            options["padding"][2 * axis],
        )
        if self.node.op.name == "oarlock.window_sums":
            return stride, -before, window - before, 1
        return 1, before - window + stride, before + stride, stride

    def launches(self, lowering: Lowering) -> list[Launch]:
        images, *sizes, channels = lowering.shape(self.node.inputs[0].spec.shape)
        _, down, across, _ = lowering.shape(self.result.spec.shape)
        result, epilogue = self.destination(lowering)
        arguments = {"source": self.node.inputs[0], "result": result, "epilogue": epilogue}
        arguments |= {"images": images, "down": down, "across": across, "channels": channels}
        area = 1
        for axis, (size, count) in enumerate(zip(sizes, (down, across), strict=True)):
            step, start, stop, divisor = self._boxes(lowering, axis, size, count)
            own = {"step": step, "start": start, "stop": stop, "divisor": divisor, "size": size}
            arguments |= {f"{name}{axis}": number for name, number in own.items()}
            area *= ceil_div(stop - start, divisor)
        tasks = lowering.tasks(
            images * down * across * (area * channels / 16 + channels / 4 + 20), images * down
        )
        return [box_sums(lowering.target, area > _LONGEST_SUM).launch(tasks, **arguments)]
