"""The start of an eager backward pass, on bare arrays. The engine takes over where an op needs it."""

from __future__ import annotations

import copy
import functools
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd import engine
from oarlock._kernel.base.dtypes import is_float
from oarlock._kernel.base.state import current_device, process
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir.dispatch import resolve_call
from oarlock._kernel.ir.primitives import full_on
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.manager import table
from oarlock._ops.elementwise import ADD
from oarlock._ops.replay.recording import Placeholder, Recorder, shares_memory, wrapping
from oarlock._ops.replay.source import generated

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock._kernel.base.shapes import Spec
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock_hookspecs import Array

    Result = tuple[GradientContext, int]
    Rule = Callable[
        ..., tuple[Sequence[tuple[Tensor, Spec, Array]], Sequence[tuple[Result, Spec, Array]]] | None
    ]
    """From a node and its results' gradients to those of its inputs: of the leaves, and of the ops' results.
    It gives `None`, with nothing done, if a saved value has been edited."""

_new = object.__new__


def _record_once(node: GradientContext, kinds: object, place: str) -> Rule | None:
    assert node._call is not None
    rules: dict[object, Rule | None] = node._call.rules
    return rules[kinds] if kinds in rules else rules.setdefault(kinds, _record(node, place))


def _record(node: GradientContext, place: str) -> Rule | None:
    rule, context, recorder = node._op.gradient, copy.copy(node), Recorder(place)
    if rule is None:
        return None
    grads = [Placeholder(spec, place) for spec in node._output_specs]
    inputs = [Placeholder(spec, place) for spec in node.input_specs if node._saved_inputs]
    outputs = [Placeholder(spec, place) for spec in node._output_specs if node._saved_outputs]
    context._saved_inputs = tuple((one, 0) for one in inputs)
    context._saved_outputs = tuple((one, 0) for one in outputs)
    saved = inputs + outputs
    found = recorder.record(lambda: rule(context, *map(Tensor._wrap, grads)))
    if found is None:
        return None
    specs = node.input_specs
    wanted = {at: one for at, one in enumerate(found) if one and node.needs(at) and is_float(specs[at].dtype)}
    results = list(wanted.values())
    if shares_memory(results, saved) or any(one.spec != specs[at] for at, one in wanted.items()):
        return None

    reads = {one: f"node._saved_inputs[{at}]" for at, one in enumerate(inputs) if one.is_read}
    reads |= {one: f"node._saved_outputs[{at}]" for at, one in enumerate(outputs) if one.is_read}
    body = recorder.body([*grads, *reads], results)
    lines = [f"def run(node, {', '.join(f'v{number}' for number in range(len(grads)))}):"]
    for number, source in enumerate(reads.values(), len(grads)):
        lines += [f"storage, version = {source}", "if storage.version != version: return None"]
        lines.append(f"v{number} = storage.array")
    triples = {True: "", False: ""}
    for at, name in zip(wanted, body.results, strict=True):
        triples[node._leads_to_leaf(at)] += f"(edges[{at}], spec{at}, {name}), "
    lines += [*body.lines, "edges = node._edges", f"return ({triples[True]}), ({triples[False]})"]
    bound = body.bound | {f"spec{at}": specs[at] for at in wanted}
    return generated("\n    ".join(lines), bound)


def _start(place: str, spec: Spec) -> tuple[Callable[..., dict[Result, Array]], Array]:
    """The walk for a device, and a loss's own gradient."""
    return wrapping(place)[0](_walk_on_arrays), full_on(place, spec, 1)._storage.array


def _run(walk: engine.Walk, roots: Sequence[tuple[Tensor, Tensor | None]]) -> None:
    """`walk.run(roots)`, in the same order."""
    root, seed = roots[0]
    origin, spec, place = root._origin, root._storage.spec, root._storage.device
    is_loss = len(roots) == 1 and seed is None and spec.shape in ((), (1,)) and place == current_device()
    if not is_loss or origin is None or origin[0]._call is None:
        walk.run(roots)
        return
    key = ("backward", place, spec)
    on_arrays, one = process.tables.get(key) or table(key, functools.partial(_start, place, spec))
    if pending := on_arrays(walk, origin, one, place):
        for (node, index), array in pending.items():
            walk._accumulate((node, index), Tensor._wrap(Storage(node._output_specs[index], array, place)))
        walk.run(())
    else:
        walk.owns_gradients = not walk.hooked


def _walk_on_arrays(walk: engine.Walk, edge: Result, grad: Array, place: str) -> dict[Result, Array]:
    """Returns the gradients of the ops that are left. It stops at hooks, at a rule that cannot be replayed,
    and before an error that the engine would raise."""
    leaves, hooked, releases, plugins_changed = walk.leaves, walk.hooked, walk.releases, process.plugin_stamp
    pending: dict[Result, Array] = {}
    waiting: list[tuple[int, int, Result]] = []  # the same edges, in a heap
    while not hooked:
        node = edge[0]
        call = node._call  # a released node has none
        if call is None or node._hooks or node._order < plugins_changed:
            break
        kinds = (*map(type, node._edges),)  # they say which gradients are needed
        rule = call.rules.get(kinds) or _record_once(node, kinds, place)
        if rule is None:
            break
        answer = rule(node, grad) if call.is_single else _of_several(rule, edge, grad, pending, waiting)
        if answer is None:
            break
        of_leaves, of_results = answer
        for leaf, spec, grad in of_leaves:
            tensor, key = _new(Tensor), id(leaf)
            tensor._storage = Storage(spec, grad, place)
            if leaf.stop_gradient or leaf._hooks or leaf._reduce_hooks or key in leaves:
                walk._accumulate(leaf, tensor)
            else:
                leaves[key] = leaf, tensor
        if releases:
            node._release()
        if not pending and len(of_results) == 1:  # a chain needs no heap
            edge, _, grad = of_results[0]
            continue
        for edge, spec, grad in of_results:
            if edge in pending:
                pending[edge] = resolve_call(ADD, [spec, spec], {}, place).kernel(pending[edge], grad)
            else:
                pending[edge] = grad
                heappush(waiting, (-edge[0]._order, edge[1], edge))
        if not pending:
            return pending
        edge = heappop(waiting)[2]
        grad = pending.pop(edge)
    return {edge: grad, **pending}


def _of_several(
    rule: Rule, edge: Result, grad: Array, pending: dict[Result, Array], waiting: list[Any]
) -> Any:
    """For an op with several results, if each has a gradient. The others are next in the heap."""
    node = edge[0]
    others = [(node, index) for index in range(1, len(node._output_specs))]
    if edge[1] or not all(other in pending for other in others):
        return None
    if (answer := rule(node, grad, *map(pending.__getitem__, others))) is not None:
        for _ in others:
            del pending[heappop(waiting)[2]]
    return answer


engine.run_unhooked = _run
