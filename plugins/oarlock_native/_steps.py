"""The steps other than products: fused loops, reductions, one-hot rows and views."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import attrs

from oarlock_native._kernels.elementwise import ELEMENTS, ELEMENTS_IN_A_SHARE, OPERATIONS, Chain, elementwise
from oarlock_native._kernels.one_hot import one_hot
from oarlock_native._kernels.reduction import STRIP, reduce_columns, reduce_rows
from oarlock_native._memory import ceil_div

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension import Group, Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering


class LoopStep:
    """Elementwise ops and assignments over one shape."""

    @staticmethod
    def supports(node: Node) -> bool:
        if (
            node.op.name == "cast"
            and node.inputs[0].spec.dtype.kind == "f"
            and node.outputs[0].spec.dtype.kind == "i"
        ):
            return False  # LLVM leaves the result undefined for NaN and for what does not fit
        known = node.op.name in OPERATIONS or node.op.name == "assign"
        return known and all(value.spec.dtype.name in ELEMENTS for value in node.inputs + node.outputs)

    def __init__(self, group: Group) -> None:
        assert group.shape is not None
        self.group = group
        self._operands = _read_from_memory(group)
        self._results = [
            *group.outputs,
            *dict.fromkeys(node.assigned for node in group.nodes if node.assigned),
        ]

        # Neighbouring axes merge where every operand either follows them both or is repeated along both.
        shape = group.shape
        padded = [(1,) * (len(shape) - len(value.spec.shape)) + value.spec.shape for value in self._operands]
        axes = [
            (tuple(own[axis] != 1 for own in padded), size) for axis, size in enumerate(shape) if size != 1
        ]
        merged = [
            (follows, tuple(size for _, size in run))
            for follows, run in itertools.groupby(axes, lambda a: a[0])
        ]
        self._axes = merged or [((False,) * len(padded), ())]

        numbers = {value: number for number, value in enumerate(self._operands)}
        operations = []
        for node in group.nodes:
            if node.assigned:
                numbers[node.assigned] = numbers[node.inputs[1]]
                continue
            (output,) = node.outputs
            operations.append(
                (node.op.name, tuple(numbers[value] for value in node.inputs), output.spec.dtype.name)
            )
            numbers[output] = len(self._operands) + len(operations) - 1
        self._chain = Chain(
            tuple(zip((value.spec.dtype.name for value in self._operands), self._axes[-1][0], strict=True)),
            tuple(operations),
            tuple((numbers[value], value.spec.dtype.name) for value in self._results),
            len(self._axes) - 1,
        )

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "fused loop"

    def launches(self, lowering: Lowering) -> list[Launch]:
        sizes = [math.prod(lowering.shape(run)) for _, run in self._axes]
        total = math.prod(sizes)
        arguments: dict[str, object] = {f"axis{axis}": size for axis, size in enumerate(sizes)}
        arguments |= {f"result{index}": value for index, value in enumerate(self._results)}
        for index, value in enumerate(self._operands):
            arguments[f"operand{index}"] = value
            stride = 1
            for axis in reversed(range(len(sizes))):
                follows = self._axes[axis][0][index]
                arguments[f"stride{index}_{axis}"] = stride if follows else 0
                stride *= sizes[axis] if follows else 1
        cycles = total * (len(self._operands) + len(self._results) + len(self._chain.operations) / 2) / 4
        tasks = lowering.tasks(cycles, ceil_div(total, ELEMENTS_IN_A_SHARE))
        return [
            elementwise(lowering.target, self._chain).launch(tasks, total=total, width=sizes[-1], **arguments)
        ]


def _read_from_memory(group: Group) -> list[Value]:
    """A group's inputs, less the variables that it only writes."""
    read: dict[Value, None] = {}
    known: set[Value] = set()
    for node in group.nodes:
        read.update(dict.fromkeys(v for v in node.inputs[bool(node.assigned) :] if v not in known))
        known.update(node.outputs or node.inputs[:1])
    return list(read)


@attrs.frozen
class ReductionStep:
    """A sum or maximum over neighbouring axes."""

    group: Group

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name not in ("sum", "max") or node.inputs[0].spec.dtype != "float32":
            return False
        axes = node.attributes["axes"]
        return not axes or axes[-1] - axes[0] == len(axes) - 1

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "reduction"

    def launches(self, lowering: Lowering) -> list[Launch]:
        (node,) = self.group.nodes
        shape, axes = lowering.shape(node.inputs[0].spec.shape), node.attributes["axes"] or (0,)
        start, stop = axes[0], axes[-1] + 1
        outer, length, inner = math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
        kernel = (reduce_rows if inner == 1 else reduce_columns)(lowering.target, node.op.name)
        tasks = lowering.tasks(outer * length * inner / 2, outer * ceil_div(inner, STRIP))
        return [
            kernel.launch(
                tasks, source=node.inputs[0], result=node.outputs[0], outer=outer, length=length, inner=inner
            )
        ]


@attrs.frozen
class OneHotStep:
    group: Group

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "one_hot" and node.inputs[0].spec.dtype.name in ELEMENTS

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "one-hot"

    def launches(self, lowering: Lowering) -> list[Launch]:
        (node,) = self.group.nodes
        (labels,), (result,) = node.inputs, node.outputs
        *leading, classes = lowering.shape(result.spec.shape)
        rows = math.prod(leading)
        kernel = one_hot(lowering.target, labels.spec.dtype.name)
        return [
            kernel.launch(
                lowering.tasks(rows * classes, rows), labels=labels, result=result, rows=rows, classes=classes
            )
        ]


@attrs.frozen
class ViewStep:
    """A reshape costs nothing: its result is its input's memory."""

    group: Group

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "reshape"

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "view"

    def launches(self, lowering: Lowering) -> list[Launch]:
        return []
