"""The steps for a reduction that no other op is fused with, and for running sums."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from oarlock_native._kernels.chain import REDUCTIONS, Chain, Term
from oarlock_native._kernels.elementwise import by_rows
from oarlock_native._kernels.narrow import NARROW
from oarlock_native._kernels.reduction import WIDEST_STRIP, reduce_columns, running_sums
from oarlock_native._lowering.formulas import Int, largest, later, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import ceil_div, round_up

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from oarlock.extension.programs import Node
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_NARROWEST_STRIP = 128  # less of a row than this is slow to read


def are_neighbours(axes: Sequence[int]) -> bool:
    return not axes or max(axes) - min(axes) == len(axes) - 1


class ReductionStep(Step):
    """A sum or maximum with a pass for each run of neighbouring axes.

    Scheduling may leave its input in 16 bits.
    """

    kind = "reduction"

    @staticmethod
    def supports(node: Node) -> bool:
        known = node.op.name in REDUCTIONS and node.outputs[0].spec.dtype == "float32"
        return known and node.inputs[0].spec.dtype.name in ("float32", *NARROW)

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source,), (result,), name = self.node.inputs, self.node.outputs, self.node.op.name
        shape, axes = lowering.shape(source.spec.shape), self.node.attributes["axes"]
        starts, stops = ([axis for axis in axes if axis + side not in axes] or [0] for side in (-1, 1))
        launches, dtype = list["Launch"](), source.spec.dtype.name
        earlier: Hashable = source
        for start, last in zip(sorted(starts, reverse=True), sorted(stops, reverse=True), strict=True):
            stop = last + bool(axes)
            outer, length, inner = prod(shape[:start]), prod(shape[start:stop]), prod(shape[stop:])
            target = result if start == min(starts) else lowering.temporary(4 * outer * inner)
            launches += reducing(lowering, name, earlier, target, outer, length, inner, dtype)
            earlier, dtype, shape = target, "float32", (*shape[:start], inner)
        return launches


class RunningSumStep(Step):
    kind = "running sum"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "cumsum" and node.inputs[0].spec.dtype.name in ("float32", "int32", "int64")

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source,), (result,) = self.node.inputs, self.node.outputs
        shape = lowering.shape(source.spec.shape)
        axis = self.node.attributes["axis"] % len(shape)
        outer, inner = prod(shape[:axis]), prod(shape[axis + 1 :])
        kernel = running_sums(lowering.target, source.spec.dtype.name, inner == 1)
        sizes = {"outer": outer, "length": shape[axis], "inner": inner}
        return [kernel.launch(lowering.tasks(2 * prod(shape), outer), source=source, result=result, **sizes)]


def _strip(outer: int, inner: int, tasks: int) -> int:
    return min(round_up(ceil_div(inner * min(outer, tasks), tasks or 1) or 1, 16), WIDEST_STRIP)


def reducing(
    lowering: Lowering,
    name: str,
    source: Hashable,
    result: Hashable,
    outer: Int,
    length: Int,
    inner: Int,
    dtype: str = "float32",
) -> list[Launch]:
    """Along the middle axis of `[outer, length, inner]`. A task always runs, to decline an empty maximum."""
    cycles, along_rows = outer * length * inner / 3, later(operator.eq, inner, 1)
    terms = Term(None, (), dtype, True), Term(name, (0,), "float32", False)
    row_tasks = lowering.tasks(along_rows * cycles, along_rows * largest(outer, 1))
    strips = largest(outer * ceil_div(inner, _NARROWEST_STRIP), 1)
    tasks = lowering.tasks((1 - along_rows) * cycles, (1 - along_rows) * strips)
    sizes = {"outer": outer, "length": length, "inner": inner, "strip": later(_strip, outer, inner, tasks)}
    return [
        by_rows(lowering.target, Chain(terms, ((1, False),), 1)).launch(
            row_tasks, rows=outer, width=length, operand0=source, stride0_0=length, result0=result, then=None
        ),
        reduce_columns(lowering.target, name, dtype).launch(tasks, source=source, result=result, **sizes),
    ]
