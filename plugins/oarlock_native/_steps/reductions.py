"""The step for a reduction that no other op is fused with."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock_native._kernels.chain import REDUCTIONS, Chain, Term
from oarlock_native._kernels.elementwise import by_rows
from oarlock_native._kernels.reduction import WIDEST_STRIP, reduce_columns
from oarlock_native._lowering import Step
from oarlock_native._memory import ceil_div, round_up

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from oarlock.extension import Node
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering

_NARROWEST_STRIP = 128  # less of a row than this is slow to read


def are_neighbours(axes: Sequence[int]) -> bool:
    return not axes or max(axes) - min(axes) == len(axes) - 1


class ReductionStep(Step):
    """A sum or maximum over neighbouring axes."""

    kind = "reduction"

    @staticmethod
    def supports(node: Node) -> bool:
        known = node.op.name in REDUCTIONS and node.inputs[0].spec.dtype == "float32"
        return known and are_neighbours(node.attributes["axes"])

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source,), (result,), name = self.node.inputs, self.node.outputs, self.node.op.name
        shape, axes = lowering.shape(source.spec.shape), self.node.attributes["axes"]
        start, stop = (axes[0], axes[-1] + 1) if axes else (0, 0)
        outer, length, inner = math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
        return [reducing(lowering, name, source, result, outer, length, inner)]


def reducing(
    lowering: Lowering, name: str, source: Hashable, result: Hashable, outer: int, length: int, inner: int
) -> Launch:
    """Along the middle axis of `[outer, length, inner]`. A task always runs, to decline an empty maximum."""
    cycles = outer * length * inner / 3
    if inner == 1:
        terms = Term(None, (), "float32", True), Term(name, (0,), "float32", False)
        arguments = {"operand0": source, "stride0_0": length, "result0": result}
        kernel = by_rows(lowering.target, Chain(terms, ((1, False),), 1))
        return kernel.launch(lowering.tasks(cycles, max(outer, 1)), rows=outer, width=length, **arguments)
    tasks = lowering.tasks(cycles, max(outer * ceil_div(inner, _NARROWEST_STRIP), 1))
    strip = min(round_up(ceil_div(inner * min(outer, tasks), tasks) or 1, 16), WIDEST_STRIP)
    sizes = {"outer": outer, "length": length, "inner": inner, "strip": strip}
    return reduce_columns(lowering.target, name).launch(tasks, source=source, result=result, **sizes)
