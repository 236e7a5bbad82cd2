"""What `hook_recorder` gives."""

from __future__ import annotations

import inspect
import itertools
from typing import TYPE_CHECKING, Any

import attrs

from oarlock import Tensor, hookimpl

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence


@attrs.frozen(eq=False, repr=False)
class HookCall:
    """One call of a hook. Its arguments are attributes too, as in `call.grad`.

    Attributes:
        name: The hook's, or the spy's.
        arguments: By name. A spy's are `args`, a tuple.
    """

    name: str
    arguments: Mapping[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name == "arguments" or name not in self.arguments:
            raise AttributeError(f"this call has no argument {name!r}")
        return self.arguments[name]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={_shown(one)}' for name, one in self.arguments.items())})"


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, Tensor):
        return value.name
    return (
        repr(value) if value is None or isinstance(value, str | int | float | dict) else type(value).__name__
    )


def _same(one: object, other: object) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return one is other or (not any(isinstance(x, Tensor) for x in (one, other)) and (one == other) is True)


class RecordingPlugin:
    def __init__(self, calls: list[HookCall]) -> None:
        self._calls = calls

    def _record(self, name: str, **arguments: object) -> None:
        self._calls.append(HookCall(name, arguments))

    # Last in the chain, to see what the others make of the gradient. Elsewhere first, in case one raises.
    @hookimpl(trylast=True)
    def oarlock_gradient(self, tensor: object, grad: object) -> None:
        self._record("oarlock_gradient", tensor=tensor, grad=grad)

    @hookimpl(tryfirst=True)
    def oarlock_reduce(self, tensor: object) -> None:
        self._record("oarlock_reduce", tensor=tensor)

    @hookimpl(tryfirst=True)
    def oarlock_backward_final(self, leaves: object) -> None:
        self._record("oarlock_backward_final", leaves=leaves)

    @hookimpl(tryfirst=True)
    def oarlock_optimizer_step_pre(self, optimizer: object, parameters: object) -> None:
        self._record("oarlock_optimizer_step_pre", optimizer=optimizer, parameters=parameters)

    @hookimpl(tryfirst=True)
    def oarlock_optimizer_step(self, optimizer: object, parameters: object) -> None:
        self._record("oarlock_optimizer_step", optimizer=optimizer, parameters=parameters)

    @hookimpl(tryfirst=True)
    def oarlock_save_pre(self, layer: object, input_spec: object, configs: dict[str, Any]) -> None:
        self._record("oarlock_save_pre", layer=layer, input_spec=input_spec, configs=dict(configs))

    @hookimpl(tryfirst=True)
    def oarlock_load_post(self, layer: object) -> None:
        self._record("oarlock_load_post", layer=layer)


class HookRecorder:
    """The calls of the hooks that mark events, and of spies. A name that is neither is an error.

    Attributes:
        calls: In the order in which they came.
    """

    def __init__(self) -> None:
        self.calls: list[HookCall] = []
        self._known = [name for name in vars(RecordingPlugin) if name.startswith("oarlock_")]

    @property
    def names(self) -> list[str]:
        """The name of each call."""
        return [call.name for call in self.calls]

    def spy(self, name: str, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """A hook for one object, such as `register_hook` takes. It is recorded, and then calls `function`."""
        self._known.append(name)

        def hook(*args: Any) -> Any:
            self.calls.append(HookCall(name, {"args": args}))
            return None if function is None else function(*args)

        return hook

    def clear(self) -> None:
        """Forget the calls so far."""
        self.calls.clear()

    def calls_to(self, name: str, /, **arguments: object) -> list[HookCall]:
        """The calls of one hook that had these arguments. Tensors must be the very same."""
        self._require_known([name])
        hook = getattr(RecordingPlugin, name, None)
        known = list(inspect.signature(hook).parameters)[1:] if hook else ["args"]
        for key in sorted(arguments.keys() - set(known)):
            raise ValueError(f"{name} has no argument {key!r}; it has {known}")
        return [
            call
            for call in self.calls
            if call.name == name and all(_same(getattr(call, key), one) for key, one in arguments.items())
        ]

    def assert_called(self, name: str, /, times: int | None = None, **arguments: object) -> None:
        """Assert that there are such calls: at least one, or exactly `times`."""
        __tracebackhide__ = True
        count = len(self.calls_to(name, **arguments))
        if not count if times is None else count != times:
            wanted = "at least 1" if times is None else times
            raise AssertionError(
                f"expected {wanted} of {HookCall(name, arguments)}, but got {count}.{self._listing()}"
            )

    def assert_not_called(self, name: str, /, **arguments: object) -> None:
        """Assert that there is no such call."""
        __tracebackhide__ = True
        self.assert_called(name, 0, **arguments)

    def assert_order(self, *names: str) -> None:
        """Assert that these hooks fired in just this order. Others are ignored, and a run counts as one."""
        __tracebackhide__ = True
        self._require_known(names)
        actual = _without_repeats([name for name in self.names if name in names])
        if actual != _without_repeats(names):
            raise AssertionError(f"expected the order {list(names)}, but got {actual}.{self._listing()}")

    def _require_known(self, names: Sequence[str]) -> None:
        __tracebackhide__ = True
        if not names or not set(names) <= set(self._known):
            raise ValueError(f"{list(names)} must be among the recorded hooks and spies: {self._known}")

    def _listing(self) -> str:
        lines = "".join(f"\n  {number}. {call}" for number, call in enumerate(self.calls, 1))
        return f" The calls were:{lines}" if lines else " No hook was called."


def _without_repeats(names: Sequence[str]) -> list[str]:
    return [name for name, _ in itertools.groupby(names)]
