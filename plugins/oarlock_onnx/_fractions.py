"""Sizes that were cast to floats. They are followed for as long as floating-point arithmetic is exact."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from oarlock.extension.ops import Dim, Size, larger

if TYPE_CHECKING:
    from collections.abc import Callable

_FINEST = 1 << 6  # the largest denominator; with it, sizes up to 2 ** 18 keep all of their bits in float32


class UndecidedError(Exception):
    """The result depends on what the free sizes will be, so it has to be computed at run time."""


@attrs.frozen
class Ratio:
    """A quotient of sizes, of which at least one is free. Neither is negative unless the other is an int."""

    numerator: Size
    denominator: Size


class _Exact(NamedTuple):
    numerator: Size
    denominator: int  # a power of two


def _exact(item: Any) -> _Exact:
    if isinstance(item, Dim | int):
        return _Exact(item, 1)
    if isinstance(item, Ratio):
        numerator, denominator = item.numerator, item.denominator
    elif abs(item) < 2**24:
        numerator, denominator = float(item).as_integer_ratio()
    else:
        raise UndecidedError
    if not isinstance(denominator, int) or _FINEST % denominator:
        raise UndecidedError
    return _Exact(numerator, denominator)


def whole(item: Any) -> Size:
    """The size that it is equal to."""
    numerator, denominator = _exact(item)
    if denominator != 1:
        raise UndecidedError
    return numerator


def _ratio(numerator: Size, denominator: Size) -> Size | Ratio | float:
    is_positive = larger(denominator, 0) == denominator != 0
    if not is_positive or (isinstance(denominator, Dim) and larger(numerator, 0) != numerator):
        raise UndecidedError
    if isinstance(numerator, int) and isinstance(denominator, int):
        return numerator / denominator
    if isinstance(denominator, int) and numerator // denominator * denominator == numerator:
        return numerator // denominator
    return Ratio(numerator, denominator)


def _sum(first: _Exact, second: _Exact, sign: int) -> Size | Ratio | float:
    common = max(first.denominator, second.denominator)
    left, right = (one.numerator * (common // one.denominator) for one in (first, second))
    return _ratio(left + sign * right, common)


def _on_exact(function: Callable[[_Exact, _Exact], Any]) -> Callable[[Any, Any], Any]:
    return lambda first, second: function(_exact(first), _exact(second))


def as_pair(item: Any) -> tuple[Size, Size]:
    """A numerator and a denominator."""
    return (item.numerator, item.denominator) if isinstance(item, Ratio) else _exact(item)


def _floor(item: Any) -> Size:
    numerator, denominator = as_pair(item)
    return numerator // denominator


def _ceil(item: Any) -> Size:
    numerator, denominator = as_pair(item)
    return (numerator + denominator - 1) // denominator


ON_FLOATS: dict[str, Callable[..., Any]] = {
    "Add": _on_exact(lambda first, second: _sum(first, second, 1)),
    "Sub": _on_exact(lambda first, second: _sum(first, second, -1)),
    "Mul": _on_exact(lambda x, y: _ratio(x.numerator * y.numerator, x.denominator * y.denominator)),
    "Div": _on_exact(lambda x, y: _ratio(x.numerator * y.denominator, x.denominator * y.numerator)),
    "Floor": _floor,
    "Ceil": _ceil,
}
