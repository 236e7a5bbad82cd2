"""Which variables a segment keeps under a mask. The ops alone say so, whoever has recorded them.

Such a variable ends as `where(mask, values, 0)`, so if it starts with zeros outside the mask, it keeps them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from oarlock.extension.programs import ASSIGN
from oarlock_native._codegen import targets
from oarlock_native._gemm.choice import pays_in_training
from oarlock_native._kernels.pairs import has_dot

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock.extension.devices import Segment
    from oarlock.extension.programs import Node, Value

CONVOLUTION_ORDER = (2, 3, 1, 0)
FLOATS = ("float32", "float16", "bfloat16")


class Masked(NamedTuple):
    """
    Attributes:
        variables: A weight, and what its optimizer keeps for each element.
        orders: The orders of its axes in which the mask may have a pattern, the likelier first.
        exact: The nodes' inputs that are zero outside the mask. Within its update, a variable is not.
        zeros: The constants that are taken for 0. Only binding tells their values.
    """

    mask: Value
    variables: tuple[Value, ...]
    orders: tuple[tuple[int, ...], ...]
    exact: frozenset[tuple[Node, Value]]
    zeros: frozenset[Value]


class _Zeros(NamedTuple):
    """A value is zero wherever all of `sources` are: masks, and variables as the segment finds them."""

    sources: frozenset[Value]
    unless: Value | None = None  # a scalar condition, as in a step that is skipped after an overflow


def runs_in_float32(node: Node) -> bool:
    """Whether this product does. A dense one on bfloat16 dot products beats a sparse one in float32."""
    dtype = node.inputs[0].spec.dtype.name
    return dtype in ("float32", "float16") or (dtype == "bfloat16" and not has_dot(targets.host()))


def weight_order(node: Node) -> tuple[int, ...] | None:
    """If tiles could serve as the second input: the order of its axes in which it is `[K, N]`."""
    name = node.op.name
    order: tuple[int, ...]
    if (
        name in ("matmul", "linear")
        and len(node.inputs[1].spec.shape) == 2
        and not node.attributes.get("transpose_x")
    ):
        order = (1, 0) if node.attributes.get("transpose_y") else (0, 1)
    elif name == "conv2d" and node.attributes["groups"] == 1:
        order = CONVOLUTION_ORDER
    elif (
        name == "conv2d_input_grad" and node.attributes["groups"] == math.prod(node.attributes["stride"]) == 1
    ):
        order = (2, 3, 0, 1)
    else:
        return None
    return order if runs_in_float32(node) else None


def is_weight_gradient(node: Node) -> bool:
    """Whether it has the form of one that can be computed at the kept positions."""
    if node.op.name == "matmul":
        is_flat = all(len(value.spec.shape) == 2 for value in node.inputs)
        fits = is_flat and node.attributes.get("transpose_x") and not node.attributes.get("transpose_y")
    else:
        fits = node.op.name == "conv2d_weight_grad" and node.attributes["groups"] == 1
    return bool(fits) and runs_in_float32(node)


def _keeps_zeros(node: Node) -> bool:
    return node.op.name in ("cast", "copy") and all(
        value.spec.dtype.name in FLOATS for value in node.inputs + node.outputs
    )


def origins(nodes: Sequence[Node]) -> dict[Value, Value]:
    """For each cast or copy of a variable, that variable."""
    found: dict[Value, Value] = {}
    for node in nodes:
        if _keeps_zeros(node) and (source := found.get(node.inputs[0], node.inputs[0])).kind == "state":
            found[node.outputs[0]] = source
    return found


def _chosen(condition: Value, if_true: _Zeros | None, if_false: _Zeros | None) -> _Zeros | None:
    if if_false is None or if_false.unless not in (None, condition):
        return None
    if if_true is None or if_true.unless is not None:
        return _Zeros(if_false.sources, condition)
    return _Zeros(if_true.sources | if_false.sources)


class _Walk:
    """Follows the zeros through a segment's nodes.

    Attributes:
        known: What is known of each value, and of each variable as it is by now.
        read: What was known of each node's inputs.
        constants: For each mask, what it is filled out with.
    """

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._computed = {*segment.inputs, *(value for node in segment.nodes for value in node.outputs)}
        self.known: dict[Value, _Zeros | None] = {one: _Zeros(frozenset([one])) for one in segment.mutable}
        self.constants: dict[Value, set[Value]] = {}
        self.read: dict[tuple[Node, Value], _Zeros] = {}
        for node in segment.nodes:
            self.read |= {(node, one): zeros for one in node.inputs if (zeros := self.known.get(one))}
            self._add(node)

    def _add(self, node: Node) -> None:
        known = self.known
        if variable := node.assigned:
            known[variable] = known.get(node.inputs[1]) if node.op is ASSIGN else None
            if not variable.spec.shape:
                known.update(
                    {one: None for one, zeros in known.items() if zeros and zeros.unless is variable}
                )
        elif _keeps_zeros(node):
            known[node.outputs[0]] = known.get(node.inputs[0])
        elif node.op.name == "where":
            (condition, first, second), (result,) = node.inputs, node.outputs
            if not condition.spec.shape and first.spec == second.spec:
                known[result] = _chosen(condition, known.get(first), known.get(second))
            elif (
                self._is_mask(condition, result) and second.kind == "result" and second not in self._computed
            ):
                known[result] = _Zeros(frozenset([condition]))
                self.constants.setdefault(condition, set()).add(second)

    def _is_mask(self, value: Value, result: Value) -> bool:
        is_fixed = value.kind == "state" and value not in self._segment.mutable
        return is_fixed and value.spec.shape == result.spec.shape and len(value.spec.shape) in (2, 4)


def _has_gradient(makers: Mapping[Value, Node], sources: list[Value]) -> bool:
    """Whether elementwise ops lead to one of `sources` from a weight's gradient."""
    seen = set(sources)
    while sources:
        if (node := makers.get(sources.pop())) and is_weight_gradient(node):
            return True
        if node and "elementwise" in node.op.traits:
            sources += [value for value in node.inputs if value not in seen]
            seen.update(node.inputs)
    return False


