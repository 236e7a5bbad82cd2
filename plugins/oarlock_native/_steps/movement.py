"""The steps that only move bytes: views, transposes, and cutting and joining along an axis."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._kernels.transposition import (
    INTERLEAVED,
    fill_zeros,
    interleave,
    move_elements,
    move_rows,
    move_squares,
)
from oarlock_native._lowering.commands import Inside
from oarlock_native._lowering.formulas import Int, later, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import ceil_div

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_FEW = 4  # along an axis this short, elements are moved one by one


def is_movable(value: Value) -> bool:
    """The kernels move any dtype. But float64 runs on NumPy, where a move may be a view."""
    return bool(value.spec.dtype != "float64")


def in_units(value: Value, elements: Int) -> tuple[Int, int]:
    """So many contiguous elements as units to copy, and a unit's bytes. Those of 4 suit every processor."""
    unit = min(value.spec.dtype.itemsize, 4)
    return elements * (value.spec.dtype.itemsize // unit), unit


class ViewStep(Step):
    """A reshape costs nothing: its result is its input's memory."""

    kind = "view"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "reshape"

    def launches(self, lowering: Lowering) -> list[Launch]:
        return []


class TransposeStep(Step):
    kind = "transposition"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "transpose" and is_movable(node.inputs[0]) and bool(node.attributes["order"])

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source,), (result,) = self.node.inputs, self.node.outputs
        shape, order = lowering.shape(source.spec.shape), self.node.attributes["order"]
        return transposing(lowering, source, result, shape, order, source.spec.dtype.itemsize)


