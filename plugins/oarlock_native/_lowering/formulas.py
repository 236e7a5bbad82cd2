"""Numbers that depend on a run's sizes.

Lowering computes with formulas as it would with ints, and anything that branches goes through `later`. Equal
formulas are one object, so the layers of a model share theirs, and a new shape evaluates each only once.
"""

from __future__ import annotations

import collections
import functools
import operator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from oarlock.extension.ops import Dim
from oarlock.extension.programs import resolve

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence

    from numpy.typing import NDArray

Int: TypeAlias = Any
"""An int, or a `Formula` for one."""

Fields = TypeVar("Fields", bound=tuple[Any, ...])


class Formulas:
    """The formulas of one segment, as a straight-line Python function.

    Its source has only operators, ints and numbered names. Every other constant is one of its globals.
    """

    def __init__(self) -> None:
        self._by_source: dict[str, Formula] = {}
        self._constants: dict[tuple[type, Any], str] = {}
        self._sizes = self.add("sizes")

    def of(self, size: Any) -> Any:
        """A formula for a `Dim`; anything else as it is."""
        return self.call(resolve, size, self._sizes) if isinstance(size, Dim) else size

    def resolved(self, sizes: tuple[Any, ...]) -> Formula:
        """A formula for a nest of tuples, with each `Dim` in it as its size."""
        return self.call(resolve, sizes, self._sizes)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Formula:
        return self.add("{}(" + "{}, " * len(arguments) + ")", function, *arguments)

    def add(self, template: str, *operands: Any) -> Formula:
        source = template.format(*map(self._name, operands))
        if source not in self._by_source:
            self._by_source[source] = Formula(self, len(self._by_source))
        return self._by_source[source]

    def _name(self, item: Any) -> str:
        if type(item) is Formula:
            return f"v{item.index}"
        if type(item) is int:
            return f"({item})"
        return self._constants.setdefault((type(item), item), f"c{len(self._constants)}")

    def compile(self) -> Callable[[Mapping[str, int]], list[Any]]:
        """A function from the symbols' sizes to every formula's value, at its `index`."""
        lines = [f"v{index} = {source}" for index, source in enumerate(self._by_source)]
        lines.append(f"return [{', '.join(f'v{index}' for index in range(len(lines)))}]")
        names = {name: item for (_, item), name in self._constants.items()}
        exec("\n    ".join(["def evaluate(sizes):", *lines]), names)
        evaluate: Callable[[Mapping[str, int]], list[Any]] = names.pop("evaluate")
        return evaluate


def _operator(template: str, neutral: int | None = None) -> Callable[[Formula, Int], Int]:
    return lambda self, other: self if other == neutral else self.table.add(template, self, other)


class Formula:
    """`==` says whether two are the same formula. The other comparisons give formulas that are 0 or 1."""

    __slots__ = ("factors", "index", "table")

    def __init__(self, table: Formulas, index: int) -> None:
        self.table, self.index = table, index
        self.factors: tuple[Formula, float] | None = None  # if it is a formula times a number

    __add__ = __radd__ = _operator("{} + {}", 0)
    __sub__, __rsub__ = _operator("{} - {}", 0), _operator("{1} - {0}")
    # Every formula is evaluated, those of empty launches too, so a division by zero gives zero.
    __floordiv__, __rfloordiv__ = _operator("{1} and {0} // {1}", 1), _operator("{0} and {1} // {0}")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("{} < {}", "{} <= {}", "{} > {}", "{} >= {}"))
    __getitem__ = _operator("{}[{}]")
    __iter__ = None

    def __mul__(self, other: Int) -> Int:
        if type(other) is Formula:
            return self.table.add("{} * {}", self, other)
        base, number = self.factors or (self, 1)
        if (number := number * other) == 0 or (number == 1 and isinstance(number, int)):
            return base if number else 0
        product = self.table.add("{} * {}", base, number)
        product.factors = base, number
        return product

    __rmul__ = __mul__

    def __truediv__(self, number: float) -> Int:
        """For estimates of work, which need not be whole."""
        return self * (1 / number)

    def __neg__(self) -> Int:
        return 0 - self

    def __bool__(self) -> NoReturn:
        raise TypeError("lowering cannot branch on a size; call the function that does through `later`")


def later(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`: now, or if an argument is a formula, for each shape. All must be hashable."""
    for argument in arguments:
        if type(argument) is Formula:
            return argument.table.call(function, *arguments)
    return function(*arguments)


def later_fields(kind: type[Fields], function: Callable[..., Fields], *arguments: Any) -> Fields:
    """`later`, for a function that returns a named tuple."""
    result = later(function, *arguments)
    return kind(*[result[index] for index in range(len(kind.__annotations__))])


def prod(sizes: Iterable[Int]) -> Int:
    return functools.reduce(operator.mul, sizes, 1)


def largest(*sizes: Int) -> Int:
    first, *others = dict.fromkeys(sizes)
    return later(max, first, *others) if others else first


def total(sizes: Iterable[Int]) -> Int:
    return sum(size * count for size, count in collections.Counter(sizes).items())


def value_of(item: Int, values: Sequence[Any]) -> Any:
    return values[item.index] if type(item) is Formula else item


class FormulaArray:
    """A long list of ints and formulas, of which few are distinct."""

    def __init__(self, items: Sequence[Int]) -> None:
        varying = {place: item.index for place, item in enumerate(items) if type(item) is Formula}
        order = {index: rank for rank, index in enumerate(dict.fromkeys(varying.values()))}
        self._fixed = np.array([0 if type(item) is Formula else item for item in items], np.int64)
        self._distinct, self._places = list(order), np.array(list(varying), np.intp)
        self._ranks = np.array([order[index] for index in varying.values()], np.intp)

    def evaluate(self, values: Sequence[Any]) -> NDArray[np.int64]:
        array = self._fixed.copy()
        array[self._places] = np.array([values[index] for index in self._distinct], np.int64)[self._ranks]
        return array
