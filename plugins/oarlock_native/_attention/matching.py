"""Making one node of attention, and one of its gradient.

That node reads Q, K and V from before the transposes that split their heads, and reads keys and values that
several heads share from before they are repeated.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.ops import Spec, find_op
from oarlock_native._attention.gradients import Backward, backward_of, mirrored
from oarlock_native._attention.graph import Destination, Graph, is_scalar
from oarlock_native._codegen import targets
from oarlock_native._kernels.attention import MOST_MASKS
from oarlock_native._kernels.narrow import NARROW, can_convert
from oarlock_native._steps.attention_ops import FUSED_ATTENTION, FUSED_ATTENTION_GRAD, Order

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.devices import Segment
    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node, Value


_OPERANDS = {"attention": 3, "oarlock.dropped_attention": 3, "oarlock.attention_grad": 4}


def _parted(node: Node) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
    """An attention op's matrices, its dropout's words, and its masks."""
    first = _OPERANDS[node.op.name]
    second = first + 2 * bool(node.attributes.get("p"))
    return node.inputs[:first], node.inputs[first:second], node.inputs[second:]


def _is_readable(value: Value) -> bool:
    dtype = value.spec.dtype.name
    return dtype in ("float32", *NARROW) and can_convert(targets.host(), dtype)


def is_fusable(node: Node) -> bool:
    """Whether this is an attention op that the kernels take."""
    if node.op.name not in _OPERANDS or not isinstance(node.attributes["scale"], int | float):
        return False
    matrices, words, masks = _parted(node)
    q, k, v, result = [value.spec.shape for value in (*matrices, *node.outputs)][:4]
    if words and (
        words[0].spec.shape[-1:] != (1,) or [one == 1 for one in words[1].spec.shape] != [k[-2] == 1]
    ):
        return False
    return all(map(_is_readable, [*matrices, *masks])) and _fits(
        q, k, v, [one.spec.shape for one in masks], result
    )


def _fits(q: Shape, k: Shape, v: Shape, masks: Sequence[Shape], result: Shape) -> bool:
    """Free sizes that meet are equal here, so only a size of 1 broadcasts."""

    def ones(shape: Shape) -> list[bool]:
        return [size == 1 for size in shape]

    return (
        2 <= len(q) == len(k) == len(v) == len(result) <= 4
        and ones(q[:-1]) == ones(result[:-1])
        and ones(k[:-2]) == ones(v[:-2])
        and ones(k[:-3]) == ones(q[:-3])
        and len(masks) <= MOST_MASKS
        and all(mask and ones(mask[-1:]) == ones(k[-2:-1]) for mask in masks)
    )


def with_fused_attention(nodes: Sequence[Node], segment: Segment) -> Sequence[Node]:
    if not any(node.op.name in (*_OPERANDS, "exp") for node in nodes):
        return nodes
    graph = Graph(nodes, segment)
    replaced: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op.name in (*_OPERANDS, "matmul"):
            replaced |= _Match(graph, node).replacements()
    return [one for node in nodes for one in replaced.get(node, [node])]


class _Match:
    """From the product with V, or an `attention` op, backwards."""

    def __init__(self, graph: Graph, last: Node) -> None:
        self._graph, self._last = graph, last
        self._added: list[Node] = []
        self._factors: list[tuple[Value, bool]] = []
        self._masks: list[tuple[str, Value, tuple[Value, ...]]] = []
        self._inner: list[Value] = []  # the scores and weights, which would no longer exist
        self._for_nan: tuple[Value, ...] = ()  # what replaces a NaN among the weights
        self._backward: dict[Node, list[Node]] = {}  # the replacements for a gradient that is spelled out

    def replacements(self) -> dict[Node, list[Node]]:
        last, words = self._last, list["Value"]()
        plain = tuple(range(len(last.outputs[0].spec.shape)))
        if last.op.name in _OPERANDS:
            matrices, words[:], masks = _parted(last)
            operands = [(value, plain) for value in matrices]
            self._masks = [("add", mask, ()) for mask in masks]
        elif (found := self._spelled_out(plain)) is None:
            return {}
        else:
            operands = found
        is_forward = len(operands) == 3  # a gradient is that of the operands as they are given
        sources = [self._source(*one, unscales=is_forward and n < 2) for n, one in enumerate(operands)]
        keys, values = (self._graph.ungrouped(*one) for one in sources[1:3])
        if is_forward and keys and values and keys[0].spec.shape[:-2] == values[0].spec.shape[:-2]:
            sources[1:] = keys, values
        return self._backward | self._fused(
            last, sources, words, [self._destination(one, plain) for one in last.outputs]
        )

    def _fused(
        self,
        replaced: Node,
        sources: Sequence[tuple[Value, Order]],
        words: Sequence[Value],
        destinations: Sequence[Destination],
        zeros: Sequence[Value] = (),
    ) -> dict[Node, list[Node]]:
        last = self._last
        inputs = [*(value for value, _ in sources), *words, *(factor for factor, _ in self._factors)]
        for _, mask, fill in self._masks:
            inputs += (self._as_floats(mask), *fill)
        results, orders, passed = zip(*destinations, strict=True)
        absorbed = [node for own in passed for node in own]
        attributes = {
            "orders": (*(order for _, order in sources), *orders),
            "dtypes": tuple(one.spec.dtype for one in results),
            "scale": last.attributes.get("scale", 1.0),
            "p": last.attributes.get("p", 0.0),
            "divides": tuple(divides for _, divides in self._factors),
            "masks": tuple(kind for kind, _, _ in self._masks),
            "causal": bool(last.attributes.get("causal")),
            "replaces_nan": bool(self._for_nan),
        }
        fused = attrs.evolve(
            replaced,
            op=FUSED_ATTENTION if len(sources) == 3 else FUSED_ATTENTION_GRAD,
            inputs=(*inputs, *self._for_nan, *zeros),
            outputs=results,
            attributes=attributes,
        )
        self._graph.fuse(fused, absorbed)
        added, self._added = self._added, []
        return {**{node: [] for node in absorbed}, replaced: [*added, fused]}

    def _spelled_out(self, plain: Order) -> list[tuple[Value, Order]] | None:
        last, swapped = self._last, (*plain[:-2], *plain[:-3:-1])
        if last.attributes.get("transpose_x") or (scores := self._scores(last.inputs[0])) is None:
            return None
        product = self._graph.maker(self._unscaled(self._unmasked(scores), self._inner), "matmul")
        if product is None or product.outputs[0].spec.shape != last.inputs[0].spec.shape:
            return None
        operands = [
            (product.inputs[0], swapped if product.attributes.get("transpose_x") else plain),
            (product.inputs[1], plain if product.attributes.get("transpose_y") else swapped),
            (last.inputs[1], swapped if last.attributes.get("transpose_y") else plain),
        ]
        if any(value.spec.dtype != "float32" or len(value.spec.shape) != len(plain) for value, _ in operands):
            return None
        q, k, v = (tuple(value.spec.shape[axis] for axis in order) for value, order in operands)
        masks = [mask.spec.shape for _, mask, _ in self._masks]
        inner = {*self._inner, *product.outputs}
        readers = {node for value in inner for node in self._graph.readers[value]} - {last}
        others = {node for node in readers if not (node and node.outputs and node.outputs[0] in inner)}
        if not _fits(q, k, v, masks, last.outputs[0].spec.shape):
            return None
        backward = backward_of(self._graph, product, scores, last, inner) if others else None
        if backward and others <= set(backward.nodes):
            self._backward = self._fused_gradient(backward, operands, plain)
        return operands if self._backward or not others else None

    def _fused_gradient(
        self, backward: Backward, operands: Sequence[tuple[Value, Order]], plain: Order
    ) -> dict[Node, list[Node]]:
        """Nothing, unless each operand and its gradient have a form with the features last."""
        factors, sources, destinations = self._factors.copy(), [], []
        for (value, order), product, unscales in zip(
            operands, backward.products, (True, True, False), strict=True
        ):
            if product is None:
                source = self._source(value, order, unscales=unscales)
                unused = attrs.evolve(source[0], name=f"{value.name}'", kind="result")
                found = source, Destination(unused, source[1], [])
            elif (
                both := mirrored(self._graph, value, order, product, self._factors if unscales else None)
            ) is None:
                self._factors, self._added = factors, []
                return {}
            else:
                found = both
            sources.append(found[0])
            destinations.append(found[1])
        sources.append(self._source(backward.grad, plain, unscales=False))
        first = min(backward.nodes, key=self._graph.places.__getitem__)
        replacements = self._fused(first, sources, (), destinations, backward.zeros)
        self._factors = factors
        return replacements

    def _scores(self, weights: Value) -> Value | None:
        """What `weights` are the softmax of, as its decomposition has it."""
        graph = self._graph
        is_nan, zero, plain, *_ = graph.inputs(weights, "where")
        if is_nan and graph.inputs(is_nan, "not_equal")[:2] == (plain, plain) and is_scalar(zero):
            self._inner += (weights, is_nan)
            self._for_nan, weights = (zero,), plain
        powers, total, *_ = graph.inputs(weights, "divide")
        shifted = graph.inputs(powers, "exp")[0]
        scores, largest, *_ = graph.inputs(shifted, "subtract")
        if (
            not scores
            or graph.reduced(total, "sum") is not powers
            or graph.reduced(largest, "max") is not scores
        ):
            return None
        self._inner += (weights, powers, total, shifted, largest, scores)
        result: Value = scores
        return result

    def _unmasked(self, scores: Value) -> Value:
        graph = self._graph
        while node := graph.maker(scores, "add", "where"):
            *condition, first, second = node.inputs
            is_first = self._comes_from_product(first)
            scores, other = (first, second) if is_first else (second, first)
            if not self._comes_from_product(scores) or (condition and not is_scalar(other)):
                return node.outputs[0]
            mask = condition[0] if condition else other
            while (spread := graph.maker(mask, "broadcast_to")) and spread.inputs[0].spec.shape[
                -1:
            ] == mask.spec.shape[-1:]:
                mask = spread.inputs[0]
            kind = "add" if not condition else "keep" if is_first else "fill"
            self._masks.insert(0, (kind, mask, (other,) if condition else ()))
            self._inner += (*node.outputs, scores)
        return scores

    def _comes_from_product(self, value: Value, steps: int = 4) -> bool:
        node = self._graph.maker(value, "matmul", "add", "where", "multiply", "divide")
        if node is None or not steps or value.spec.shape != self._last.inputs[0].spec.shape:
            return False
        return node.op.name == "matmul" or any(
            self._comes_from_product(one, steps - 1) for one in node.inputs
        )

    def _unscaled(self, value: Value, passed: list[Value]) -> Value:
        while scaling := self._graph.scaling(value):
            self._factors.append((scaling.factor, scaling.divides))
            passed += (*scaling.node.outputs, scaling.source)
            value = scaling.source
        return value

    def _source(self, value: Value, order: Order, *, unscales: bool) -> tuple[Value, Order]:
        """The earliest value with these elements whose features are its last axis."""
        best = None
        while True:
            value = self._unwidened(self._unscaled(value, []) if unscales else value)
            if order[-1] == len(order) - 1:
                best = value, order, len(self._factors)
            if (earlier := self._graph.transposed(value)) is None:
                break
            value, order = earlier[0], tuple(earlier[1][axis] for axis in order)
        if best is not None:
            del self._factors[best[2] :]
            return best[:2]
        shape = tuple(value.spec.shape[axis] for axis in order)
        return self._add("transpose", value, Spec(shape, value.spec.dtype), order=order), tuple(sorted(order))

    def _unwidened(self, value: Value) -> Value:
        """An op that `auto_cast` runs in 16 bits is a float32 one between casts."""
        narrow = self._graph.inputs(value, "cast")[0] if self._last.op.name in _OPERANDS else None
        return narrow if narrow and value.spec.dtype == "float32" and _is_readable(narrow) else value

    def _destination(self, result: Value, plain: Order) -> Destination:
        """Past a cast to 16 bits and the transpose that joins the heads, if nothing else reads the result."""
        value, passed = result, []
        best = Destination(result, plain, [])
        while node := self._graph.only_reader(value):
            passed.append(node)
            if node.op.name == "transpose" and (order := node.attributes["order"])[-1] == plain[-1]:
                return Destination(node.outputs[0], tuple(map(order.index, plain)), passed)
            is_cast = node.op.name == "cast" and self._last.op.name in _OPERANDS
            if is_cast and value.spec.dtype == "float32" and _is_readable(node.outputs[0]):
                best = Destination(node.outputs[0], plain, passed.copy())
            elif node.op.name != "reshape" or node.outputs[0].spec != value.spec:
                break
            value = node.outputs[0]
        return best

    def _as_floats(self, mask: Value) -> Value:
        floats = Spec(mask.spec.shape, np.dtype("float32"))
        return mask if mask.spec == floats else self._add("cast", mask, floats, dtype=floats.dtype)

    def _add(self, name: str, source: Value, spec: Spec, **attributes: Any) -> Value:
        result = attrs.evolve(source, name=f"{source.name}'", spec=spec, kind="result")
        model = attrs.evolve(self._last, op=find_op(name), attributes=attributes)
        self._added.append(attrs.evolve(model, inputs=(source,), outputs=(result,)))
        return result
