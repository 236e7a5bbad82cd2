"""Arguments that many of Paddle's functions share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from oarlock._kernel import tensor as tensors
from oarlock._kernel.state import current_device, overriding, process, thread

if TYPE_CHECKING:
    Arguments = ParamSpec("Arguments")
    Rest = ParamSpec("Rest")
    Result = TypeVar("Result", covariant=True)

    class Named(Protocol[Arguments, Result]):
        """Typing cannot add a keyword to a signature, so a call with `name=` is checked less."""

        __name__: str

        @overload
        def __call__(self, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result: ...
        @overload
        def __call__(self, /, *arguments: Any, name: str | None, **options: Any) -> Result: ...
        def __get__(
            self: Named[Concatenate[Any, Rest], Result], tensor: Any, owner: Any
        ) -> Named[Rest, Result]: ...


def device_apart(arguments: Sequence[object]) -> str | None:
    """Where the first argument, or its first item, is, if that is a tensor away from the current device."""
    first = arguments[0] if arguments else None
    first = first[0] if isinstance(first, list | tuple) and first else first
    if isinstance(first, tensors.Tensor) and first._storage.value is None:
        return None if first._storage.device == current_device() else first._storage.device
    return None


def named(function: Callable[Arguments, Result]) -> Named[Arguments, Result]:
    """Give `function` Paddle's `name=` keyword, which names its (first) result for printing and fetching.

    The tensors that it makes for itself, such as a mask, are made beside its first argument.
    """

    @functools.wraps(function)
    def call(*arguments: Any, name: str | None = None, **options: Any) -> Any:
        if process.has_other_devices and (device := device_apart(arguments or [*options.values()])):
            with overriding(thread, device=device):
                return call(*arguments, name=name, **options)
        result: Any = function(*arguments, **options)
        if name is None:
            return result
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        several = not isinstance(result, tensors.Tensor)
        first = result[0] if several else result
        if any(first is given for given in (*arguments, *options.values())):
            first = first.clone()
        first._rename(name)
        return type(result)([first, *result[1:]]) if several else first

    return cast("Named[Arguments, Result]", call)


def require_choice(argument: str, value: object, *choices: object) -> None:
    """Refuse a value that is wrong, or that Paddle supports and oarlock does not."""
    plain = value is None or isinstance(value, str | int | float)
    if not plain or value not in choices:
        raise ValueError(f"{argument}={value!r} is not supported; use {' or '.join(map(repr, choices))}")
