"""Keeps the requantizing of integer sums with the GEMM that makes them, so that only bytes reach memory.

Elementwise ops sink into the loop of whatever reads them. A view of the levels, which costs nothing, stops
those that would leave a GEMM's epilogue for a reduction's loop or for a later GEMM's epilogue.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import attrs

from oarlock.extension.ops import find_op
from oarlock_native._kernels.chain import REDUCTIONS, SATURATE
from oarlock_native._steps.integer import INTEGER_KINDS

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.programs import Node, Value


def with_levels_stored(nodes: Sequence[Node]) -> Sequence[Node]:
    if not any(node.op.name == SATURATE for node in nodes):
        return nodes
    gemms: dict[Value, int] = {}  # for what an epilogue can compute: the place of its GEMM
    levels: dict[Value, set[Value]] = defaultdict(set)  # and the last levels on the way to it
    stored: set[Value] = set()
    for index, node in enumerate(nodes):
        read = [value for value in node.inputs if value in gemms]
        if node.op.name in INTEGER_KINDS:
            gemms[node.outputs[0]] = index
        elif node.op.name in REDUCTIONS:
            stored.update(*(levels[value] for value in read))
        elif read and "elementwise" in node.op.traits and node.outputs:
            (result,) = node.outputs
            gemms[result] = max(gemms[value] for value in read)
            for value in read:
                (levels[result] if gemms[value] == gemms[result] else stored).update(levels[value])
            if node.op.name == SATURATE:
                levels[result] = {result}
    return [one for node in nodes for one in (_behind_view(node) if stored & {*node.outputs} else [node])]


def _behind_view(node: Node) -> list[Node]:
    (result,) = node.outputs
    own, options = attrs.evolve(result, name=f"{result.name}'"), {"shape": result.spec.shape}
    view = attrs.evolve(node, op=find_op("reshape"), inputs=(own,), attributes=options)
    return [attrs.evolve(node, outputs=(own,)), view]
