"""Finding the backward pass of attention that is spelled out, as its parts' gradient rules record it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from oarlock_native._attention.graph import Destination

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from oarlock.extension.programs import Node, Value
    from oarlock_native._attention.graph import Graph
    from oarlock_native._steps.attention_ops import Order


class Backward(NamedTuple):
    """
    Attributes:
        grad: That of attention's result.
        products: For Q, K and V, the product that gives its gradient, if that is needed.
        nodes: Those, and all that has a value for each score.
        zeros: What the gradient of each `where` puts in, from the first mask on. Only a run has their values.
    """

    grad: Value
    products: Sequence[Node | None]
    nodes: Collection[Node]
    zeros: Sequence[Value]


def _flags(product: Node) -> tuple[bool, bool]:
    return bool(product.attributes.get("transpose_x")), bool(product.attributes.get("transpose_y"))


class _NoMatchError(Exception):
    pass


class _Walk:
    """Forwards through the backward pass."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes, self.zeros = graph, list["Node"](), list["Value"]()

    def reader(
        self, name: str, *inputs: Value | None, flags: tuple[bool, bool] = (False, False)
    ) -> Node | None:
        """The node of that op with these inputs, among which `None` stands for any."""
        known = next(one for one in inputs if one is not None)
        for node in self.graph.readers[known]:
            if (
                node
                and self.graph.is_steady(node)
                and (node.op.name, len(node.inputs), _flags(node)) == (name, len(inputs), flags)
                and all(wanted in (None, given) for wanted, given in zip(inputs, node.inputs, strict=True))
            ):
                self.nodes.append(node)
                return node
        return None

    def result(self, name: str, *inputs: Value | None, flags: tuple[bool, bool] = (False, False)) -> Value:
        if (node := self.reader(name, *inputs, flags=flags)) is None:
            raise _NoMatchError
        return node.outputs[0]

    def through(self, forward: Node, source: Value, grad: Value) -> Value:
        """The gradient of `source`, which `forward` scales, masks or adds to."""
        if forward.op.name in ("add", "reshape"):
            return grad
        if forward.op.name != "where":
            return self.result(forward.op.name, grad, forward.inputs[forward.inputs[0] is source])
        side = forward.inputs.index(source)
        result = self.result("where", forward.inputs[0], *((grad, None) if side == 1 else (None, grad)))
        zero = self.nodes[-1].inputs[3 - side]
        if zero.spec.shape or self.graph.is_made(zero):
            raise _NoMatchError
        self.zeros.insert(0, zero)
        return result

    def through_softmax(self, weights: Value, grad: Value) -> Value:
        weighted = self.result("multiply", grad, weights)
        if self.graph.reduced(mean := self.result("sum", weighted), "sum") is not weighted:
            raise _NoMatchError
        return self.result("multiply", weights, self.result("subtract", grad, mean))


def backward_of(
    graph: Graph, product: Node, scores: Value, last: Node, inner: Collection[Value]
) -> Backward | None:
    """`product` leads to the `scores`, and `last` multiplies the weights by V. `inner` lies between."""
    walk, (weights, v), (q, k) = _Walk(graph), last.inputs, product.inputs
    if any(_flags(last)) or _flags(product)[0]:
        return None
    try:
        of_weights = walk.result("matmul", None, v, flags=(False, True))
        grad = walk.nodes[-1].inputs[0]
        of_v = walk.reader("matmul", weights, grad, flags=(True, False))
        if replacing := graph.maker(weights, "where"):
            weights = replacing.inputs[2]
            of_weights = walk.through(replacing, weights, of_weights)
        of_scores = walk.through_softmax(weights, of_weights)
        while (forward := graph.maker(scores, "matmul", "add", "where", "multiply", "divide")) is not product:
            sources = [one for one in (forward.inputs if forward else ()) if one in inner]
            if forward is None or len(sources) != 1:
                return None
            scores, of_scores = sources[0], walk.through(forward, sources[0], of_scores)
    except _NoMatchError:
        return None
    is_k_plain = _flags(product)[1]
    of_q = walk.reader("matmul", of_scores, k, flags=(False, not is_k_plain))
    of_k = walk.reader("matmul", *((of_scores, q) if is_k_plain else (q, of_scores)), flags=(True, False))
    products = of_q, of_k, of_v
    readers = {one for node in walk.nodes if node not in products for one in graph.readers[node.outputs[0]]}
    fits = all(
        node is None or node.outputs[0].spec == one.spec
        for node, one in zip(products, (q, k, v), strict=True)
    )
    is_whole = fits and grad.spec == last.outputs[0].spec and readers <= set(walk.nodes)
    return Backward(grad, products, walk.nodes, walk.zeros) if is_whole else None


def mirrored(
    graph: Graph, value: Value, order: Order, product: Node, factors: list[tuple[Value, bool]] | None
) -> tuple[tuple[Value, Order], Destination] | None:
    """An operand's earliest form with its features last, and that form's gradient, from `product` on.

    It goes back for as long as the gradient undoes each transpose, and each factor that it adds to `factors`.
    """
    passed, best, found = [product], None, list[tuple["Value", bool]]()
    while True:
        grad = passed[-1].outputs[0]
        if order[-1] == len(order) - 1:
            best = (value, order), Destination(grad, order, passed.copy()), found.copy()
        steps: list[Node] = []  # a transpose may be spelled as three ops
        while (
            len(steps) < 3
            and (node := graph.only_reader(steps[-1].outputs[0] if steps else grad))
            and node.outputs
        ):
            steps.append(node)
        scaling = graph.scaling(value) if factors is not None and steps else None
        if scaling and (steps[0].op, *steps[0].inputs) == (scaling.node.op, grad, scaling.factor):
            found.append((scaling.factor, scaling.divides))
            value, passed = scaling.source, [*passed, steps[0]]
            continue
        if (earlier := graph.transposed(value)) is None:
            break
        undone = grad, tuple(map(earlier[1].index, range(len(order))))
        if not (ends := [n for n, one in enumerate(steps) if graph.transposed(one.outputs[0]) == undone]):
            break
        value, order = earlier[0], tuple(earlier[1][axis] for axis in order)
        passed += steps[: ends[0] + 1]
    if best is not None and factors is not None:
        factors += best[2]
    return best and best[:2]
