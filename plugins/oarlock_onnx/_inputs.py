"""A graph's inputs, and which of their free sizes are one and the same."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import attrs

from oarlock import static
from oarlock.extension.ops import Dim
from oarlock.extension.programs import resolve
from oarlock.static import InputSpec
from oarlock_onnx._files import dtype_of

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    import onnx

    from oarlock.extension.ops import Size
    from oarlock.extension.programs import Node

_PLACEHOLDERS = ("", "none", "null", "-1")


def input_spec(value: onnx.ValueInfoProto) -> InputSpec:
    shape = [
        size.dim_value if size.HasField("dim_value") else _name(size.dim_param)
        for size in value.type.tensor_type.shape.dim
    ]
    return InputSpec(shape, dtype_of(value.type.tensor_type.elem_type), value.name)


def _name(text: str) -> str | None:
    return None if text.strip("?* ").lower() in _PLACEHOLDERS else text


def untied(specs: list[InputSpec], graph: Callable[..., Any]) -> list[InputSpec]:
    """`specs`, in which axes share a name only if the graph brings their sizes together.

    Exporters call every first axis "batch", though one may count images and another captions.
    """
    names = {
        f"{spec.name}.{axis}": size
        for spec in specs
        for axis, size in enumerate(spec.shape)
        if isinstance(size, str)
    }
    if len(set(names.values())) == len(names):
        return specs
    apart = [[None if isinstance(size, str) else size for size in spec.shape] for spec in specs]
    with static.program_guard(program := static.Program(), static.Program()):
        try:
            graph(
                *(
                    static.data(str(one.name), shape, one.dtype)
                    for one, shape in zip(specs, apart, strict=True)
                )
            )
        except ValueError:  # its arithmetic on shapes needs them to be equal
            return specs

    groups = {symbol: {symbol} for symbol in names}
    for node in program.nodes:
        for symbols in _meetings(node, names):
            # A size that depends on the data belongs to no input.
            joined = set().union(*(groups[symbol] for symbol in symbols & names.keys()))
            groups.update(dict.fromkeys(joined, joined))
    chosen: dict[str, str] = {}
    for symbol, name in names.items():
        if symbol not in chosen:
            chosen.update(dict.fromkeys(groups[symbol], symbol if name in chosen.values() else name))
    return [
        attrs.evolve(
            one, shape=[chosen.get(f"{one.name}.{axis}", size) for axis, size in enumerate(one.shape)]
        )
        for one in specs
    ]


def _meetings(node: Node, names: dict[str, str]) -> Iterator[set[str]]:
    """The symbols with one name that a node holds against each other."""
    sides = [([one.first], [one.second]) for one in node.requirements]
    if node.op.name == "gather":  # as when a mask is read at positions that count along another input
        start, (table, *indices) = node.attributes["axis"], node.inputs
        counted = [size for index in indices for size in index.spec.shape]
        sides.append((list(table.spec.shape[start : start + len(indices)]), counted))
    for pair in sides:
        first, second = (_by_name(side, names) for side in pair)
        both = {name: first.get(name, set()) | second.get(name, set()) for name in (*first, *second)}
        if first.keys() == second.keys() or _are_equal_by_name(*pair, both):
            yield from both.values()


def _are_equal_by_name(first: list[Size], second: list[Size], symbols: dict[str, set[str]]) -> bool:
    """Tried with one number for each name, since `b * s // b` is not written as `s` is."""
    numbers = {one: 120 * count for count, alike in enumerate(symbols.values(), 7) for one in alike}
    try:
        return bool(resolve(tuple(first), numbers) == resolve(tuple(second), numbers))
    except (ValueError, ZeroDivisionError):
        return False


def _by_name(sizes: Iterable[Size], names: dict[str, str]) -> dict[str, set[str]]:
    found = defaultdict(set)
    for size in sizes:
        for symbol in size.symbols if isinstance(size, Dim) else ():
            found[names.get(symbol, symbol)].add(symbol)
    return found
