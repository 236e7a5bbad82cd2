"""Dim: a size that is only known when a program runs, with its arithmetic and its evaluation."""

from __future__ import annotations

import functools
import operator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from oarlock._kernel.base.expressions import Expression, fold, intern
from oarlock._kernel.base.polynomials import RULES, add, constant, expression, multiply, polynomial
from oarlock._kernel.base.state import process, thread

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, MutableMapping

    from oarlock._kernel.base.polynomials import Polynomial

_TOO_LARGE = 1 << 900  # or a few squarings in a damaged file could fill the memory


class Dim:
    """A free size: an expression in named symbols. It can be added, multiplied and divided with `//`.

    Expressions are simplified to a normal form, and two that have the same one compare equal.
    """

    __array_priority__ = 50

    def __init__(self, node: Expression) -> None:
        self._node = node

    @staticmethod
    def symbol(name: str) -> Dim:
        """The size called `name`."""
        return Dim(intern("symbol", str(name)))

    @property
    def name(self) -> str | None:
        """The symbol's name, if this is one symbol and nothing else."""
        return self._node.name

    @property
    def symbols(self) -> tuple[str, ...]:
        """The names of the symbols in it, sorted."""
        return self._node.symbols

    def rebuild(
        self, symbol: Callable[[str], Any], combine: Callable[[str, Any, Any], Any], cache: Any = None
    ) -> Any:
        """This size in other terms, for a backend or an exporter.

        `symbol(name)` gives each symbol's stand-in. `combine(function, first, second)` joins two stand-ins or
        ints by "add", "multiply", "floor_divide", "min" or "max". A subexpression is built once, also
        across calls that are given one dict as their `cache`.
        """
        built = {} if cache is None else cache

        def join(function: str, parts: list[Any]) -> Any:
            return functools.reduce(functools.partial(combine, function), parts) if parts else 0

        def broadcast(first: Any, second: Any) -> Any:
            return combine("min", combine("max", first, second), combine("multiply", first, second))

        def build(node: Expression) -> Any:
            if node.name is not None:
                return symbol(node.name)
            if node.kind != "sum":
                function = broadcast if node.kind == "broadcast" else functools.partial(combine, node.kind)
                return functools.reduce(function, [built[one] for one in node.operands])
            terms = [([built[one] for one in factors], n) for factors, n in node.terms]
            total = join("add", [join("multiply", one if one and n == 1 else [*one, n]) for one, n in terms])
            return total if node.divisor == 1 else combine("floor_divide", total, node.divisor)

        return fold(self._node, built, build)

    def _arithmetic(self, other: object, compute: Callable[[Polynomial, Polynomial], Polynomial]) -> Any:
        if isinstance(other, float):
            self._unknown()
        if not isinstance(other, int | np.integer | Dim):
            return NotImplemented
        result = from_polynomial(compute(to_polynomial(self), to_polynomial(other)))
        return shown(result) if ShownDim in (type(self), type(other)) else result

    def __add__(self, other: Size) -> Size:
        return self._arithmetic(other, add)  # type: ignore[no-any-return]

    def __mul__(self, other: Size) -> Size:
        return self._arithmetic(other, multiply)  # type: ignore[no-any-return]

    def __sub__(self, other: Size) -> Size:
        return self._arithmetic(other, lambda a, b: add(a, b, -1))  # type: ignore[no-any-return]

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __neg__(self) -> Size:
        return self * -1

    def __floordiv__(self, other: Size) -> Size:
        return self._arithmetic(other, RULES["floor_divide"])  # type: ignore[no-any-return]

    def __rfloordiv__(self, other: Size) -> Size:
        return self._arithmetic(other, lambda a, b: RULES["floor_divide"](b, a))  # type: ignore[no-any-return]

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __abs__(self) -> Size:
        magnitude = larger(as_size(self), -as_size(self))
        return shown(magnitude) if type(self) is ShownDim else magnitude

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self._node is other._node

    def __hash__(self) -> int:
        return self._node.digest

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._node,)

    def __repr__(self) -> str:
        return self._node.text

    def _unknown(self, *_: object) -> NoReturn:
        raise TypeError(
            f"the size {self} is not known until the program runs, so Python cannot count or branch with "
            "it; pass it to ops as it is, or declare a fixed size in place of None"
        )

    __bool__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = __pow__ = _unknown


