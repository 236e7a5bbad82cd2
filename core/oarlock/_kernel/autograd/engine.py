"""Reverse-mode autodiff. On symbolic tensors, the same traversal records a Program's backward pass."""

from __future__ import annotations

import heapq
import math
import operator
from typing import TYPE_CHECKING, Self

from oarlock._kernel.autograd.events import Backward, hooks_every_leaf, run_gradient_hooks
from oarlock._kernel.autograd.sites import record_backward_end, record_gradient_site, record_reduce_site
from oarlock._kernel.base.dtypes import is_float
from oarlock._kernel.base.shapes import same_spec
from oarlock._kernel.base.state import overriding, process, thread
from oarlock._kernel.ir.dispatch import device_apart
from oarlock._kernel.ir.graph import Edge, GradientContext, edge_to
from oarlock._kernel.ir.modes import recording_program
from oarlock._kernel.ir.primitives import full_on

if TYPE_CHECKING:
    from collections.abc import Callable, Container, Hashable, Iterable, Sequence

    from oarlock._kernel.base.shapes import Spec
    from oarlock._kernel.ir.tensor import Tensor


class GraphReleasedError(RuntimeError, SystemError):
    """A second backward through a graph that the first one freed. Paddle raises `SystemError` for this."""


def backward(self: Tensor, grad_tensor: Tensor | None = None, retain_graph: bool = False) -> None:
    """Add the gradient of this tensor to the `.grad` of every leaf that it depends on.

    Args:
        grad_tensor: The gradient of this tensor itself; ones by default.
        retain_graph: Keep the graph for another backward.
    """
    if not self.stop_gradient:
        run_backward([(self, grad_tensor)], retain_graph)


def run_backward(roots: Sequence[tuple[Tensor, Tensor | None]], retain_graph: bool) -> None:
    """One backward from several tensors, each with its own gradient or `None`."""
    with Walk(retain_graph=retain_graph, create_graph=False) as walk:
        walk.fires_early = walk.is_outermost
        walk.hooks_all = walk.recording or hooks_every_leaf()
        if thread.batch is not None and thread.batch.is_active and not walk.recording:
            thread.batch.backward(walk, roots)
        else:
            (Walk.run if walk.hooks_all else run_unhooked)(walk, roots)
        for key, (leaf, _) in () if walk.owns_gradients else walk.leaves.items():
            if (walk.hooks_all or leaf._hooks) and key not in walk.handed_over:
                walk.run_leaf_hooks(key)
        walk.end(walk, walk.leaves)


def _matches_spec(gradient: object, wanted: Spec) -> bool:
    spec = getattr(gradient, "spec", None)
    with overriding(thread, requirements=[]):  # free sizes are compared by the ops that use them
        return spec is not None and same_spec(spec, wanted)


def _check_rule_result(node: GradientContext, answer: object) -> None:
    rule = f"the gradient rule of {node._op.name}"
    if not isinstance(answer, list | tuple) or len(answer) != len(node._edges):
        raise TypeError(f"{rule} must return a list of {len(node._edges)}: a Tensor or None for each input")
    for position, (edge, gradient) in enumerate(zip(node._edges, answer, strict=True)):
        if edge is not None and gradient is not None:
            wanted = edge[0]._output_specs[edge[1]] if isinstance(edge, tuple) else edge.spec
            if not _matches_spec(gradient, wanted):
                given = getattr(gradient, "spec", type(gradient).__name__)
                raise ValueError(
                    f"{rule} gives {given} for input {position}, and not a Tensor of {wanted}; "
                    "extension.unbroadcast sums one to its input's shape"
                )


def edge_key(edge: Edge | None) -> Hashable:
    return edge if edge is None or isinstance(edge, tuple) else id(edge)


def nodes_behind(edges: Iterable[Edge | None]) -> list[GradientContext]:
    """The ops that `edges` lead to, in the order in which they ran."""
    stack, nodes = list(edges), set()
    while stack:
        if isinstance(edge := stack.pop(), tuple) and edge[0] not in nodes:
            nodes.add(edge[0])
            stack += edge[0]._edges
    return sorted(nodes, key=operator.attrgetter("_order"))


