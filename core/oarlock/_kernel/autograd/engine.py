"""The backward walk. Over symbolic tensors, the same walk records the backward pass of a Program."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING

from oarlock._kernel.autograd.events import backward_in_progress, end_backward, run_gradient_hooks
from oarlock._kernel.autograd.graph import Edge, GradientContext, edge_to
from oarlock._kernel.autograd.sites import record_backward_end, record_gradient_site
from oarlock._kernel.ops.creation import full
from oarlock._kernel.state import overriding, thread
from oarlock._kernel.static.modes import recording_program

if TYPE_CHECKING:
    from oarlock._kernel.tensor import Tensor

LeafGradients = dict[int, tuple["Tensor", "Tensor"]]


class GraphReleasedError(RuntimeError, SystemError):
    """A second backward through a graph that the first one freed. Paddle raises `SystemError` for this."""


def backward(self: Tensor, grad_tensor: Tensor | None = None, retain_graph: bool = False) -> None:
    """Add the gradient of this tensor to the `.grad` of every leaf that it depends on.

    Args:
        grad_tensor: The gradient of this tensor itself; ones by default.
        retain_graph: Keep the graph for another backward.
    """
    root = edge_to(self)
    if root is None:
        return
    if grad_tensor is not None and getattr(grad_tensor, "spec", None) != self.spec:
        given = getattr(grad_tensor, "spec", type(grad_tensor).__name__)
        raise ValueError(f"grad_tensor must be a Tensor of {self.spec}, but it is {given}")

    with overriding(thread, grad_enabled=False, role="backward"):
        seed = full(self.spec.shape, 1, self.dtype) if grad_tensor is None else grad_tensor.clone()
        if recording_program() is not None:
            record_backward_end(_Walk(recording=True, releases=False).run(root, seed))
            return
        with backward_in_progress():
            end_backward(_Walk(recording=False, releases=not retain_graph).run(root, seed))


class _Walk:
    """Visits ops latest first, so that all uses of a result are summed before its op is reached."""

    def __init__(self, *, recording: bool, releases: bool) -> None:
        self.recording = recording
        self.releases = releases
        self.waiting: list[tuple[int, GradientContext]] = []
        self.sums: dict[GradientContext, list[Tensor | None]] = {}
        self.leaves: LeafGradients = {}

    def run(self, root: Edge, seed: Tensor) -> LeafGradients:
        self._send(root, seed)
        while self.waiting:
            self._visit(heapq.heappop(self.waiting)[1])
        return {key: (leaf, self._leaf_hooks(leaf, grad)) for key, (leaf, grad) in self.leaves.items()}

    def _send(self, edge: Edge, grad: Tensor) -> None:
        if not isinstance(edge, tuple):
            if not edge.stop_gradient:  # it may have been frozen since the forward pass
                earlier = self.leaves.get(id(edge))
                self.leaves[id(edge)] = (edge, grad if earlier is None else earlier[1] + grad)
            return
        node, index = edge
        if node not in self.sums:
            self.sums[node] = [None] * len(node._output_specs)
            heapq.heappush(self.waiting, (-node._order, node))
        total = self.sums[node][index]
        self.sums[node][index] = grad if total is None else total + grad

    def _visit(self, node: GradientContext) -> None:
        op = node._op
        if node._released:
            raise GraphReleasedError(
                f"an earlier backward has freed the graph at {op.name}; run the forward pass again, or "
                "give the first backward retain_graph=True"
            )
        if op.gradient is None:
            raise NotImplementedError(f"{op.name} has no gradient rule; detach() its inputs or its result")
        grads = [self._result_hooks(node, index, grad) for index, grad in enumerate(self.sums.pop(node))]
        for edge, grad in zip(node._edges, op.gradient(node, *grads), strict=True):
            if edge is not None and grad is not None:
                self._send(edge, grad)
        if self.releases:
            node._release()

    def _result_hooks(self, node: GradientContext, index: int, grad: Tensor | None) -> Tensor:
        if grad is None:
            spec = node._output_specs[index]
            grad = full(spec.shape, 0, spec.dtype)
        if self.recording:
            return record_gradient_site(node._hooks_of(index), None, grad)
        return run_gradient_hooks(node._hooks.get(index), None, grad) if node._hooks else grad

    def _leaf_hooks(self, leaf: Tensor, grad: Tensor) -> Tensor:
        if self.recording:
            return record_gradient_site(leaf._gradient_hooks(), leaf, grad)
        return run_gradient_hooks(leaf._hooks, leaf, grad)