def find_masked(segment: Segment) -> list[Masked]:
    """Those for which the segment has a product to gain from. An update alone would only repack them."""
    if not any(node.assigned for node in segment.nodes):
        return []
    walk, roots = _Walk(segment), origins(segment.nodes)
    updates = [(node.assigned, node.inputs[1]) for node in segment.nodes if node.assigned]
    by_mask: dict[Value, list[Value]] = {}
    for variable in dict(updates):
        zeros = walk.known[variable]
        others = zeros.sources - {variable} if zeros and zeros.unless is None else frozenset()
        if (
            len(others) == 1
            and (mask := next(iter(others))) in walk.constants
            and variable.spec.dtype == "float32"
        ):
            by_mask.setdefault(mask, []).append(variable)

    makers = {value: node for node in segment.nodes for value in node.outputs}
    uses = [(roots.get(n.inputs[1], n.inputs[1]), order) for n in segment.nodes if (order := weight_order(n))]
    # A convolution with a bias widens its bfloat16 operands, and runs on dot products all the same.
    in_pairs = {root for cast, root in roots.items() if cast.spec.dtype.name == "bfloat16"}
    in_pairs = in_pairs if has_dot(targets.host()) else set()
    found = []
    for mask, variables in by_mask.items():
        shape = [int(size) for size in mask.spec.shape]
        if not pays_in_training(shape[0], math.prod(shape[1:])) or not in_pairs.isdisjoint(variables):
            continue
        orders = [order for weight, order in uses if weight in variables]
        if orders or _has_gradient(makers, [source for variable, source in updates if variable in variables]):
            orders = [CONVOLUTION_ORDER] if len(mask.spec.shape) == 4 else [*orders[:1], (0, 1), (1, 0)]
            own = {mask, *variables}
            exact = frozenset(
                use for use, zeros in walk.read.items() if not zeros.unless and zeros.sources <= own
            )
            found.append(
                Masked(
                    mask,
                    tuple(variables),
                    tuple(dict.fromkeys(orders)),
                    exact,
                    frozenset(walk.constants[mask]),
                )
            )
    return found