def _first_uses(edges: Iterable[Edge]) -> dict[int | None, int]:
    """By each leaf's id, the order of the first op to use it. `None` stands for any leaf at all."""
    uses: dict[int | None, int] = {}
    for node in reversed(nodes_behind(edges)):
        uses.update({id(edge): node._order for edge in node._edges if not isinstance(edge, tuple)})
        if "reentrant" in node._op.traits:
            uses[None] = node._order
    return uses


def _nodes_reaching(targets: set[Hashable], roots: Iterable[Edge | None]) -> set[GradientContext]:
    """The ops through which a gradient reaches a target."""
    leading: set[GradientContext] = set()
    for node in nodes_behind(roots):
        onward = (edge_key(e) in targets or (isinstance(e, tuple) and e[0] in leading) for e in node._edges)
        if node._released or any(onward):  # a freed op may lead anywhere, and says so when it is reached
            leading.add(node)
    return leading


class Walk(Backward):
    """One backward pass. It visits ops in reverse order, so a result's gradient is complete before use."""

    hooks_all = False  # whether every leaf may have hooks
    fires_early = False  # whether a leaf's hooks fire as soon as its gradient is complete
    first_uses: dict[int | None, int] | None = None
    cut: Container[Hashable] = ()  # the edges that count as constants
    leading: set[GradientContext] | None = None  # the ops that lead to a target

    def __init__(
        self, *, retain_graph: bool, create_graph: bool, targets: set[Hashable] | None = None
    ) -> None:
        self.create_graph = create_graph
        self.program = recording_program()
        self.recording = self.program is not None
        self.releases = not (retain_graph or self.recording)
        self.spent = thread.trace.spent if thread.trace and not retain_graph else None
        self.end = record_backward_end if self.recording else Backward.finish
        self.targets = targets
        self.waiting: list[tuple[int, GradientContext]] = []
        self.sums: dict[GradientContext, list[Tensor | None]] = {}
        self.leaves: dict[int, tuple[Tensor, Tensor]] = {}
        self.hooked: dict[int, Tensor] = {}  # the leaves whose hooks wait for the rest of their gradients
        self.handed_over: dict[int, Tensor] = {}
        self.reached: dict[Hashable, Tensor] = {}  # the gradients of interior targets

    def __enter__(self) -> Self:
        self.outside = (thread.grad_enabled, thread.role, thread.converter, thread.origin)
        thread.grad_enabled, thread.role, thread.converter = self.create_graph, "backward", None
        return super().__enter__()

    def __exit__(self, error_type: object, *exception: object) -> None:
        super().__exit__(error_type)
        thread.grad_enabled, thread.role, thread.converter, thread.origin = self.outside

    def run(self, roots: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        if self.targets is not None:
            self.leading = _nodes_reaching(self.targets, [edge_to(root) for root, _ in roots])
        for root, seed in roots:
            if seed is not None and not _matches_spec(seed, root.spec):
                given = getattr(seed, "spec", type(seed).__name__)
                raise ValueError(
                    f"the gradient of {root.name} must be a Tensor of {root.spec}, but it is {given}"
                )
            self._accumulate(
                edge_to(root), full_on(root._storage.device, root.spec, 1) if seed is None else seed.clone()
            )
        while self.waiting:
            if self.hooked and self.fires_early and (complete := self._complete_leaves()):
                self.hand_over(complete)
            node = heapq.heappop(self.waiting)[1]
            if process.has_other_devices and (
                device := device_apart([one for one in self.sums[node] if one is not None])
            ):
                with overriding(thread, device=device):
                    self._visit(node)
            else:
                self._visit(node)

    def _complete_leaves(self) -> list[int]:
        """Those of `hooked` that no op still to be visited can reach."""
        if (uses := self.first_uses) is None:
            uses = self.first_uses = _first_uses((node, 0) for _, node in self.waiting)
        upcoming = self.waiting[0][1]._order
        if uses.get(None, math.inf) <= upcoming:
            return []
        return [key for key in self.hooked if uses.get(key, math.inf) > upcoming]

    def hand_over(self, keys: Sequence[int]) -> None:
        for key in keys:
            self.handed_over[key] = self.hooked.pop(key)
            self.run_leaf_hooks(key)
        reduce = record_reduce_site if self.recording else Backward.reduce
        reduce(self, {key: self.leaves[key] for key in keys})

    def run_leaf_hooks(self, key: int) -> None:
        leaf, grad = self.leaves[key]
        if self.recording:
            self.leaves[key] = (leaf, record_gradient_site(leaf._gradient_hooks(), leaf, grad))
        else:
            self.leaves[key] = (leaf, run_gradient_hooks(leaf._hooks, leaf, grad))

    def _accumulate(self, edge: Edge | None, grad: Tensor | None) -> None:
        if edge is None or grad is None or (self.cut and edge_key(edge) in self.cut):
            return
        if not isinstance(edge, tuple):
            # It may have been frozen since the forward pass.
            if not edge.stop_gradient and is_float(edge._storage.spec.dtype):
                earlier = self.leaves.get(id(edge))
                self.leaves[id(edge)] = (edge, grad if earlier is None else earlier[1] + grad)
                if self.hooks_all or edge._hooks or edge._reduce_hooks:
                    self.hooked[id(edge)] = edge
            return
        node, index = edge
        if node._symbolic_outputs and node._is_cut(index):
            return
        if not (self.leading is None or node in self.leading or edge in (self.targets or ())):
            return
        sums = self.sums.get(node)
        if sums is None:
            sums = self.sums[node] = [None] * len(node._output_specs)
            heapq.heappush(self.waiting, (-node._order, node))
        total = sums[index]
        sums[index] = grad if total is None else total + grad

    def _output_gradients(self, node: GradientContext, sums: Sequence[Tensor | None]) -> list[Tensor]:
        """The gradients of an op's results: zeros for the unused ones, and all after their hooks."""
        if node._symbolic_outputs and (made := node._symbolic_outputs[0]._storage.value):
            thread.origin = made.origin  # an error in a gradient points to the line of its op
        device = next(total for total in sums if total is not None)._storage.device
        if len(sums) > 1:
            hooked = {index for index, hooks in (node._hooks or {}).items() if hooks}
            node._unused = frozenset(index for index, total in enumerate(sums) if total is None) - hooked
        grads = []
        for index, total in enumerate(sums):
            grad = full_on(device, node._output_specs[index], 0) if total is None else total
            if self.recording:
                grad = record_gradient_site(node._hooks_of(index), None, grad)
            elif node._hooks:
                grad = run_gradient_hooks(node._hooks.get(index), None, grad)
            if self.targets and total is not None and (node, index) in self.targets:
                self.reached[node, index] = grad
            grads.append(grad)
        return grads

    def _visit(self, node: GradientContext) -> None:
        op, grads = node._op, self.sums.pop(node)
        if len(grads) > 1 or node._hooks or self.recording or self.targets:
            grads = [*self._output_gradients(node, grads)]
        if self.leading is not None and node not in self.leading:
            return

        if node._released:
            raise GraphReleasedError(
                f"an earlier backward has freed the graph at {op.name}; run the forward pass again, or "
                "give the first backward retain_graph=True"
            )
        if op.gradient is None:
            raise NotImplementedError(f"{op.name} has no gradient rule; detach() its inputs or its result")
        answer = op.gradient(node, *grads)
        if op._has_foreign_gradient:
            _check_rule_result(node, answer)
        for edge, input_grad in zip(node._edges, answer, strict=True):
            self._accumulate(edge, input_grad)
        if self.releases:
            node._release()
        elif self.spent is not None:
            self.spent.add(node)


run_unhooked: Callable[[Walk, Sequence[tuple[Tensor, Tensor | None]]], None] = Walk.run
"""For a walk where no plugin has hooks on the leaves. The op library puts a quicker one here."""