def _strides(shape: Sequence[Int]) -> list[Int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def transposing(
    lowering: Lowering,
    source: Hashable,
    result: Hashable,
    shape: Sequence[Int],
    order: Sequence[int],
    itemsize: int,
) -> list[Launch]:
    # Axes that stay neighbours are one.
    heads = [axis for place, axis in enumerate(order) if not place or order[place - 1] != axis - 1]
    starts = sorted(heads)
    shape = [prod(shape[start:stop]) for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    order = [starts.index(axis) for axis in heads]

    source_strides = _strides(shape)
    result_strides = dict(zip(order, _strides([shape[axis] for axis in order]), strict=True))
    last, new_last = len(shape) - 1, order[-1]
    outer = [axis for axis in order if axis not in (last, new_last)]
    count = prod(shape[axis] for axis in outer)
    arguments = {"source": source, "source_stride": source_strides[new_last]}
    arguments |= {"result": result, "result_stride": result_strides[last]}
    arguments |= {"count": count, "length": shape[last], "lines": shape[new_last]}
    for number, axis in enumerate(outer):
        arguments[f"size{number}"] = shape[axis]
        arguments[f"source_stride{number}"] = source_strides[axis]
        arguments[f"result_stride{number}"] = result_strides[axis]
    kernels = [(move_rows, 1, count)]
    if order[-2:] == [last, new_last] and shape[new_last] in (2, 3, 4):
        tasks = lowering.tasks(prod(shape) / 2, count * ceil_div(shape[last], INTERLEAVED))
        return [interleave(lowering.target, len(outer), itemsize, shape[new_last]).launch(tasks, **arguments)]
    if last != new_last:
        is_short = later(min, shape[last], shape[new_last]) <= _FEW
        strips = ceil_div(shape[new_last], lowering.target.lanes)
        kernels = [(move_elements, is_short, count), (move_squares, 1 - is_short, count * strips)]
    return [
        kernel(lowering.target, len(outer), itemsize).launch(
            lowering.tasks(is_used * prod(shape) / 2, is_used * units), **arguments
        )
        for kernel, is_used, units in kernels
    ]


def copying(
    lowering: Lowering,
    whole: Hashable,
    part: Hashable,
    axes: Sequence[tuple[Int, Int]],
    length: Int,
    unit: int,
    *,
    gathers: bool,
) -> Launch:
    """Copy rows of `length` units of `unit` bytes from `whole` to `part`, or else back.

    In `part` they are contiguous. `axes` have their number, and their stride in `whole`.
    """
    sizes = [size for size, _ in axes]
    sides = [(whole, [stride for _, stride in axes]), (part, _strides([*sizes, length])[:-1])]
    arguments: dict[str, object] = {f"size{axis}": size for axis, size in enumerate(sizes)}
    for name, (buffer, strides) in zip(("source", "result"), sides if gathers else sides[::-1], strict=True):
        arguments |= {name: buffer} | {f"{name}_stride{axis}": stride for axis, stride in enumerate(strides)}
    count, kernel = prod(sizes), move_rows(lowering.target, len(axes), unit)
    return kernel.launch(lowering.tasks(count * length / 2, count), count=count, length=length, **arguments)


def _first_index(start: int | None, size: int, step: int = 1) -> int:
    return slice(start, None, step).indices(size)[0]


def _require_within(end: int, size: int, name: str) -> None:
    if end > size:
        raise IndexError(f"{name} reaches index {end} of an axis of {size}")


class CopyStep(Step):
    """`concat`, `split`, and a `slice` of neighbours."""

    kind = "copy"

    @staticmethod
    def supports(node: Node) -> bool:
        is_slice = node.op.name == "slice" and node.attributes["step"] == 1
        return (is_slice or node.op.name in ("concat", "split")) and is_movable(node.inputs[0])

    def launches(self, lowering: Lowering) -> list[Launch]:
        node, joins = self.node, self.node.op.name == "concat"
        (whole,), parts = (node.outputs, node.inputs) if joins else (node.inputs, node.outputs)
        shape, options = lowering.shape(whole.spec.shape), lowering.attributes(node)
        axis = options["axis"] % len(shape)
        inner, unit = in_units(whole, prod(shape[axis + 1 :]))
        axes, launches = [(prod(shape[:axis]), shape[axis] * inner)], []
        index = later(_first_index, options["start"], shape[axis]) if "start" in options else 0
        for part in parts:
            size = lowering.shape(part.spec.shape)[axis]
            if joins or part in self.group.outputs:
                inside = Inside(whole, index * inner * unit)
                launches.append(copying(lowering, inside, part, axes, size * inner, unit, gathers=not joins))
            index += size
        later(_require_within, index, shape[axis], node.op.name)
        return launches


class StridedSliceStep(Step):
    """A `slice` that skips or goes backwards, as a flip does, and `unslice`, the gradient of any slice."""

    kind = "strided copy"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name in ("slice", "unslice") and is_movable(node.inputs[0])

    def launches(self, lowering: Lowering) -> list[Launch]:
        gathers, options = self.node.op.name == "slice", lowering.attributes(self.node)
        whole, part = (*self.node.inputs, *self.node.outputs)[:: 1 if gathers else -1]
        shape, step = lowering.shape(whole.spec.shape), options["step"]
        axis = options["axis"] % len(shape)
        count, (inner, unit) = lowering.shape(part.spec.shape)[axis], in_units(whole, prod(shape[axis + 1 :]))
        first = later(_first_index, options["start"], shape[axis], step)
        later(_require_all_within, first, count, step, shape[axis])
        axes = [(prod(shape[:axis]), shape[axis] * inner), (count, step * inner)]
        axes, length = (axes[:1], count * inner) if step == 1 else (axes, inner)
        copy = copying(
            lowering, Inside(whole, first * inner * unit), part, axes, length, unit, gathers=gathers
        )
        if gathers:
            return [copy]
        total = prod(shape[: axis + 1]) * inner
        return [
            fill_zeros(lowering.target, unit).launch(
                lowering.tasks(total / 4, total), result=whole, count=total
            ),
            copy,
        ]


def _require_all_within(first: int, count: int, step: int, size: int) -> None:
    for index in (first, first + (count - 1) * step) if count else ():
        if not 0 <= index < size:
            raise IndexError(f"slice reaches index {index} of an axis of {size}")
