"""The graph that ops leave behind. References point only towards the leaves, so it has no cycles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from oarlock._kernel.base.dtypes import float32, is_float
from oarlock._kernel.base.hook_lists import HookList
from oarlock._kernel.base.shapes import Spec, element_count
from oarlock._kernel.base.state import stamps, thread
from oarlock._kernel.ir import tensor as tensors

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock._kernel.base.storage import Storage
    from oarlock._kernel.ir.op import Op
    from oarlock._kernel.ir.tensor import Tensor

Edge: TypeAlias = "tuple[GradientContext, int] | Tensor"
"""Where a gradient goes: to one result of an op, or to a leaf."""


class Call:
    """An eager op on inputs of given specs, once checked. Without a kernel, it is decomposed."""

    def __init__(self, specs: list[Spec], inferred: Any, kernel: Any, *, recurs: bool) -> None:
        self.kernel, self.input_specs, self.is_single = kernel, specs, isinstance(inferred, Spec)
        self.output_specs: list[Spec] = [inferred] if self.is_single else inferred
        self.recurs = recurs  # whether it is remembered, and its results always have these specs
        self.is_plain = kernel is not None and self.is_single
        self.gives_float = self.is_single and is_float(inferred.dtype)
        self.largest_input = max([element_count(spec.shape) for spec in specs], default=0)
        self.rules: dict[object, Any] = {}  # the replays of its gradient rule


class GradientContext:
    """One use of an op, as its gradient rule sees it."""

    attributes: Mapping[str, Any]
    input_specs: Sequence[Spec]
    _output_specs: Sequence[Spec]
    _op: Op
    _order: int
    _edges: Sequence[Edge | None]
    _saved_inputs: tuple[tuple[Storage, int], ...] = ()  # each with its version
    _saved_outputs: tuple[tuple[Storage, int], ...] = ()
    _call: Call | None = None  # if it was computed at once, and has not been released
    _released = False
    _hooks: dict[int, HookList] | None = None  # by result; they outlive the tensor they were put on
    _unused: frozenset[int] = frozenset()  # the results whose gradient, in this backward, is only zeros
    _symbolic_outputs: Sequence[Tensor] = ()
    _deferred: tuple[object, object] = (None, None)  # of a deferred op: its batch's run, and its step there

    def needs(self, index: int) -> bool:
        """Whether anything waits for the gradient of this input."""
        return self._edges[index] is not None

    def input(self, index: int) -> Tensor:
        """An input, as the op saw it."""
        return self._restore(self._saved_inputs, index, "input", self._edges[index])

    def output(self, index: int = 0) -> Tensor:
        """A result, as the op left it."""
        return self._restore(self._saved_outputs, index, "output", (self, index))

    def _restore(
        self, saved: Sequence[tuple[Storage, int]], index: int, what: str, edge: Edge | None
    ) -> Tensor:
        if not saved:
            raise RuntimeError(
                f"the gradient of {self._op.name} reads an {what}; define it with saves='{what}s'"
            )
        storage, version = saved[index]
        if storage.version != version:
            remedy = "edit it after backward(), or edit a clone()"
            if storage.value is not None:
                remedy += ". For several optimizers in a Program, call backward() once, then each step()"
            raise RuntimeError(
                f"the gradient of {self._op.name} needs its {what} {index} ({storage.spec}), which has been "
                f"edited in place since; {remedy}"
            )
        if isinstance(edge, tensors.Tensor):
            if edge._storage is storage:
                return edge
            if self._op.saves == "copies" and thread.grad_enabled:  # a second derivative must reach the leaf
                edge = edge.clone()._origin
        tensor = tensors.Tensor._wrap(storage)
        if isinstance(edge, tuple):
            tensor._origin, tensor.stop_gradient = edge, False
        return tensor

    def _leads_to_leaf(self, index: int) -> bool:
        return isinstance(self._edges[index], tensors.Tensor)

    def _is_cut(self, index: int) -> bool:
        """In a Program, `stop_gradient` may be set on a result until the backward pass is recorded."""
        if not self._symbolic_outputs:
            return False
        output = self._symbolic_outputs[index]
        return output.stop_gradient and output._origin == (self, index)

    def _hooks_of(self, index: int) -> HookList:
        if self._hooks is None:
            self._hooks = {}
        return self._hooks.setdefault(index, HookList())

    def _release(self) -> None:
        self._released, self._call, self.attributes = True, None, {}
        self._edges = self._saved_inputs = self._saved_outputs = ()
        # A hook that refers to its own tensor would otherwise keep both alive.
        if self._hooks:
            for hooks in self._hooks.values():
                hooks.hooks.clear()


def edge_to(tensor: Tensor) -> Edge | None:
    """Where the gradient of `tensor` goes, if it has one."""
    return None if tensor.stop_gradient else tensor._origin or tensor


def attach_gradient_node(
    op: Op, attributes: Mapping[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> GradientContext:
    """Make the floating-point `outputs` of an op lead back to its `inputs`."""
    node, saves, saved = GradientContext(), op.saves, []
    node.attributes, node._op, node._order = attributes, op, next(stamps)
    node.input_specs, node._output_specs, node._edges = input_specs, output_specs, edges = [], [], []
    for tensor in inputs:
        storage = tensor._storage
        if saves == "copies" and storage.value is None:
            storage = tensor._snapshot()._storage
        input_specs.append(storage.spec)
        edges.append(None if tensor.stop_gradient else tensor._origin or tensor)
        saved.append((storage, storage.version))
    node._saved_inputs = tuple(saved) if saves in ("inputs", "both", "copies") else ()
    for index, output in enumerate(outputs):
        storage = output._storage
        output_specs.append(storage.spec)
        if storage.value is not None:
            node._symbolic_outputs = outputs
        if storage.spec.dtype is float32 or is_float(storage.spec.dtype):
            output._origin, output.stop_gradient = (node, index), False
    if saves in ("outputs", "both"):
        node._saved_outputs = tuple([(one._storage, one._storage.version) for one in outputs])
    return node
