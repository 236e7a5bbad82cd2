"""One trace of a `to_static` function: its plan, and what a call must do around that."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd.events import register_backward_final_hook
from oarlock._kernel.autograd.leaves import TracedGradient, clear_grad, set_grad
from oarlock._kernel.autograd.row_sparse import from_parts, parts_of
from oarlock._kernel.jit.arguments import TracedArguments, write_back
from oarlock._kernel.jit.backward import TracedBackward, attach_spent_graph
from oarlock._kernel.jit.guards import Guards, depend_on_outer_variables, is_tally
from oarlock._kernel.jit.nests import Same, flatten, rebuild
from oarlock._kernel.jit.watching import MISSING, watching_layers
from oarlock._kernel.state import overriding, thread
from oarlock._kernel.static.executor import Executor
from oarlock._kernel.static.program import Program
from oarlock._kernel.static.traces import Trace

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from oarlock._kernel.static.inputs import InputSpec
    from oarlock._kernel.tensor import Tensor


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
            self.arguments = TracedArguments(given, specs)
            returned, attributes = self._record(function, structure, trace)
            self._attributes = list(attributes)
            outputs: list[Tensor] = []
            changes = self.arguments.changes(program._leaves or ())
            self._structure = flatten((returned, list(attributes.values()), changes), outputs)
            self._count = len(outputs)
            self._gradients = [one for one in trace.gradients.values() if one.state != "untouched"]
            gradient_parts = [
                part for one in self._gradients if one.grad is not None for part in parts_of(one.grad)
            ]
            retained = {
                index: output._grad
                for index, output in enumerate(outputs)
                if output._grad is not None and not output.is_leaf
            }
            self._retained, gradient_parts = list(retained), gradient_parts + list(retained.values())
            self._spent = [index for index, output in enumerate(outputs) if not output.stop_gradient]
            self._backward = None
            fetches = [program._value_of(tensor) for tensor in outputs + gradient_parts]
            if self._spent and thread.grad_enabled and not program._leaves:
                self._backward = TracedBackward(program, self.arguments.feeds, outputs)

        program._unreached = tuple(one.leaf for one in trace.gradients.values() if one.state != "known")
        assigned = {node.assigned for node in program._nodes}
        self._edited = {storage for storage, value in program._captured.items() if value in assigned}
        self._before, self._after, self._final_hooks = trace.before, trace.after, list(trace.final_hooks)
        saved = self._backward.saved if self._backward else []
        returned_anyway = set(fetches)
        fetches += [value for value in saved if value not in returned_anyway]
        positions = {value: index for index, value in enumerate(fetches)}
        self._saved = {value.name: positions[value] for value in saved}
        feeds = [name for name, value in program._values.items() if value.kind == "feed"]
        self.plan = Executor().prepare(program, feeds, [value.name for value in fetches])

    def _record(
        self, function: Callable[..., Any], structure: Hashable, trace: Trace
    ) -> tuple[Any, dict[tuple[Same, str], Any]]:
        """Call the function. Returns its result, and the attributes that it set on layers."""
        arguments = rebuild(structure, iter(self.arguments.symbols))
        depend_on_outer_variables(function)
        try:
            with watching_layers():
                returned = function(*arguments[0], **arguments[1])
            self.guards = Guards(trace)
        finally:
            attributes = _take_back_attributes(trace)
        for watch in trace.layers.values():
            for name in watch.written & watch.read_first:
                if any(
                    tensor._storage in trace.program._captured
                    for tensor in _tensors_in(watch.before.get(name))
                ):
                    raise RuntimeError(
                        f"the function reads {type(watch.layer).__name__}.{name} and then replaces it, but a "
                        "plan would read the first one for ever; edit it with oarlock.assign, or pass it in"
                    )
        held: list[Tensor] = []
        if flatten(arguments, held) != structure or any(map(operator.is_not, held, self.arguments.symbols)):
            raise RuntimeError("a plan cannot change a list or dict that it is passed; return the new items")
        return returned, attributes

    def __call__(self, given: Sequence[Tensor]) -> Any:
        for tensor in given:
            if tensor._storage in self._edited:
                raise ValueError(
                    f"the function edits {tensor.name}, which is also its argument; pass a clone()"
                )
        for effect in self._before:
            effect()
        feed = self.arguments.feed(given)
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
        returned, attributes, changes = rebuild(self._structure, iter(outputs))
        rest = results[self._count :]
        for traced in self._gradients:
            _leave_gradient(traced, rest)
        for index, grad in zip(self._retained, rest, strict=False):
            outputs[index]._grad = grad
        for (layer, name), item in zip(self._attributes, attributes, strict=True):
            if vars(layer.item).get(name, MISSING) is not item:
                setattr(layer.item, name, item)
        write_back(given, *changes)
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


def _take_back_attributes(trace: Trace) -> dict[tuple[Same, str], Any]:
    """What the function has set on layers, by layer and name. Where that is a symbol, it is undone."""
    found = {}
    for watch in trace.layers.values():
        for name in watch.written if watch.before else ():
            if name in watch.attributes and not is_tally(watch, name):
                found[Same(watch.layer), name] = new = watch.attributes[name]
                if any(tensor._storage.value is not None for tensor in _tensors_in(new)):
                    watch.attributes[name] = watch.before.get(name)
    return found


def _tensors_in(item: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    flatten(item, tensors)
    return tensors
