"""The step that reorders axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs

from oarlock_native._kernels.transposition import move_rows, move_squares
from oarlock_native._memory import ceil_div

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock.extension import Group, Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering


def _steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@attrs.frozen
class TransposeStep:
    group: Group

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            node.op.name == "transpose"
            and node.inputs[0].spec.dtype == "float32"
            and bool(node.attributes["order"])
        )

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "transposition"

    def launches(self, lowering: Lowering) -> list[Launch]:
        (node,) = self.group.nodes
        shape, order = lowering.shape(node.inputs[0].spec.shape), node.attributes["order"]
        if not math.prod(shape):
            return []
        source_steps = _steps(shape)
        result_steps = dict(zip(order, _steps([shape[axis] for axis in order]), strict=True))
        last, new_last = len(shape) - 1, order[-1]
        outer = [axis for axis in order if axis not in (last, new_last)]
        count = math.prod(shape[axis] for axis in outer)
        arguments = {"source_step": source_steps[new_last], "result_step": result_steps[last]}
        for number, axis in enumerate(outer):
            arguments[f"size{number}"] = shape[axis]
            arguments |= {
                f"source_step{number}": source_steps[axis],
                f"result_step{number}": result_steps[axis],
            }
        kernel, units = (
            (move_rows, count)
            if last == new_last
            else (move_squares, count * ceil_div(shape[new_last], lowering.target.lanes))
        )
        launch = kernel(lowering.target, len(outer)).launch(
            lowering.tasks(math.prod(shape) / 2, units),
            source=node.inputs[0],
            result=node.outputs[0],
            count=count,
            length=shape[last],
            lines=shape[new_last],
            **arguments,
        )
        return [launch]
