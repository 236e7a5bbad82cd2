"""The steps that follow integer positions. For one out of range, the backend's kernel raises its error."""

from __future__ import annotations

import itertools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from oarlock.extension.ops import Spec, find_op
from oarlock_native._kernels.elementwise import ELEMENTS_PER_UNIT, elementwise
from oarlock_native._kernels.indexing import (
    first_mentions,
    gather_rows,
    locate,
    one_hot,
    put_rows,
    scatter_rows,
)
from oarlock_native._kernels.windows import fill_grid
from oarlock_native._lowering.formulas import Int, largest, later, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import ceil_div
from oarlock_native._steps.loops import Loop, LoopStep
from oarlock_native._steps.movement import in_units, is_movable

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_INDEX_TYPES = ("int32", "int64")


def _around(shape: tuple[Int, ...], axis: int, count: int = 1) -> tuple[Int, Int]:
    """The sizes before and after the indexed axes. With nothing to copy, the positions are still checked."""
    outer = prod(shape[:axis])
    return largest(outer, 1), (outer > 0) * prod(shape[axis + count :])


class CountStep(Step):
    """`arange`, from which transformers make their positions and masks."""

    kind = "count"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "count"

    def launches(self, lowering: Lowering) -> list[Launch]:
        (result,) = self.node.outputs
        (size,) = lowering.shape(result.spec.shape)
        axes = {"count0": 1, "count1": 1, "count2": size, "step0": 0, "step1": 0, "step2": 1}
        return [fill_grid(lowering.target).launch(1, result=result, start=0, **axes)]


class OneHotStep(Step):
    kind = "one-hot"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "one_hot" and node.inputs[0].spec.dtype.name in _INDEX_TYPES

    def launches(self, lowering: Lowering) -> list[Launch]:
        (labels,), (result,) = self.node.inputs, self.node.outputs
        *leading, classes = lowering.shape(result.spec.shape)
        rows, kernel = prod(leading), one_hot(lowering.target, labels.spec.dtype.name)
        tasks = lowering.tasks(rows * classes, rows)
        return [kernel.launch(tasks, labels=labels, result=result, rows=rows, classes=classes)]


class _Positions(NamedTuple):
    """Positions along the indexed axes, taken as one, and the launches that find them."""

    dtype: str
    arguments: dict[str, Any]
    launches: list[Launch]


def _positions(lowering: Lowering, node: Node, indices: Sequence[Value], chosen: Value) -> _Positions:
    """`chosen` has the shape of the elements that `indices` pick from the node's first input."""
    axis, wraps, shape = node.attributes["axis"], node.attributes["wraps"], node.inputs[0].spec.shape
    lengths = lowering.shape(shape[axis : axis + len(indices)])
    rank = len(chosen.spec.shape) - len(shape) + len(indices)
    *outer, width = sizes = lowering.shape(chosen.spec.shape[axis : axis + rank]) or (1,)
    found = {"count": prod(sizes), "length": prod(lengths)}
    if len(indices) == 1:
        found |= {"indices": indices[0], "wrap": lengths[0] if wraps else 0}
        return _Positions(indices[0].spec.dtype.name, found, [])
    arguments: dict[str, Any] = {f"size{at}": size for at, size in enumerate(outer)}
    for n, (value, length) in enumerate(zip(indices, lengths, strict=True)):
        own = lowering.shape((1,) * (len(sizes) - len(value.spec.shape)) + value.spec.shape)
        arguments |= {f"indices{n}": value, f"length{n}": length}
        arguments |= {f"stride{n}_{at}": 0 if own[at] == 1 else prod(own[at + 1 :]) for at in range(len(own))}
    table = lowering.temporary(8 * prod(sizes))
    kernel = locate(lowering.target, tuple(one.spec.dtype.name for one in indices), len(outer), bool(wraps))
    tasks = lowering.tasks(4 * prod(sizes) * len(indices), prod(outer))
    launch = kernel.launch(tasks, result=table, rows=prod(outer), width=width, **arguments)
    return _Positions("int64", found | {"indices": table, "wrap": 0}, [launch])


def _are_positions(indices: Sequence[Value]) -> bool:
    return bool(indices) and all(value.spec.dtype.name in _INDEX_TYPES for value in indices)


class GatherStep(Step):
    """`gather`, as for an embedding."""

    kind = "gather"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "gather" and is_movable(node.inputs[0]) and _are_positions(node.inputs[1:])

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source, *indices), (result,), axis = (
            self.node.inputs,
            self.node.outputs,
            self.node.attributes["axis"],
        )
        positions = _positions(lowering, self.node, indices, result)
        outer, inner = _around(lowering.shape(source.spec.shape), axis, len(indices))
        (width, unit), count = in_units(source, inner), positions.arguments["count"]
        launch = gather_rows(lowering.target, positions.dtype, unit, width == 1).launch(
            lowering.tasks(outer * count * (width / 2 + 20), outer * count),
            source=source,
            result=result,
            outer=outer,
            width=width,
            **positions.arguments,
        )
        return [*positions.launches, launch]


