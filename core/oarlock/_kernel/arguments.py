"""Arguments that many of Paddle's functions share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from oarlock._kernel import tensor as tensors

Function = TypeVar("Function", bound=Callable[..., Any])


def named(function: Function) -> Function:
    """Give `function` Paddle's `name=` keyword, which names its (first) result for printing and fetching."""

    @functools.wraps(function)
    def call(*arguments: Any, name: str | None = None, **options: Any) -> Any:
        result = function(*arguments, **options)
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

    return cast("Function", call)


def require_choice(argument: str, value: object, *choices: object) -> None:
    """Refuse a value that is wrong, or that Paddle supports and oarlock does not."""
    plain = value is None or isinstance(value, str | int | float)
    if not plain or value not in choices:
        raise ValueError(f"{argument}={value!r} is not supported; use {' or '.join(map(repr, choices))}")
