"""Look-ups: ops such as gather and unfold, which compute for each output element the address to read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock_cuda._access import slice_start
from oarlock_cuda._rendering.formulas import rounded
from oarlock_cuda._rendering.source import literal, register_type

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from oarlock.extension.ops import Size
    from oarlock.extension.programs import Node, Value
    from oarlock_cuda._access import Access
    from oarlock_cuda._rendering.source import Position

INDICES_IN_A_CHECK = 64


def _element_at(at: Position, access: Access, coordinates: Mapping[int, str]) -> str:
    """The element of `access` at this position, with `coordinates` in place of some of its own."""
    others = [0 if axis in coordinates else stride for axis, stride in enumerate(access.strides)]
    others = (others + [0] * len(at.shape))[: len(at.shape)]
    terms = (f"{one} * {at.source.size(access.strides[axis])}" for axis, one in coordinates.items())
    return at.source.element(access, " + ".join([at.offset(others), *terms]))


def _checked(node: Node, at: Position, which: int, given: str, size: Size) -> tuple[str, str]:
    """A bounds check: the wrapped index, and whether it is in range. A fault goes in the header."""
    source, limit = at.source, f"(int64){at.source.size(size)}"
    wrapped = f"{given} < 0 ? {given} + {limit} : {given}" if node.attributes.get("wraps") else given
    position = source.let("int64", wrapped)
    is_inside = source.let("bool", f"{position} >= 0 && {position} < {limit}")
    check = source.argument(1 + source.context.checks.index(node) * INDICES_IN_A_CHECK + which)
    source.line(f"if (!{is_inside}) report({source.header()}, {check}, {given});")
    return f"(I){position}", is_inside


def indexed(node: Node, at: Position, indices: Sequence[Value], after: int) -> tuple[list[str], str]:
    """What `indices` hold here, for the axes that they address, and whether all of it is in range."""
    sizes = node.inputs[0].spec.shape[node.attributes.get("axis", 0) :]
    found = [
        _checked(node, at, which, at.load(index, after), size)
        for which, (index, size) in enumerate(zip(indices, sizes, strict=False))
    ]
    return [position for position, _ in found], " && ".join(is_inside for _, is_inside in found)


def indexed_offset(at: Position, strides: Sequence[Size], axis: int, positions: Sequence[str]) -> str:
    """Into a tensor that has `positions` from `axis` on, and this position's other axes around them."""
    before, after = strides[:axis], strides[axis + len(positions) :]
    around = at.offset([*before, *[0] * (len(at.shape) - len(before) - len(after)), *after])
    chosen = zip(positions, strides[axis:], strict=False)
    return " + ".join([around, *(f"{one} * {at.source.size(stride)}" for one, stride in chosen)])


def _gather(node: Node, at: Position, x: Access, *_: Access) -> str:
    axis, indices = node.attributes["axis"], node.inputs[1:]
    positions, is_inside = indexed(node, at, indices, len(x.shape) - axis - len(indices))
    return f"{is_inside} ? {at.source.element(x, indexed_offset(at, x.strides, axis, positions))} : 0"


def _one_hot(node: Node, at: Position, labels: Access) -> str:
    label, _ = _checked(node, at, 0, at.load(node.inputs[0], 1), at.shape[-1])
    return f"{label} == {at.coordinate(len(at.shape) - 1)}"


def _concat(node: Node, at: Position, *parts: Access) -> str:
    axis = node.attributes["axis"] % len(at.shape)
    here, size, choices = at.coordinate(axis), at.source.size, []
    start: Size = 0
    for part in parts:
        element = _element_at(at, part, {axis: f"({here} - {size(start)})"})
        start += part.shape[axis]
        choices.append(f"{here} < {size(start)} ? {element} : ")
    return f"{''.join(choices)}0"


# Positions are unsigned, so that one before the start is also beyond the end.


