"""jit.to_static: a trace stands for the function where it provably can, and otherwise the Python runs."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import operator
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar, overload

from oarlock._kernel.autograd.leaves import gradient_lock
from oarlock._kernel.base.choices import require_choice
from oarlock._kernel.base.lru import LRU
from oarlock._kernel.base.state import current_device, process, thread
from oarlock._kernel.ir.modes import recording_program
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import device_guard, mixed_devices
from oarlock._model.input_spec import InputSpec
from oarlock._model.jit.arguments import first_positions, kind_of
from oarlock._model.jit.nests import flatten_call, lend_as_tensors
from oarlock._model.jit.rerun import Deferral, Rerun
from oarlock._model.jit.traced_call import TracedCall
from oarlock._model.jit.variants import Variants
from oarlock._model.layer import Layer
from oarlock._ops.creation import to_tensor
from oarlock._ops.real_paddle import refuse_real_paddle

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from oarlock._kernel.executor.executor import PreparedProgram
    from oarlock._kernel.ir.program import Program

Model = TypeVar("Model", bound=Layer)

_KINDS_KEPT = 32  # of arguments
_SPEC = operator.attrgetter("_storage.spec")


@overload
def to_static(  # type: ignore[overload-overlap]  # a Layer is callable too
    function: Model,
    input_spec: Sequence[Any] | None = None,
    build_strategy: None = None,
    backend: None = None,
    *,
    full_graph: bool = True,
) -> Model: ...
@overload
def to_static(
    function: Callable[..., Any],
    input_spec: Sequence[Any] | None = None,
    build_strategy: None = None,
    backend: None = None,
    *,
    full_graph: bool = True,
) -> StaticFunction: ...
@overload
def to_static(
    function: None = None,
    input_spec: Sequence[Any] | None = None,
    build_strategy: None = None,
    backend: None = None,
    *,
    full_graph: bool = True,
) -> Callable[[Any], Any]: ...
def to_static(
    function: Any = None,
    input_spec: Sequence[Any] | None = None,
    build_strategy: None = None,
    backend: None = None,
    *,
    full_graph: bool = True,
) -> Any:
    """Make a function, or a Layer's `forward`, run as prepared plans. It may be a whole training step.

    Args:
        function: A function or a Layer. A Layer is changed and returned. Leave it out to get a decorator.
        input_spec: An `InputSpec` for each tensor argument. With free sizes, new shapes need no new trace.
        build_strategy: Must be `None`.
        backend: Must be `None`.
        full_graph: Has no effect: the answer is eager mode's, whether or not one plan can give it.
    """
    require_choice("build_strategy", build_strategy, None)
    require_choice("backend", backend, None)
    require_choice("full_graph", full_graph, True, False)
    refuse_real_paddle(function, input_spec)
    if function is None:
        return functools.partial(to_static, input_spec=input_spec)
    if isinstance(function, Layer):
        function.forward = StaticFunction(function.forward, input_spec)  # type: ignore[method-assign]
        return function
    if not callable(function):
        raise TypeError(f"to_static takes a function or a Layer, not {type(function).__name__}")
    return StaticFunction(function, input_spec)


def _specs_in(item: object) -> list[InputSpec]:
    if isinstance(item, list | tuple | dict):
        return [
            spec for part in (item.values() if isinstance(item, dict) else item) for spec in _specs_in(part)
        ]
    if isinstance(item, Tensor):
        return [InputSpec.from_tensor(item)]
    return [item] if isinstance(item, InputSpec) else []


def _device_of(tensors: Sequence[Tensor]) -> str:
    first, *others = list(dict.fromkeys(tensor.place.device for tensor in tensors)) or [current_device()]
    if others:
        raise mixed_devices("a to_static function", first, others[0])
    return first


class StaticFunction:
    """What `to_static` makes of a function.

    Attributes:
        dygraph_function: The function itself, which runs eagerly.
        trace_count: How many traces have been made of it.
    """

    untraced_members = ("trace_count", "_specs", "_kinds", "_last_call", "_deferral", "_tracing", "_reruns")

    def __init__(self, function: Callable[..., Any], input_spec: Sequence[Any] | None = None) -> None:
        self._specs: list[InputSpec] = _specs_in(input_spec)
        if isinstance(function, StaticFunction):
            self._specs = self._specs or function._specs
            function = function.dygraph_function
        functools.update_wrapper(self, function, updated=())
        self.dygraph_function: Callable[..., Any] = function
        self.trace_count = 0
        self._kinds: LRU[Hashable, Variants] = LRU(_KINDS_KEPT)
        self._last_call: TracedCall | Rerun | None = None
        self._deferral = Deferral()
        self._tracing, self._reruns = threading.RLock(), 0
        self._attribute = getattr(function, "__name__", "forward")

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> StaticFunction:
        """As a method, it has traces of its own for each object."""
        if instance is None:
            return self
        bound = StaticFunction(self.dygraph_function.__get__(instance, owner), self._specs)
        if inspect.getattr_static(type(instance), self._attribute, None) is self:  # and not through super()
            bound = vars(instance).setdefault(self._attribute, bound)
        return bound

    def __deepcopy__(self, memo: dict[int, Any]) -> StaticFunction:
        return StaticFunction(copy.deepcopy(self.dygraph_function, memo), self._specs)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if recording_program() is not None or thread.batch is not None:
            return self.dygraph_function(*arguments, **options)
        if options:  # however they are passed, tensors meet their specs in the order of the signature
            bound = inspect.signature(self.dygraph_function).bind(*arguments, **options)
            arguments, options = bound.args, bound.kwargs
        tensors: list[Any] = []
        structure = flatten_call(arguments, options, tensors)
        if has_arrays := not all(map(isinstance, tensors, itertools.repeat(Tensor))):
            tensors = [one if isinstance(one, Tensor) else to_tensor(one) for one in tensors]
        if process.has_other_devices and (device := _device_of(tensors)) != current_device():
            with device_guard(device):
                return self(*arguments, **options)
        specs = list(map(_SPEC, tensors))
        if len(specs) < len(self._specs):
            raise TypeError(f"input_spec describes {len(self._specs)} tensors, but the call has {len(specs)}")

        if thread.condition is not None or thread.backward is not None:
            reason: str | None = "it is called under only_if, or during a backward"
        else:
            settings = (thread.grad_enabled, thread.converter, current_device(), process.plugin_stamp)
            key = (*specs[len(self._specs) :], *map(kind_of, tensors), first_positions(tensors), *settings)
            variants = self._kinds.peek(key)
            if variants is None or (call := variants.find(structure)) is None:
                variants, call = self._trace(key, structure, tensors)
            reason = variants.reason if call is None else call.obstacle(tensors)
            if call is not None and reason is None:
                self._last_call = call
                if not call.accumulates:
                    return call(tensors)
                with gradient_lock:  # as in eager mode, another thread's gradients must not be lost
                    if call.finds_gradients_as_traced():
                        return call(tensors)
        self._last_call = rerun = Rerun(reason or "another thread has changed its gradients", specs, [])
        if not has_arrays:
            return self._rerun(arguments, options, rerun)
        with ExitStack() as afterwards:
            arguments, options = lend_as_tensors((arguments, options), afterwards)
            return self._rerun(arguments, options, rerun)

    def _trace(
        self, key: Hashable, structure: Hashable, tensors: Sequence[Tensor]
    ) -> tuple[Variants, TracedCall | None]:
        with self._tracing:
            if key not in self._kinds:
                self._kinds[key] = Variants(at_once=self.trace_count < _KINDS_KEPT)
            variants = self._kinds[key]
            # A failed trace puts the state back, which would undo the work of a call in another thread.
            if self._reruns:
                return variants, None
            call = variants.trace(self.dygraph_function, structure, tensors, self._specs)
            self.trace_count += call is not None
            return variants, call

    def _rerun(self, arguments: Any, options: Any, rerun: Rerun) -> Any:
        with self._tracing:
            self._reruns += 1
        try:
            return self._deferral.call(self.dygraph_function, arguments, options, rerun.plans)
        finally:
            with self._tracing:
                self._reruns -= 1

    def _last(self) -> TracedCall | Rerun:
        if self._last_call is None:
            raise RuntimeError(f"{self._attribute} has not been traced yet; call it first")
        return self._last_call

    @property
    def input_spec(self) -> list[InputSpec] | None:
        """What `to_static` was given, or else what the last call had."""
        last = self._last_call
        if self._specs or last is None:
            return self._specs or None
        if isinstance(last, Rerun):
            return [InputSpec(*spec) for spec in last.specs]
        return [InputSpec.from_tensor(feed) for feed in last.arguments.feeds]

    @property
    def rerun_reason(self) -> str | None:
        """Why the last call ran the function's Python, or `None` if a trace stood for it."""
        last = self._last()
        return last.reason if isinstance(last, Rerun) else None

    def program(self) -> Program:
        """What was recorded for the last call. If that ran several plans, the longest one's."""
        return self._last().program

    def plan(self) -> PreparedProgram | Rerun:
        """What the last call ran. Print it to see the steps and their kernels, and any `rerun_reason`."""
        last = self._last()
        return last if isinstance(last, Rerun) else last.plan
