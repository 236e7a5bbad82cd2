"""The rewrites that turn a program's nodes into a plan's. Each returns a new list of nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock._kernel.base.shapes import Requirement, same_spec, symbols_in
from oarlock._kernel.base.state import overriding, thread
from oarlock._kernel.ir.dispatch import decompose
from oarlock._kernel.ir.modes import tracing
from oarlock._kernel.ir.primitives import COPY, RESHAPE
from oarlock._kernel.ir.program import Node, Program, Value
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.ir.training import BY_MODE
from oarlock._kernel.plugins.backends import BUILT_IN

if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Mapping, Sequence

    from oarlock._kernel.plugins.backends import Device

LIBRARY_PASSES: list[Callable[[Program, Program, list[Node], Device], list[Node]]] = []
"""From the layers above. Each takes the source program, the plan's copy of it, the nodes and the device."""


def is_callback(node: Node) -> bool:
    """Whether `node` is a place where Python hooks fire."""
    return "callback" in node.op.traits


def is_constant(node: Node, constants: Container[Value] = ()) -> bool:
    """Whether `node` computes a scalar from sizes and other such scalars alone."""
    return (
        len(node.outputs) == 1
        and node.outputs[0].spec.shape == ()
        and "random" not in node.op.traits
        and not is_callback(node)
        and not node.dynamic_dims
        and all(value in constants for value in node.inputs)
    )


def renamed(node: Node, names: Mapping[Value, Value]) -> Node:
    if not any(value in names for value in node.inputs + node.outputs):
        return node
    inputs, outputs = (
        tuple(names.get(value, value) for value in side) for side in (node.inputs, node.outputs)
    )
    dynamic_dims = tuple((symbol, names.get(value, value), axis) for symbol, value, axis in node.dynamic_dims)
    return attrs.evolve(node, inputs=inputs, outputs=outputs, dynamic_dims=dynamic_dims)


def drop_idle_nodes(nodes: Sequence[Node], fetches: Sequence[Value]) -> tuple[list[Node], list[Value]]:
    """Remove the places for hooks that have none, and the choices between training and inference."""
    hooked = {node for node in nodes if is_callback(node) and node.attributes["site"].has_hooks()}
    kept: list[Node] = []
    replaced: dict[Value, Value] = {}
    for node in nodes:
        # Any hook may add a final hook, so once there are hooks, a backward always ends in a callback.
        needed = node in hooked or (hooked and node.op.name == "reduce_and_final_hooks")
        node = renamed(node, replaced)
        if node.op is not BY_MODE and (needed or not is_callback(node)):
            kept.append(node)
            continue
        for output, source in zip(node.outputs, node.inputs, strict=False):
            if dynamic_dims := tuple(
                found for found in node.dynamic_dims if found[1] is output
            ):  # a view finds the size
                attributes = {"shape": source.spec.shape}
                kept.append(
                    Node(RESHAPE, (source,), (output,), attributes, node.role, node.origin, (), dynamic_dims)
                )
            else:
                replaced[output] = source
    return kept, [replaced.get(value, value) for value in fetches]


def drop_unused(nodes: Sequence[Node], fetches: Iterable[Value]) -> list[Node]:
    """Keep what is fetched, what changes a variable or fires a hook, and what those need."""
    needed, kept = set(fetches), []
    data_sized = any(node.dynamic_dims for node in nodes)
    symbols = set(symbols_in(tuple(value.spec.shape for value in needed)))
    for node in reversed(nodes):
        gives_size = any(symbol in symbols for symbol, _, _ in node.dynamic_dims)
        if node.assigned or is_callback(node) or gives_size or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            if data_sized:
                shapes = tuple(value.spec.shape for value in node.inputs)
                symbols.update(symbols_in((node.attributes, node.requirements, shapes)))
            kept.append(node)
    return kept[::-1]


def copy_before_viewing_variables(nodes: Sequence[Node], scratch: Program) -> list[Node]:
    """A compiled plan updates variables in place, which a view of one must not see."""
    assigned = {node.assigned for node in nodes}
    result: list[Node] = []
    for node in nodes:
        if "view" in node.op.traits:
            copies = {
                value: attrs.evolve(scratch._append(COPY, [value], value.spec, {}), role=node.role)
                for value in node.inputs
                if value in assigned
            }
            result += copies.values()
            node = renamed(node, {value: copy.outputs[0] for value, copy in copies.items()})
        result.append(node)
    return result


def expand_composites(nodes: Sequence[Node], scratch: Program, device: Device) -> list[Node]:
    """Replace a composite op by its parts where it has no kernel, or where the parts can be compiled."""
    return [part for node in nodes for part in _expanded(node, scratch, device)]


def _expanded(node: Node, scratch: Program, device: Device) -> list[Node]:
    has_kernel = node.op.name in device.kernels
    is_replaced = node.op.name in device.added and node.op.name in BUILT_IN
    settled = has_kernel and (device.compiler is None or is_constant(node) or is_replaced)
    if node.op.decomposition is None or settled or "unrolled" in node.op.traits or is_compiled(node, device):
        return [node]
    parts = expand_composites(_parts_of(node, scratch), scratch, device)
    parts_compile = all(is_compiled(part, device) or is_constant(part) for part in parts)
    return parts if parts_compile or not has_kernel else [node]


def is_compiled(node: Node, device: Device) -> bool:
    """Whether the device's compiler takes `node`. Initialisers run once, and are not worth compiling."""
    if node.role == "initialize" or is_callback(node) or node.dynamic_dims or node.op.name in device.added:
        return False
    # Compilers take for granted that free sizes which meet are equal.
    return device.compiler is not None and not node.may_stretch and device.compiler.supports(node)


def _parts_of(node: Node, scratch: Program) -> list[Node]:
    with overriding(thread, free_sizes_broadcast=node.may_stretch):
        parts = recorded_instead(node, scratch, lambda inputs: decompose(node.op, inputs, node.attributes))
    assert parts is not None
    return parts


def recorded_instead(
    node: Node, scratch: Program, record: Callable[[list[Tensor]], Sequence[Tensor] | None]
) -> list[Node] | None:
    """The nodes that `record(inputs)` appends to `scratch`, taken out again to give `node`'s results."""
    start = len(scratch._nodes)
    names: dict[Value, Value] = {}
    requirements: list[Requirement] = []
    with tracing(scratch), overriding(thread, requirements=requirements, origin=node.origin, trace=None):
        results = record([Tensor._wrap(scratch._storage_for(value)) for value in node.inputs])
        made = {value for part in scratch._nodes[start:] for value in part.outputs}
        for result, output in zip(results or (), node.outputs, strict=results is not None):
            if not same_spec(result.spec, output.spec):
                raise TypeError(f"the decomposition of {node.op.name} gives {result.spec}, not {output.spec}")
            value = scratch._value_of(result)
            names[value if value in made and value not in names else scratch._value_of(COPY(result))] = output
    parts, scratch._nodes[start:] = scratch._nodes[start:], []
    for value in names:
        del scratch._values[value.name], scratch._tensors[value.name]
    if results is None:
        return None
    return [
        attrs.evolve(renamed(part, names), role=node.role, requirements=(*part.requirements, *requirements))
        for part in parts
    ]
