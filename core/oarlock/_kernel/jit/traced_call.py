"""One trace of a `to_static` function: its plan, and what a call must do around that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd.events import register_backward_final_hook
from oarlock._kernel.autograd.leaves import TracedGradient, clear_grad, set_grad
from oarlock._kernel.autograd.row_sparse import from_parts, parts_of
from oarlock._kernel.jit.backward import TracedBackward, attach_spent_graph
from oarlock._kernel.jit.guards import Guards, written_attributes
from oarlock._kernel.jit.nests import flatten, rebuild
from oarlock._kernel.ops.inplace import assign
from oarlock._kernel.state import overriding, thread
from oarlock._kernel.static.executor import Executor
from oarlock._kernel.static.inputs import InputSpec, data
from oarlock._kernel.static.program import Program
from oarlock._kernel.static.traces import Trace
from oarlock._kernel.tensor import Tensor

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from oarlock._kernel.layer import Layer


class TracedCall:
    """A plan gives the results, and the gradients, edited arguments and attributes that a call leaves."""

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Hashable,
        given: Sequence[Tensor],
        specs: Sequence[InputSpec],
    ) -> None:
        self.program = program = Program()
        trace = Trace(program)
        with overriding(thread, records=True, programs=(program, None), role="forward", trace=trace):
            inputs = [data(spec.name or f"input_{n}", spec.shape, spec.dtype) for n, spec in enumerate(specs)]
            self.feeds = [tensor.name for tensor in inputs]
            for tensor, real in zip(inputs, given, strict=True):
                tensor.stop_gradient = real.stop_gradient
            arguments, options = rebuild(structure, iter(inputs))
            try:
                returned = function(*arguments, **options)
                self.guards = Guards(trace)
            finally:
                attributes = _take_back_attributes(trace)
            self._edited = [index for index, tensor in enumerate(inputs) if tensor._storage.version]
            self._attributes = [(layer, name) for layer, name, _, _ in attributes]
            _refuse_what_a_plan_cannot_repeat(program, inputs, given, attributes)

            outputs: list[Tensor] = []
            left = [new for _, _, _, new in attributes], [inputs[index] for index in self._edited]
            self._structure = flatten((returned, *left), outputs)
            self._count = len(outputs)
            self._gradients = [one for one in trace.gradients.values() if one.state != "untouched"]
            gradient_parts = [
                part for one in self._gradients if one.grad is not None for part in parts_of(one.grad)
            ]
            self._spent = [index for index, output in enumerate(outputs) if not output.stop_gradient]
            self._backward = None
            fetches = [program._value_of(tensor) for tensor in outputs + gradient_parts]
            if self._spent and thread.grad_enabled and not program._leaves:
                self._backward = TracedBackward(program, inputs, outputs)

        self._before, self._after, self._final_hooks = trace.before, trace.after, list(trace.final_hooks)
        saved = self._backward.saved if self._backward else []
        fetches += [value for value in saved if value not in fetches]
        self._saved = {value.name: fetches.index(value) for value in saved}
        feeds = [name for name, value in program._values.items() if value.kind == "feed"]
        self.plan = Executor().prepare(program, feeds, [value.name for value in fetches])

    def __call__(self, given: Sequence[Tensor]) -> Any:
        for effect in self._before:
            effect()
        feed = dict(zip(self.feeds, given, strict=True))
        for traced in self._gradients:
            if traced.feeds and traced.leaf._grad is not None:
                feed.update(zip(traced.feeds, parts_of(traced.leaf._grad), strict=True))
        results = self.plan(feed, return_numpy=False)

        outputs = results[: self._count]
        if self._backward is not None:
            self._backward.attach(
                given, outputs, feed | {name: results[at] for name, at in self._saved.items()}
            )
        elif self._spent and thread.grad_enabled:
            attach_spent_graph([outputs[index] for index in self._spent])
        returned, attributes, edited = rebuild(self._structure, iter(outputs))
        rest = results[self._count :]
        for traced in self._gradients:
            _leave_gradient(traced, rest)
        for (layer, name), tensor in zip(self._attributes, attributes, strict=True):
            setattr(layer, name, tensor)
        for index, tensor in zip(self._edited, edited, strict=True):
            assign(tensor, given[index])
        for hook in self._final_hooks:
            register_backward_final_hook(hook)
        for effect in self._after:
            effect()
        return returned


def _leave_gradient(traced: TracedGradient, parts: list[Tensor]) -> None:
    if traced.state == "cleared":
        clear_grad(traced.leaf)
    elif traced.grad is None:
        set_grad(traced.leaf, None, traced.zeroed)
    else:
        set_grad(
            traced.leaf, from_parts([parts.pop(0) for _ in parts_of(traced.grad)], traced.leaf.spec.shape)
        )


def _take_back_attributes(trace: Trace) -> list[tuple[Layer, str, object, Any]]:
    """Undo what has put symbols on layers. Each is listed with its layer, name, and old and new value."""
    found = []
    for layer, before in trace.layers.values():
        for name in written_attributes(layer, before):
            new = vars(layer)[name]
            if any(tensor._storage.value is not None for tensor in _tensors_in(new)):
                found.append((layer, name, before.get(name), new))
                vars(layer)[name] = before.get(name)
    return found


def _tensors_in(item: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    flatten(item, tensors)
    return tensors


def _refuse_what_a_plan_cannot_repeat(
    program: Program,
    inputs: Sequence[Tensor],
    given: Sequence[Tensor],
    attributes: Sequence[tuple[Layer, str, object, Any]],
) -> None:
    for layer, name, old, _ in attributes:
        if any(tensor._storage in program._captured for tensor in _tensors_in(old)):
            raise RuntimeError(
                f"the function reads {type(layer).__name__}.{name} and then replaces it, but a plan would "
                "read the first one for ever; edit it in place with oarlock.assign, or pass it in and out"
            )
    for tensor, real in zip(inputs, given, strict=True):
        if not real.stop_gradient and any(leaf is tensor for leaf in program._leaves or ()):
            raise RuntimeError(
                f"backward() inside the function reaches its argument {tensor.name}, and cannot go on "
                "outside; detach() that argument, or call backward() outside the function"
            )