def _chosen(node: Node) -> Value:
    """The updates of a scatter, in the shape of what its indices choose."""
    (table, updates, *indices), axis = node.inputs, node.attributes["axis"]
    by_axis = itertools.zip_longest(*(one.spec.shape[::-1] for one in indices), fillvalue=1)
    positions = [next((size for size in sizes if size != 1), 1) for sizes in by_axis][::-1]
    shape = (*table.spec.shape[:axis], *positions, *table.spec.shape[axis + len(indices) :])
    return (
        updates
        if shape == updates.spec.shape
        else attrs.evolve(updates, spec=Spec(shape, updates.spec.dtype))
    )


def _spreading(node: Node) -> Node:
    return attrs.evolve(node, op=find_op("broadcast_to"), inputs=node.inputs[1:2], outputs=(_chosen(node),))


class ScatterStep(Step):
    """`scatter`. Updates that broadcast are spread first."""

    kind = "scatter"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name != "scatter" or not _are_positions(node.inputs[2:]) or not is_movable(node.inputs[0]):
            return False
        return _chosen(node) is node.inputs[1] or LoopStep.supports(_spreading(node))

    def may_overwrite(self) -> tuple[Value, Value]:
        return self.node.outputs[0], self.node.inputs[0]

    def launches(self, lowering: Lowering) -> list[Launch]:
        node, (source, updates, *indices) = self.node, self.node.inputs
        positions = _positions(lowering, node, indices, chosen := _chosen(node))
        launches, count, length = (
            positions.launches,
            positions.arguments["count"],
            positions.arguments["length"],
        )
        values: Hashable = updates
        if chosen is not updates:
            spreading = _spreading(node)
            *_, arguments = (
                loop := Loop([spreading], spreading.outputs, chosen.spec.shape, False)
            ).arguments(lowering)
            arguments["result0"] = values = lowering.temporary(size := lowering.bytes_of(chosen))
            tasks = lowering.tasks(size / 8, ceil_div(size, 8 * ELEMENTS_PER_UNIT))
            launches.append(elementwise(lowering.target, loop.chain).launch(tasks, **arguments))
        outer, width = _around(lowering.shape(source.spec.shape), node.attributes["axis"], len(indices))
        adds = node.op.name == "scatter_add"
        width, unit = (width, source.spec.dtype.name) if adds else in_units(source, width)
        parts = later(_parts_of_a_table, outer, width, lowering.threads)
        launch = scatter_rows(lowering.target, positions.dtype, unit, width == 1).launch(
            lowering.tasks(outer * (count * (width / 2 + 10) + length * width / 4), outer * parts),
            source=source,
            updates=values,
            result=node.outputs[0],
            outer=outer,
            parts=parts,
            width=width,
            **positions.arguments,
        )
        return [*launches, launch]


class ScatterAddStep(ScatterStep):
    """`scatter_add`, as for an embedding's gradient."""

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            node.op.name == "scatter_add"
            and node.inputs[0].spec.dtype.name in ("float32", *_INDEX_TYPES)
            and _are_positions(node.inputs[2:])
        )


def _parts_of_a_table(tables: int, width: int, threads: int) -> int:
    """Each part's task reads all the positions, which only long rows make up for."""
    return ceil_div(threads, tables) if width >= 16 else 1


def _has_a_row_for_each_position(node: Node) -> bool:
    """Whether a node that writes rows has one index tensor, and nothing to broadcast."""
    if len(node.inputs) != 3:
        return False
    table, rows, indices = (value.spec for value in node.inputs)
    chosen = (*indices.shape, *table.shape[1:])
    # Two free sizes with different names may be equal, or one of them may be 1.
    return indices.dtype.name in _INDEX_TYPES and rows.shape == chosen


class AssignRowsStep(Step):
    kind = "row update"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            node.op.name == "assign_rows"
            and is_movable(node.inputs[0])
            and node.inputs[0] not in node.inputs[1:]
            and _has_a_row_for_each_position(node)
        )

    def launches(self, lowering: Lowering) -> list[Launch]:
        table, values, indices = self.node.inputs
        width, unit = in_units(table, prod(lowering.shape(table.spec.shape)[1:]))
        launch = put_rows(lowering.target, indices.spec.dtype.name, unit).launch(
            1,
            table=table,
            values=values,
            indices=indices,
            count=prod(lowering.shape(indices.spec.shape)),
            length=lowering.shape(table.spec.shape)[0],
            width=width,
            wrap=0,
        )
        return [launch]


class FirstMentionsStep(Step):
    kind = "hash table"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "first_mentions" and node.inputs[0].spec.dtype.name == "int64"

    def launches(self, lowering: Lowering) -> list[Launch]:
        (keys,), (result,) = self.node.inputs, self.node.outputs
        (count,) = lowering.shape(keys.spec.shape)
        bits = later(int.bit_length, count) + 1
        table, kernel = lowering.temporary(later(operator.lshift, 8, bits)), first_mentions(lowering.target)
        return [kernel.launch(1, keys=keys, result=result, table=table, count=count, bits=bits)]
