"""The steps that only move elements: views, transposes, and cutting and joining along an axis."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock.extension import resolve
from oarlock_native._commands import Inside
from oarlock_native._kernels.chain import ELEMENTS
from oarlock_native._kernels.transposition import move_elements, move_rows, move_squares
from oarlock_native._lowering import Step
from oarlock_native._memory import ceil_div

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from oarlock.extension import Node, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering

_FEW = 4  # along an axis this short, elements are moved one by one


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
        known = node.op.name == "transpose" and node.inputs[0].spec.dtype.name in ELEMENTS
        return known and bool(node.attributes["order"])

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source,), (result,) = self.node.inputs, self.node.outputs
        shape, order = lowering.shape(source.spec.shape), self.node.attributes["order"]
        return transposing(lowering, source, result, shape, order, source.spec.dtype.name)


def _steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def transposing(
    lowering: Lowering,
    source: Hashable,
    result: Hashable,
    shape: Sequence[int],
    order: Sequence[int],
    dtype: str = "float32",
) -> list[Launch]:
    if not math.prod(shape):
        return []
    # Axes that stay neighbours are one.
    heads = [axis for place, axis in enumerate(order) if not place or order[place - 1] != axis - 1]
    starts = sorted(heads)
    shape = [math.prod(shape[start:stop]) for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    order = [starts.index(axis) for axis in heads]

    source_steps = _steps(shape)
    result_steps = dict(zip(order, _steps([shape[axis] for axis in order]), strict=True))
    last, new_last = len(shape) - 1, order[-1]
    outer = [axis for axis in order if axis not in (last, new_last)]
    count = math.prod(shape[axis] for axis in outer)
    arguments = {"source_step": source_steps[new_last], "result_step": result_steps[last]}
    for number, axis in enumerate(outer):
        arguments[f"size{number}"] = shape[axis]
        arguments |= {f"source_step{number}": source_steps[axis], f"result_step{number}": result_steps[axis]}
    strips = ceil_div(shape[new_last], lowering.target.lanes)
    kernel, units = (move_rows, count) if last == new_last else (move_squares, count * strips)
    if last != new_last and min(shape[last], shape[new_last]) <= _FEW:
        kernel, units = move_elements, count
    arguments |= {"count": count, "length": shape[last], "lines": shape[new_last]}
    tasks = lowering.tasks(math.prod(shape) / 2, units)
    return [
        kernel(lowering.target, len(outer), dtype).launch(tasks, source=source, result=result, **arguments)
    ]


def is_in_words(value: Value) -> bool:
    """Whether the copying kernels, which move 32 bits at a time, can take it."""
    return value.spec.dtype.name in ("float32", "int32", "int64")


def words_from(lowering: Lowering, value: Value, axis: int) -> int:
    """The 32-bit words that a value's axes span, from `axis` on."""
    return math.prod(lowering.shape(value.spec.shape)[axis:]) * int(value.spec.dtype.itemsize) // 4


def copying(
    lowering: Lowering,
    whole: Hashable,
    part: Hashable,
    axes: Sequence[tuple[int, int]],
    length: int,
    *,
    gathers: bool,
) -> Launch:
    """Copy rows of `length` words from `whole` to `part`, or else back.

    In `part` they follow one another. `axes` have their number, and their step in `whole`.
    """
    sizes = [size for size, _ in axes]
    sides = [(whole, [step for _, step in axes]), (part, _steps([*sizes, length])[:-1])]
    arguments: dict[str, object] = {f"size{axis}": size for axis, size in enumerate(sizes)}
    for name, (buffer, steps) in zip(("source", "result"), sides if gathers else sides[::-1], strict=True):
        arguments |= {name: buffer} | {f"{name}_step{axis}": step for axis, step in enumerate(steps)}
    count, kernel = math.prod(sizes), move_rows(lowering.target, len(axes), "float32")
    return kernel.launch(lowering.tasks(count * length / 2, count), count=count, length=length, **arguments)


class CopyStep(Step):
    """`concat`, `split`, and a `slice` of neighbours."""

    kind = "copy"

    @staticmethod
    def supports(node: Node) -> bool:
        known = node.op.name in ("concat", "split") or (
            node.op.name == "slice" and node.attributes["step"] == 1
        )
        return known and is_in_words(node.inputs[0])

    def launches(self, lowering: Lowering) -> list[Launch]:
        node, joins = self.node, self.node.op.name == "concat"
        (whole,), parts = (node.outputs, node.inputs) if joins else (node.inputs, node.outputs)
        shape, options = lowering.shape(whole.spec.shape), resolve(node.attributes, lowering.sizes)
        axis = options["axis"] % len(shape)
        count, line = math.prod(shape[:axis]), words_from(lowering, whole, axis)
        first = slice(options.get("start"), None).indices(shape[axis])[0]
        offset, launches = first * words_from(lowering, whole, axis + 1), []
        for part in parts:
            length = words_from(lowering, part, axis)
            if offset + length > line:
                raise IndexError(f"{node} reaches past the end of {list(shape)}")
            if joins or part in self.group.outputs:
                inside = Inside(whole, 4 * offset)
                launches.append(copying(lowering, inside, part, [(count, line)], length, gathers=not joins))
            offset += length
        return launches
