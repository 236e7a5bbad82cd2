"""Turning differentiation off and on, for this thread."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, Self, overload

from oarlock._kernel.base.state import thread


class _GradMode(ContextDecorator):
    enables: bool

    @overload
    def __new__(cls) -> Self: ...
    @overload
    def __new__(cls, function: Callable[..., Any]) -> Any: ...
    def __new__(cls, function: Any = None) -> Any:
        mode = super().__new__(cls)
        mode._before = []
        return mode if function is None else mode(function)  # Paddle allows a bare `@no_grad`

    _before: list[bool]

    def _recreate_cm(self) -> Self:
        return type(self)()  # a function may be running in several threads

    def __enter__(self) -> None:
        self._before.append(thread.grad_enabled)
        thread.grad_enabled = self.enables

    def __exit__(self, *exception: object) -> None:
        thread.grad_enabled = self._before.pop()


class no_grad(_GradMode):
    """A block, or a decorated function, whose ops are not differentiated."""

    enables = False


class enable_grad(_GradMode):
    """A block, or a decorated function, whose ops are differentiated even inside `no_grad`."""

    enables = True


class set_grad_enabled:
    """Turn differentiation on or off: from now on or, in a `with`, for that block."""

    def __init__(self, mode: bool) -> None:
        self._before, thread.grad_enabled = thread.grad_enabled, bool(mode)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        thread.grad_enabled = self._before


def is_grad_enabled() -> bool:
    """Whether this thread's ops are differentiated."""
    return thread.grad_enabled
