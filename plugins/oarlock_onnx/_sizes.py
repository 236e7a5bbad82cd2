"""Arithmetic on shapes, done while the graph is translated, so that none of it is left to run."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import Dim, Size, larger, smaller
from oarlock.extension.programs import eager_mode
from oarlock_onnx._fractions import ON_FLOATS, Ratio, UndecidedError, as_pair, whole

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from numpy.typing import NDArray


@attrs.frozen(eq=False)
class Sizes:
    """Numbers of which some are free sizes or, in a floating-point dtype, ratios of them."""

    items: NDArray[Any]
    dtype: np.dtype[Any]

    def as_tensor(self) -> Tensor:
        if self.dtype.kind != "f":
            return oarlock.to_tensor(self.items.tolist(), self.dtype)
        numbers = [
            oarlock.full([], one.numerator, self.dtype) / oarlock.full([], one.denominator, self.dtype)
            if isinstance(one, Ratio)
            else oarlock.full([], one, self.dtype)
            for one in self.items.flat
        ]
        return oarlock.stack(numbers).reshape(self.items.shape) if self.items.ndim else numbers[0]


def sizes_or_constant(items: Any, dtype: Any = "int64") -> Sizes | Tensor:
    array = np.array(items, object)
    if any(isinstance(item, Dim | Ratio) for item in array.flat):
        return Sizes(array, np.dtype(dtype))
    with eager_mode():
        return oarlock.to_tensor(array.astype(dtype))


def items_of(value: Sizes | Tensor) -> NDArray[Any]:
    return value.items if isinstance(value, Sizes) else value.numpy().astype(object)


def is_negative(size: Size) -> bool:
    if larger(size, 0) == size:
        return False
    if smaller(size, -1) == size:
        return True
    raise UndecidedError


def _quotient(total: Size, part: Size) -> Size:
    """ONNX rounds towards zero."""
    if total // part * part == total or (larger(total, 0) == total and larger(part, 0) == part):
        return total // part
    magnitude = larger(total, 0) // _magnitude(part) - larger(-total, 0) // _magnitude(part)
    return magnitude * (1 - 2 * smaller(larger(-part, 0), 1))  # the sign of `part`


def _power(base: Size, exponent: Size) -> Size:
    if isinstance(exponent, Dim) or exponent not in (1, 2, 3):
        raise UndecidedError
    product: Size = math.prod([base] * int(exponent))
    return product


def _magnitude(size: Size) -> Size:
    return larger(size, -size)


def _equal(first: Size, second: Size) -> bool:
    if first == second:
        return True
    if is_negative(-_magnitude(first - second)):
        return False
    raise UndecidedError


_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": lambda total, part: total - total // part * part,
    "Pow": _power,
    "Neg": operator.neg,
    "Abs": _magnitude,
    "Max": lambda *sizes: functools.reduce(larger, sizes),
    "Min": lambda *sizes: functools.reduce(smaller, sizes),
}
_COMPARISONS: dict[str, Callable[..., bool]] = {
    "Equal": _equal,
    "Less": lambda first, second: is_negative(first - second),
    "LessOrEqual": lambda first, second: not is_negative(second - first),
    "Greater": lambda first, second: is_negative(second - first),
    "GreaterOrEqual": lambda first, second: not is_negative(first - second),
}
# The ops that only move elements, and the inputs whose elements they move.
_MOVED = dict.fromkeys(
    ("Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    slice(1),
) | {"Concat": slice(None), "Where": slice(1, 3)}


def _on_floats(op: str, inputs: Sequence[Any], attributes: dict[str, Any], dtype: Any) -> Sizes | Tensor:
    if op == "Cast" and attributes["to"] in ("int32", "int64"):
        truncated = np.frompyfunc(lambda item: _quotient(*as_pair(item)), 1, 1)
        return sizes_or_constant(truncated(inputs[0].items), attributes["to"])
    if op == "Range":
        start, limit, step = (whole(items_of(one).item()) for one in inputs)
        if isinstance(step, int):
            return oarlock.arange(start, limit, step, dtype)
    if op not in ON_FLOATS:
        raise UndecidedError
    return sizes_or_constant(np.frompyfunc(ON_FLOATS[op], len(inputs), 1)(*map(items_of, inputs)), dtype)


def fold(
    op: str, inputs: Sequence[Any], attributes: dict[str, Any], run: Callable[[list[Any]], list[Tensor]]
) -> list[Sizes | Tensor]:
    """The results of an op on sizes and constants. `run` computes it on constants alone."""
    dtype = next(one.dtype for one in inputs if isinstance(one, Sizes))
    if op == "Cast" and attributes["to"] in ("float32", "float64") and dtype.kind != "f":
        return [Sizes(inputs[0].items, attributes["to"])]
    if op == "Cast" and attributes["to"] == dtype:
        return [inputs[0]]
    if dtype.kind == "f" and op not in _MOVED:
        return [_on_floats(op, inputs, attributes, dtype)]
    if (op in _ARITHMETIC and not attributes.get("fmod")) or op in _COMPARISONS:
        each = np.frompyfunc((_ARITHMETIC | _COMPARISONS)[op], len(inputs), 1)
        return [sizes_or_constant(each(*map(items_of, inputs)), dtype if op in _ARITHMETIC else "bool")]
    if op == "Cast" and attributes["to"] in ("int32", "int64"):
        return [Sizes(inputs[0].items, attributes["to"])]
    if op == "ReduceProd" and inputs[0].items.ndim == 1 and not attributes.get("noop_with_empty_axes"):
        product = math.prod(inputs[0].items)
        return [sizes_or_constant([product] if attributes.get("keepdims", 1) else product, dtype)]
    if op not in _MOVED:
        raise UndecidedError
    # Number the elements, move the numbers, and look them up.
    table: list[Size] = []
    numbered = list(inputs)
    for position in range(len(inputs))[_MOVED[op]]:
        items = items_of(inputs[position])
        numbered[position] = sizes_or_constant(np.arange(items.size).reshape(items.shape) + len(table))
        table += items.flat
    if any(isinstance(one, Sizes) for one in numbered):
        raise UndecidedError
    return [sizes_or_constant(np.array(table, object)[one.numpy()], dtype) for one in run(numbered)]
