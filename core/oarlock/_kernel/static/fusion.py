"""Grouping elementwise ops into single loops. Every plan compiler can start from these groups."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from oarlock._kernel.shapes import Shape
    from oarlock._kernel.static.program import Node, Value

_MOST_NODES = 64  # bounds the time that one kernel takes to compile


@attrs.frozen(eq=False)
class Group:
    """One node, or elementwise nodes over one shape. Only `outputs` and assigned variables need memory."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def shape(self) -> Shape | None:
        """What an elementwise group loops over; `None` for any other."""
        return _loop_shape(self.nodes[-1])


def _loop_shape(node: Node) -> Shape | None:
    if "elementwise" not in node.op.traits:
        return None
    return (node.assigned or node.outputs[0]).spec.shape


def group_nodes(runs: Sequence[Sequence[Node]], results: Collection[Value]) -> list[Group]:
    """A group for each run of nodes, where `results` are the values needed after the last."""
    needed, groups = set(results), []
    for run in reversed(runs):
        made = dict.fromkeys(value for node in run for value in node.outputs)
        inputs = dict.fromkeys(value for node in run for value in node.inputs if value not in made)
        groups.append(Group(tuple(run), tuple(inputs), tuple(value for value in made if value in needed)))
        needed.update(inputs)
    return groups[::-1]


def fuse_elementwise(nodes: Sequence[Node], results: Collection[Value]) -> list[Group]:
    """Reorder `nodes` into groups that compute the same.

    A group sinks into the first node that must follow it, if that loops over the same shape. Nothing in
    between depends on it, so this is always safe, and it gathers chains and trees alike.
    """
    followers = _followers(nodes)
    members = {index: [index] for index in range(len(nodes))}
    for index, node in enumerate(nodes):
        shape = _loop_shape(node)
        later = [other for member in members[index] for other in followers[member] if other > index]
        if shape is not None and later:
            target = min(later)
            if (
                _loop_shape(nodes[target]) == shape
                and len(members[index]) + len(members[target]) <= _MOST_NODES
            ):
                members[target] += members.pop(index)
    return group_nodes([[nodes[index] for index in sorted(run)] for run in members.values()], results)


def _followers(nodes: Sequence[Node]) -> dict[int, list[int]]:
    """For each node, those that use its result or that write to a variable it has read."""
    followers: dict[int, list[int]] = defaultdict(list)
    writer: dict[Value, int] = {}
    readers: dict[Value, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for value in node.inputs:
            if value in writer:
                followers[writer[value]].append(index)
            readers[value].append(index)
        if node.assigned:
            for reader in readers.pop(node.assigned):
                followers[reader].append(index)
            writer[node.assigned] = index
        writer.update(dict.fromkeys(node.outputs, index))
    return followers