def _unslice(node: Node, at: Position, x: Access) -> str:
    axis, step, size = node.attributes["axis"], node.attributes["step"], at.source.size
    here, start = at.coordinate(axis), size(slice_start(node.attributes, at.shape[axis]))
    distance = at.source.let("I", f"{here} - {start}" if step > 0 else f"{start} - {here}")
    steps = at.source.let("I", f"{distance} / {size(abs(step))}")
    is_taken = f"{distance} % {size(abs(step))} == 0 && {distance} < {size(x.shape[axis] * abs(step))}"
    return f"{is_taken} ? {_element_at(at, x, {axis: steps})} : 0"


def _geometry(node: Node, at: Position, side: int) -> list[str]:
    """The stride, the dilation and the leading padding, along the height (0) or the width (1)."""
    stride, dilation, padding = (node.attributes[name] for name in ("stride", "dilation", "padding"))
    return [at.source.size(one) for one in (stride[side], dilation[side], padding[2 * side])]


def _unfold(node: Node, at: Position, x: Access) -> str:
    source, pixel = at.source, {}
    for side in (0, 1):
        stride, dilation, padding = _geometry(node, at, side)
        tap, window = at.coordinate(2 + side), at.coordinate(4 + side)
        pixel[2 + side] = source.let("I", f"{window} * {stride} + {tap} * {dilation} - {padding}")
    is_inside = " && ".join(f"{one} < {source.size(x.shape[axis])}" for axis, one in pixel.items())
    fill = rounded(x.buffer.spec.dtype, literal(node.attributes["fill"], "double"))
    return f"{is_inside} ? {_element_at(at, x, pixel)} : {fill}"


def _fold(node: Node, at: Position, windows: Access) -> str:
    source, dtype, size = at.source, windows.buffer.spec.dtype, at.source.size
    total, pixel = source.variable(register_type(dtype), "0"), [at.coordinate(2), at.coordinate(3)]
    with (
        source.block(f"for (I tap0 = 0; tap0 < {size(windows.shape[2])}; ++tap0)"),
        source.block(f"for (I tap1 = 0; tap1 < {size(windows.shape[3])}; ++tap1)"),
    ):
        coordinates, conditions = {2: "tap0", 3: "tap1"}, []
        for side in (0, 1):
            stride, dilation, padding = _geometry(node, at, side)
            corner = source.let("I", f"{pixel[side]} + {padding} - tap{side} * {dilation}")
            coordinates[4 + side] = window = source.let("I", f"{corner} / {stride}")
            conditions += [f"{corner} % {stride} == 0", f"{window} < {size(windows.shape[4 + side])}"]
        source.line(f"if ({' && '.join(conditions)}) {total} += {_element_at(at, windows, coordinates)};")
    return rounded(dtype, total)


def random_expression(name: str, dtype: Any, bits: str, *bounds: str) -> str:
    """A random number of the op `name`."""
    return rounded(dtype, f"{name}<{register_type(dtype)}>({', '.join([bits, *bounds])})")


def _random(node: Node, at: Position) -> str:
    source, header = at.source, at.source.header()
    draw = source.argument(source.context.draws.index(node))
    seed = f"{node.attributes['own_seed']:d}ull" if "own_seed" in node.attributes else f"{header}->seed"
    bits = f"random_bits({seed}, {header}->first_draw + {draw}, {at.flat()})"
    bounds = (literal(node.attributes[name], "double") for name in ("low", "high") if name in node.attributes)
    return random_expression(node.op.name, node.outputs[0].spec.dtype, bits, *bounds)


def _random_words(node: Node, at: Position) -> str:
    header, draw = at.source.header(), at.source.argument(at.source.context.draws.index(node))
    element = at.offset(at.source.context.accesses[node.outputs[0]].aligned(len(at.shape)))
    return f"random_word({header}->seed, {header}->first_draw + {draw}, {element})"


def _hash_of_draws(node: Node, at: Position) -> str:
    return f"hash_words({', '.join(_random_words(one, at) for one in node.attributes['draws'])})"


LOOKUPS: dict[str, Callable[..., str]] = {
    "concat": _concat,
    "count": lambda node, at: at.flat(),
    "fold": _fold,
    "gather": _gather,
    "normal": _random,
    "oarlock.hash_of_draws": _hash_of_draws,
    "oarlock.random_words": _random_words,
    "one_hot": _one_hot,
    "unfold": _unfold,
    "uniform": _random,
    "unslice": _unslice,
}
