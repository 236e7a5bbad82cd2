"""Among deferred ops, the backward of a graph that has been met before reuses its ops without a walk."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

from oarlock._kernel.autograd.engine import nodes_behind
from oarlock._kernel.autograd.row_sparse import from_parts, parts_of
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir.graph import GradientContext, edge_to
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import BUILT_IN

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from oarlock._kernel.autograd.engine import Walk
    from oarlock._kernel.base.shapes import Spec
    from oarlock._model.jit.batch import Batch
    from oarlock._model.jit.steps import Step

    Roots = Sequence[tuple[Tensor, Tensor | None]]


class _Walked(NamedTuple):
    """What a walk added to a batch."""

    last: Step
    constants: dict[Storage, int]  # the numbers in the gradient rules, each with its slot
    gradients: dict[int, list[tuple[Spec, int]]]  # by a leaf's number: its gradient's parts, and their slots


def run_backward(batch: Batch, walk: Walk, roots: Roots) -> None:
    """`walk.run(roots)`."""
    nodes = nodes_behind([edge_to(root) for root, _ in roots])
    leaves: dict[Tensor, int] = {}
    with batch.lock:
        key = _describe(batch, roots, nodes, leaves)
        batch.changing.update([batch.inputs.get(leaf._storage, -1) for leaf in leaves])
        if walk.hooks_all or any([leaf._hooks or leaf._reduce_hooks for leaf in leaves]):  # noqa: C419
            key = None  # their hooks fire in the middle of the walk
        start, known, interruptions = batch.last, len(batch.inputs), batch.interruptions
        try:
            walked: _Walked | None = start.following.get(key)
        except TypeError:  # an attribute cannot be hashed
            key = walked = None
        if walked is not None:
            batch.last = walked.last
            batch.inputs.update(walked.constants)
            _leave(walked, batch, walk, list(leaves))
            for node in nodes if walk.releases else ():
                node._release()
            return
    walk.run(roots)
    if key is None or batch.interruptions != interruptions:
        return
    constants = dict(list(batch.inputs.items())[known:])
    parts = {leaves[leaf]: [one._storage for one in parts_of(grad)] for leaf, grad in walk.leaves.values()}
    if (
        all(type(storage) is Storage for storage in constants)
        and all(node._released or not walk.releases for node in nodes)
        and all(one.batch is batch or one in batch.inputs for own in parts.values() for one in own)
    ):
        slots = {number: [(one.spec, batch.slot_of(one)) for one in own] for number, own in parts.items()}
        start.following[key] = _Walked(batch.last, constants, slots)


def _leave(walked: _Walked, batch: Batch, walk: Walk, leaves: Sequence[Tensor]) -> None:
    inputs = dict(zip(batch.inputs.values(), batch.inputs, strict=True))
    for number, slots in walked.gradients.items():
        parts = [Tensor._wrap(inputs[at]) if at in inputs else batch.result(spec, at) for spec, at in slots]
        leaf = leaves[number]
        walk.leaves[id(leaf)] = leaf, from_parts(parts, leaf._storage.spec.shape)


def _describe(
    batch: Batch, roots: Roots, nodes: Sequence[GradientContext], leaves: dict[Tensor, int]
) -> Hashable:
    """All that decides the walk's ops; or `None` if it would run the user's code, or raise an error."""
    storages = [seed._storage for _, seed in roots if seed is not None]
    key: list[Hashable] = [(root._storage.spec, seed is None) for root, seed in roots]
    edges = [edge_to(root) for root, _ in roots]
    for node in nodes:
        if node._released or node._hooks or BUILT_IN.get(node._op.name) is not node._op:
            return None
        edges += node._edges
        run, step = node._deferred
        if run is batch.next_run and node._op.saves != "copies":  # its step says all the rest
            key.append(step)
            continue
        key.append((node._op, *node.attributes.items(), *node.input_specs, *node._output_specs))
        for storage, version in node._saved_inputs + node._saved_outputs:
            if storage.version != version:
                return None
            storages.append(storage)
    if not batch.can_read(storages):
        return None
    numbers = dict(zip(nodes, itertools.count()))
    for edge in edges:
        if isinstance(edge, Tensor):
            key.append(None if edge.stop_gradient else leaves.setdefault(edge, len(leaves)))
        else:
            key.append(edge and (numbers[edge[0]], edge[1]))
    owners = {leaf._storage: leaf for leaf in leaves}
    return (*key, *map(batch.slot_of, storages, map(owners.get, storages)))
