"""Shapes, whose sizes may be symbols that are only known when a program runs."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn, TypeAlias

import attrs

from oarlock._kernel.dtypes import DType
from oarlock._kernel.state import thread


@attrs.frozen(repr=False)
class Dim:
    """A size that is known only at run time: a factor times one or more named symbols."""

    symbols: tuple[str, ...]
    factor: Fraction = Fraction(1)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Dim):
            return Dim(tuple(sorted(self.symbols + other.symbols)), self.factor * other.factor)
        if isinstance(other, int):
            return Dim(self.symbols, self.factor * other) if other else 0
        return NotImplemented

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))

    def _unknown(self, *_: object) -> NoReturn:
        raise TypeError(
            f"the size {self} is not known until the program runs, so Python cannot count or branch with "
            "it; pass it to ops as it is, or declare a fixed size in place of None"
        )

    __bool__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


class Spec(NamedTuple):
    """What is known of a tensor without its values."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def element_count(shape: Iterable[Size]) -> Size:
    """How many elements a shape holds."""
    count: Size = 1
    for size in shape:
        count = count * size
    return count


def divide_sizes(total: Size, part: Size) -> Size | None:
    """`total / part`, or `None` where no size can express that."""
    above, below = (size if isinstance(size, Dim) else Dim((), Fraction(size)) for size in (total, part))
    if below.factor == 0 or Counter(below.symbols) - Counter(above.symbols):
        return None
    symbols = tuple(sorted((Counter(above.symbols) - Counter(below.symbols)).elements()))
    factor = above.factor / below.factor
    if symbols:
        return Dim(symbols, factor)
    return int(factor) if factor.denominator == 1 else None


def same_size(first: Size, second: Size) -> Size | None:
    """For shape rules: the size that both must be, or `None` if they cannot be equal.

    Where that depends on a symbol, it is checked when the program is fed.
    """
    if first == second:
        return first
    if thread.requirements is None or not (isinstance(first, Dim) or isinstance(second, Dim)):
        return None
    thread.requirements.append((first, second))
    return first if isinstance(second, Dim) else second


def same_spec(first: Spec, second: Spec) -> bool:
    """Whether two specs are equal, or will be checked to be as in `same_size`."""
    if first.dtype != second.dtype or len(first.shape) != len(second.shape):
        return False
    return first.shape == second.shape or None not in map(same_size, first.shape, second.shape)


def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    """NumPy's broadcasting. Only a literal 1 stretches, so that a gradient knows which axes to sum."""
    if first == second or not second:
        return first
    rank = max(len(first), len(second))
    sizes = []
    for a, b in zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True):
        size = b if a == 1 else a if b == 1 else same_size(a, b)
        if size is None:
            raise ValueError(f"shapes {list(first)} and {list(second)} do not broadcast: {a} against {b}")
        sizes.append(size)
    return tuple(sizes)


def as_shape(sizes: Iterable[Size]) -> Shape:
    """A user's list of sizes, none of them negative."""
    shape = tuple(size if isinstance(size, Dim) else operator.index(size) for size in sizes)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"shape {list(shape)} has a negative size; to follow a tensor, use its .shape")
    return shape


def as_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= operator.index(axis) < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return int(axis) % rank


def resolve(item: Any, sizes: Mapping[str, Any]) -> Any:
    """`item` with every `Dim` replaced by its size, inside tuples and dicts too."""
    if isinstance(item, Dim):
        product = math.prod(sizes[symbol] for symbol in item.symbols) * item.factor.numerator
        size = divide_sizes(product, item.factor.denominator) if item.factor.denominator > 1 else product
        if size is None:
            known = ", ".join(f"{symbol} is {sizes[symbol]}" for symbol in item.symbols)
            raise ValueError(f"the size {item} must be a whole number, but {known}")
        return size
    if isinstance(item, tuple):
        return tuple(resolve(part, sizes) for part in item)
    if isinstance(item, Mapping):
        return {key: resolve(part, sizes) for key, part in item.items()}
    return item


def symbols_in(item: object) -> Iterator[str]:
    """The symbols that `resolve` would need for `item`."""
    if isinstance(item, Dim):
        yield from item.symbols
    elif isinstance(item, tuple | Mapping):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from symbols_in(part)
