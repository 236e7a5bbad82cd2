"""jit.to_static: a function that is traced once for each kind of call, and then runs as a plan."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, TypeVar, overload

from oarlock._kernel.arguments import require_choice
from oarlock._kernel.jit.arguments import kind_of
from oarlock._kernel.jit.nests import flatten
from oarlock._kernel.jit.traced_call import TracedCall
from oarlock._kernel.layer import Layer
from oarlock._kernel.plugins.backends import device_guard, mixed_devices
from oarlock._kernel.state import current_device, process, thread
from oarlock._kernel.static.inputs import InputSpec
from oarlock._kernel.static.modes import recording_program
from oarlock._kernel.tensor import Tensor

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from oarlock._kernel.static.executor import PreparedProgram
    from oarlock._kernel.static.program import Program

Model = TypeVar("Model", bound=Layer)

_KINDS_KEPT = 32  # of arguments
_TRACES_KEPT = 8  # for each kind: training and testing, gradients present or not, and so on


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
    """Make a function, or a Layer's `forward`, run as one prepared plan. It may be a whole training step.

    Args:
        function: A function or a Layer. A Layer is changed and returned. Leave it out to get a decorator.
        input_spec: An `InputSpec` for each tensor argument. With free sizes, new shapes need no new trace.
        build_strategy: Must be `None`.
        backend: Must be `None`.
        full_graph: Must be true: a function never falls back to eager mode.
    """
    require_choice("build_strategy", build_strategy, None)
    require_choice("backend", backend, None)
    require_choice("full_graph", full_graph, True)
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
        trace_count: How often it has been traced.
    """

    def __init__(self, function: Callable[..., Any], input_spec: Sequence[Any] | None = None) -> None:
        self._specs: list[InputSpec] = _specs_in(input_spec)
        if isinstance(function, StaticFunction):
            self._specs = self._specs or function._specs
            function = function.dygraph_function
        functools.update_wrapper(self, function, updated=())
        self.dygraph_function: Callable[..., Any] = function
        self.trace_count = 0
        self._traces: OrderedDict[Hashable, list[TracedCall]] = OrderedDict()
        self._last: TracedCall | None = None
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
        if recording_program() is not None:
            return self.dygraph_function(*arguments, **options)
        if options:  # however they are passed, tensors meet their specs in the order of the signature
            bound = inspect.signature(self.dygraph_function).bind(*arguments, **options)
            arguments, options = bound.args, bound.kwargs
        tensors: list[Tensor] = []
        structure = flatten((arguments, options), tensors)
        if process.has_other_devices and (device := _device_of(tensors)) != current_device():
            with device_guard(device):
                return self(*arguments, **options)
        exact = [tensor._storage.spec for tensor in tensors[len(self._specs) :]]
        settings = (thread.grad_enabled, thread.converter, current_device(), process.plugin_stamp)
        key = (structure, *exact, *map(kind_of, tensors), *settings)
        for call in self._traces.get(key, ()):
            if call.guards.hold():
                break
        else:
            call = self._trace(key, structure, tensors)
        self._last = call
        return call(tensors)

    def _trace(self, key: Hashable, structure: Hashable, tensors: Sequence[Tensor]) -> TracedCall:
        if len(tensors) < len(self._specs):
            raise TypeError(
                f"input_spec describes {len(self._specs)} tensors, but the call has {len(tensors)}"
            )
        specs = self._specs + [InputSpec.from_tensor(tensor) for tensor in tensors[len(self._specs) :]]
        call = TracedCall(self.dygraph_function, structure, tensors, specs)
        self._traces[key] = [call, *self._traces.pop(key, ())][:_TRACES_KEPT]
        if len(self._traces) > _KINDS_KEPT:
            self._traces.popitem(last=False)
        self.trace_count += 1
        if self.trace_count == _KINDS_KEPT:
            warnings.warn(
                f"{self._attribute} has been traced {_KINDS_KEPT} times, which is slow. Declare sizes that "
                "vary as None in input_spec, and pass numbers that vary as tensors",
                RuntimeWarning,
                stacklevel=3,
            )
        return call

    def _last_call(self) -> TracedCall:
        if self._last is None:
            raise RuntimeError(f"{self._attribute} has not been traced yet; call it first")
        return self._last

    @property
    def input_spec(self) -> list[InputSpec] | None:
        """What `to_static` was given, or else what the last call had."""
        if self._specs or self._last is None:
            return self._specs or None
        return [InputSpec.from_tensor(self._last.program.var(name)) for name in self._last.arguments.names]

    def program(self) -> Program:
        """What was recorded for the last call."""
        return self._last_call().program

    def plan(self) -> PreparedProgram:
        """What the last call ran. Print it to see the steps and their kernels."""
        return self._last_call().plan
