"""A segment as steps: the kernels and GEMMs to launch, in order."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import attrs

from oarlock.extension.devices import lifetimes
from oarlock.extension.ops import is_narrow
from oarlock_cuda._access import VIEWS
from oarlock_cuda._planning.gemm import GEMM_OPS, Gemm, as_gemm
from oarlock_cuda._planning.grouping import CHECKED, groups_of
from oarlock_cuda._planning.rewriting import Rewriter
from oarlock_cuda._rendering.loops import copy_kernel, loop_kernel
from oarlock_cuda._rendering.reductions import REDUCTIONS, reduction_kernel
from oarlock_cuda._rendering.scatters import SCATTERS, scatter_kernels
from oarlock_cuda._rendering.source import Context, Kernel

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.devices import Group, Segment
    from oarlock.extension.ops import Size
    from oarlock.extension.programs import Node, Value


class Weight(NamedTuple):
    """The variable that is a 16-bit GEMM's B, directly or through a cast, and which of its axes is K."""

    variable: Value
    axis: int


@attrs.frozen(eq=False)
class Step:
    group: Group
    kind: str
    kernels: tuple[Kernel, ...] = ()
    gemm: Gemm[Size] | None = None
    matrices: tuple[Value, ...] = ()  # the buffers of the GEMM's A, B and C
    weight: Weight | None = None  # if the GEMM may run as a sparse one


def _widened_values(nodes: Sequence[Node]) -> set[Value]:
    """The values that 16 bits hold exactly: casts from 16 bits, and their views, copies and zero padding."""
    found: set[Value] = set()
    for node in nodes:
        name = node.op.name
        moves = name in VIEWS or name == "copy" or (name == "unfold" and not node.attributes["fill"])
        if (name == "cast" and is_narrow(node.inputs[0].spec.dtype)) or (moves and node.inputs[0] in found):
            found.update(node.outputs)
    return found


class Schedule:
    """All that is known of a segment before its sizes are."""

    def __init__(self, segment: Segment) -> None:
        rewritten = Rewriter(segment)
        nodes, self.accesses = rewritten.nodes, rewritten.accesses
        self.segment, self.outputs = segment, [self.accesses[value] for value in rewritten.outputs]
        # In the program's order, so that each random op gets the seed that it would get eagerly.
        self.context = Context(
            self.accesses,
            draws=[node for node in segment.nodes if "random" in node.op.traits],
            checks=[node for node in nodes if node.op.name in CHECKED],
        )
        self._casts = {node.outputs[0]: node.inputs[0] for node in nodes if node.op.name == "cast"}
        self._widened = _widened_values(nodes)
        groups = groups_of(nodes, rewritten.outputs)
        self.steps = list(map(self._step, groups))
        owners = {view: access.buffer for view, access in self.accesses.items()}
        self.spans = lifetimes(groups, owners)
        self.variables = list(dict.fromkeys(v for node in nodes for v in node.inputs if v.kind == "state"))
        self.assigned = {node.assigned for node in nodes if node.assigned}

    def _step(self, group: Group) -> Step:
        node = group.nodes[0]
        if node.op.name in VIEWS:
            return Step(group, "view")
        if node.op.name in GEMM_OPS:
            operands, biases, (result,) = node.inputs[:2], node.inputs[2:], node.outputs
            a, b = (self.accesses[value] for value in operands)
            gemm = as_gemm(node, a, b, self._widened.issuperset(operands))
            fills = tuple(copy_kernel(bias, result, self.context) for bias in biases)
            return Step(group, "product", fills, gemm, (a.buffer, b.buffer, result), self._weight(node, gemm))
        if node.op.name in SCATTERS:
            return Step(group, "scatter", scatter_kernels(node, self.context))
        if any(one.op.name in REDUCTIONS for one in group.nodes):
            return Step(group, "reduction", (reduction_kernel(group, self.context),))
        return Step(group, "loop", (loop_kernel(group, self.context),))

    def _weight(self, node: Node, gemm: Gemm[Size]) -> Weight | None:
        variable = self._casts.get(node.inputs[1], node.inputs[1])
        is_fixed = variable.kind == "state" and variable not in self.segment.mutable
        if is_fixed and len(variable.spec.shape) == 2 and is_narrow(gemm.dtype) and gemm.batch == 1:
            return Weight(variable, int(node.attributes.get("transpose_y", False)))
        return None