class ShownDim(Dim):
    """A Dim as `Tensor.shape` shows it. While ops are recorded, a guess from `==` would bake in a branch."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | float | np.number | Dim):
            return NotImplemented
        if super().__eq__(other):
            return True
        if thread.trace is None and not isinstance(other, Dim) and other == -1:
            return True  # which is how Paddle shows a free size
        if thread.trace is not None or (process.static_mode if thread.records is None else thread.records):
            self._unknown()
        return False

    # Hashing it, printing it or asking its type tells it from an int, so a trace must know.

    def __hash__(self) -> int:
        if thread.trace is not None:
            thread.trace.inspected("a free size")
        return self._node.digest

    def __str__(self) -> str:
        if thread.trace is not None:
            thread.trace.inspected("a free size")
        return self._node.text

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # which `isinstance(size, int)` asks for
        if thread.trace is not None:
            thread.trace.inspected("a free size")
        return ShownDim


Size: TypeAlias = int | Dim


def shown(size: Size) -> Size:
    return ShownDim(size._node) if isinstance(size, Dim) else size


def as_size(size: Any) -> Size:
    """A user's whole number or free size, or a tensor that holds one."""
    if isinstance(size, Dim):
        return Dim(size._node) if type(size) is ShownDim else size
    if (
        type(size) is not int
        and (known := getattr(getattr(size, "_storage", None), "known", None)) is not None
    ):
        return as_size(known)
    return operator.index(size)


def to_polynomial(size: Any) -> Polynomial:
    return polynomial(size._node) if isinstance(size, Dim) else constant(operator.index(size))


def from_polynomial(total: Polynomial) -> Size:
    if any(total):
        return Dim(expression(total))
    if (number := total.get((), 0)).denominator != 1:
        raise ValueError(f"a size must be a whole number, but it is {number}")
    return int(number)


def never_negative(size: Size) -> bool:
    """Whether that is certain. Symbols are never negative."""
    return bool(RULES["never_negative"](to_polynomial(size)))


def smaller(first: Size, second: Size) -> Size:
    """`min`, for sizes that may be free."""
    if isinstance(first, Dim) or isinstance(second, Dim):
        return from_polynomial(RULES["min"](to_polynomial(first), to_polynomial(second)))
    return min(first, second)


def larger(first: Size, second: Size) -> Size:
    """`max`, for sizes that may be free. It is written with `min`, so that the two cancel in sums."""
    if not (isinstance(first, Dim) or isinstance(second, Dim)):
        return max(first, second)
    pair = to_polynomial(first), to_polynomial(second)
    return from_polynomial(add(add(*pair), RULES["min"](*pair), -1))


def broadcast_size(first: Size, second: Size) -> Size:
    """The size that two broadcast to, given that they do: the one that is not 1."""
    if isinstance(first, Dim) or isinstance(second, Dim):
        return from_polynomial(RULES["broadcast"](to_polynomial(first), to_polynomial(second)))
    return first if first == second else min(max(first, second), first * second)


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "broadcast": broadcast_size,
    "floor_divide": lambda total, part: 0 if total == 0 else total // part,
    "max": larger,
    "min": smaller,
}


class Sizes(dict[str, Any]):
    """The symbols' values, and a cache of what was evaluated from them: add symbols, but change none."""

    functions = FUNCTIONS

    def __init__(self, symbols: Any = (), /, **named: Any) -> None:
        super().__init__(symbols, **named)
        self.cache: MutableMapping[Expression, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Sizes, (dict(self),)  # a copy must not share the cache

    def _compute(self, node: Expression) -> Any:
        cache = self.cache
        if node.name is not None:
            return self[node.name]
        if node.kind != "sum":
            return functools.reduce(self.functions[node.kind], map(cache.__getitem__, node.operands))
        total: Any = 0
        for factors, term in node.terms:
            for factor in factors:
                term = term * cache[factor]
            total = total + term
        if node.divisor > 1 and isinstance(total, Dim):
            return from_polynomial(add({}, to_polynomial(total), Fraction(1, node.divisor)))
        if node.divisor > 1 and total % node.divisor:
            known = ", ".join(f"{symbol} is {self[symbol]}" for symbol in node.symbols)
            raise ValueError(f"the size {node.text} must be a whole number, but {known}")
        if type(total) is int and abs(total) > _TOO_LARGE:
            raise ValueError(f"the size {node.text} comes out far too large for a tensor")
        return total // node.divisor if node.divisor > 1 else total


def evaluate(size: Dim, sizes: Sizes) -> Any:
    """`size` with each symbol replaced by its entry in `sizes`, which may be free in turn."""
    if (value := sizes.cache.get(node := size._node)) is None:
        try:  # most often its operands are cached, and there is nothing to walk
            value = sizes.cache[node] = sizes._compute(node)
        except KeyError:
            value = None
    return fold(node, sizes.cache, sizes._compute) if value is None else value


def limits_of(size: Size) -> Iterator[tuple[Size, int]]:
    """Each free size that `size` clamps to a constant, as a slice of a table does, and that constant."""
    nodes: dict[Expression, None] = {}
    if isinstance(size, Dim):
        fold(size._node, nodes, lambda _: None)
    for node in reversed(nodes):
        (factors, count), *rest = polynomial(node).items() if node.symbols else [((), 0)]
        if len(factors) == 1 and factors[0].kind == "min" and count > 0 and not any(dict(rest)):
            free, fixed = (add(dict(rest), polynomial(one), count) for one in factors[0].operands)
            if not any(fixed) and (limit := fixed.get((), 0)) > 1:
                yield Dim(expression(free)), limit
