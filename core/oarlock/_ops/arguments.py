"""Arguments that many of Paddle's functions share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from oarlock._kernel.base.shapes import is_several
from oarlock._kernel.base.state import overriding, process, thread
from oarlock._kernel.ir.dispatch import device_apart
from oarlock._kernel.ir.tensor import Tensor
from oarlock._ops.real_paddle import explain_real_paddle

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


def named(function: Callable[Arguments, Result]) -> Named[Arguments, Result]:
    """Give `function` Paddle's `name=` keyword, which names its (first) result for printing and fetching.

    Tensors that it creates, such as a mask, go on the device of its first argument.
    """

    @functools.wraps(function)
    def call(*arguments: Any, name: str | None = None, **options: Any) -> Any:
        if process.has_other_devices and (device := device_apart(arguments or [*options.values()])):
            with overriding(thread, device=device):
                return call(*arguments, name=name, **options)
        try:
            result: Any = function(*arguments, **options)
        except Exception as error:
            explain_real_paddle(error)
            raise
        if name is None:
            return result
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        several = not isinstance(result, Tensor)
        first = result[0] if several else result
        if any(first is given for given in (*arguments, *options.values())):
            first = first.clone()
        first._rename(name)
        return type(result)([first, *result[1:]]) if several else first

    return cast("Named[Arguments, Result]", call)


def as_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= operator.index(axis) < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return int(axis) % rank


def as_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """Sorted axes counted from the front. As in Paddle, `None` and `[]` both mean all of them."""
    if axis is None:
        return tuple(range(rank))
    if type(axis) is int:
        return (as_axis(axis, rank or 1),)[:rank]
    if type(axis) is range and axis.step == 1 and 0 <= axis.start < axis.stop <= rank:
        return tuple(axis)
    given = list(axis) if is_several(axis) else [axis]
    axes = sorted(as_axis(one, rank or 1) for one in given)
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis {given} names an axis twice")
    return tuple(axes if axes and rank else range(rank))
