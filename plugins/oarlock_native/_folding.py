"""A recurrent layer's weights as variables of their own, where the graph cuts and joins them from others.

ONNX stacks the two directions, and exporters reorder the gates. Only a variable is packed once or runs
sparse, so such a matrix is computed when its sources change, and not in every run.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.devices import LoadedStorage, PlanLine
from oarlock.extension.programs import rewrite_program
from oarlock.extension.recurrent import recurrent_products
from oarlock.extension.sparsity import NMPattern

if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Mapping, Sequence

    from oarlock import Tensor
    from oarlock.extension.devices import Segment, Storage
    from oarlock.extension.programs import Node, Value
    from oarlock.static import Program
    from oarlock_hookspecs import CompiledSegment, SegmentRunner

    State = Mapping[Value, Storage]

_MOVES = ("reshape", "transpose", "slice", "split", "concat", "copy", "cast")


def _moved_weights(nodes: Sequence[Node], mutable: Container[Value | None]) -> list[tuple[Node, int]]:
    """Where a recurrence, or the product before it, reads a weight that is only moved from variables."""
    moved: set[Value] = set()
    makers = {value: node for node in nodes for value in node.outputs}
    places: list[tuple[Node, int]] = []

    def is_fixed(value: Value) -> bool:
        return value in moved or (value.kind == "state" and value not in mutable)

    for node in nodes:
        if products := recurrent_products(node):
            places += [(node, place) for place, _ in products]
            if (product := makers.get(node.inputs[0])) and product.op.name == "matmul":
                places.append((product, 1))
        elif node.op.name in _MOVES and all(map(is_fixed, node.inputs)):
            moved.update(one for one in node.outputs if all(isinstance(n, int) for n in one.spec.shape))
    return [(node, place) for node, place in places if node.inputs[place] in moved]


def with_moves_at_their_readers(program: Program) -> Program | None:
    """A program pass. Folding sees one segment, and an op without a kernel may end that after the moves."""
    if not any(map(recurrent_products, program.nodes)):
        return None
    places = _moved_weights(program.nodes, {node.assigned for node in program.nodes})
    makers = {value: node for node in program.nodes for value in node.outputs}

    def again(value: Value) -> Tensor:
        if (move := makers.get(value)) is None:
            return program.var(value.name).detach()
        return move.op.apply(*map(again, move.inputs), **move.attributes)[move.outputs.index(value)]

    def rewrite(node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
        if not (own := [place for reader, place in places if reader is node]):
            return None
        operands = [again(node.inputs[place]) if place in own else one for place, one in enumerate(inputs)]
        return node.op.apply(*operands, **node.attributes)

    return rewrite_program(program, rewrite) if places else None


def with_folded_weights(segment: Segment, compile: Callable[[Segment], CompiledSegment]) -> CompiledSegment:
    weights = (node.inputs[place] for node, place in _moved_weights(segment.nodes, segment.mutable))
    folded = [one for one in dict.fromkeys(weights) if one not in segment.outputs]
    return _FoldedSegment(segment, folded, compile) if folded else compile(segment)


def _needed(nodes: Sequence[Node], values: Iterable[Value]) -> list[Node]:
    needed, kept = set(values), []
    for node in reversed(nodes):
        if node.assigned or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def _reading(node: Node, others: Mapping[Value, Value]) -> Node:
    if others.keys().isdisjoint(node.inputs):
        return node
    return attrs.evolve(node, inputs=tuple(others.get(value, value) for value in node.inputs))


class _FoldedSegment:
    """Its first step is the folding, which mostly has nothing to do."""

    def __init__(
        self, segment: Segment, folded: Sequence[Value], compile: Callable[[Segment], CompiledSegment]
    ) -> None:
        self._segment, plain = segment, [node for node in segment.nodes if not node.assigned]
        twins = {value: attrs.evolve(value, kind="state") for value in folded}
        self._originals = {twin: value for value, twin in twins.items()}
        self._recipes = {twin: _needed(plain, [value]) for value, twin in twins.items()}
        self._moves = _needed(plain, folded)
        self._sources = _variables(self._moves)
        rest = _needed([_reading(node, twins) for node in segment.nodes], segment.outputs)
        self._compiled = compile(attrs.evolve(segment, nodes=tuple(rest)))
        self._last: tuple[State | None, list[int], State] = None, [], {}

    def _with_twins(self, state: State) -> State:
        return {**state, **{twin: self._storage(twin, state) for twin in self._recipes}}

    def _completed(self, state: State) -> State:
        """`state` with the folded weights. It is the same object for as long as they stay."""
        seen, versions, completed = self._last
        now = [state[value].version for value in self._sources]
        if seen is not state or versions != now:
            completed = self._with_twins(state)
            self._last = state, now, completed
        return completed

    def _storage(self, twin: Value, state: State) -> Storage:
        """It hangs on its first source, so that all plans share it."""
        nodes = self._recipes[twin]
        first, *others = sources = [state[value] for value in _variables(nodes)]
        values = [*_variables(nodes), *(value for node in nodes for value in node.outputs)]
        moves = tuple((n.op, *map(values.index, n.inputs), *n.attributes.items()) for n in nodes)
        key = (moves, values.index(self._originals[twin]), *others)
        versions, slot = [one.version for one in others], first.derived(key, dict[str, Any])
        if slot.get("versions") != versions:
            storage = LoadedStorage(twin.spec, self._computed(twin, state), first.device)
            pattern = next((one.pattern for one in sources if one.pattern), None)
            storage.pattern = pattern and NMPattern(pattern.keep, pattern.m)
            slot.update(storage=storage, versions=versions)
        found: Storage = slot["storage"]
        return found

    def _computed(self, twin: Value, state: State) -> Any:
        arrays = {value: state[value].peek() for value in _variables(self._recipes[twin])}
        for node in self._recipes[twin]:
            results = self._segment.backend_kernel(node, {})(*[arrays[value] for value in node.inputs])
            arrays.update(zip(node.outputs, results, strict=True))
        return np.array(arrays[self._originals[twin]], order="C")

    def describe(self, state: State) -> list[PlanLine]:
        is_ready = all(value in state for value in self._sources)
        lines = self._compiled.describe(self._with_twins(state) if is_ready else state)
        return [
            PlanLine(self._moves, "native folded weights"),
            *(
                PlanLine([_reading(node, self._originals) for node in nodes], kernel)
                for nodes, kernel in lines
            ),
        ]

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Any]) -> SegmentRunner:
        run = functools.partial(self._run, self._compiled.bind(sizes, constants))
        vars(run)["in_steps"] = functools.partial(run)
        return run

    def _run(
        self, runner: Any, inputs: Sequence[Any], state: State, after_step: Callable[[], None] | None = None
    ) -> Any:
        completed = self._completed(state)
        if after_step is not None:
            after_step()
        return runner(inputs, completed, after_step)


def _variables(nodes: Sequence[Node]) -> list[Value]:
    return list(dict.fromkeys(value for node in nodes for value in node.inputs if value.kind == "state"))
