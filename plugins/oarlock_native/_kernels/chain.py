"""A chain of elementwise ops and reductions along one row, in as few passes over it as they allow."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, NamedTuple

from oarlock_native._codegen.expressions import BOOL, F32, F64, I8, I16, I32, I64, Expr, first_lanes
from oarlock_native._kernels import maths, rarer_maths
from oarlock_native._kernels.narrow import NARROW, from_bits, rounded, to_bits
from oarlock_native._kernels.random_words import hash_words

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from llvmlite import ir

    from oarlock_native._codegen.builder import KernelBuilder
    from oarlock_native._codegen.expressions import Pointer

ELEMENTS: dict[str, ir.Type] = {"float32": F32, "int8": I8, "int32": I32, "int64": I64, "bool": BOOL}
ELEMENTS |= dict.fromkeys(NARROW, F32) | {"uint8": I32}  # in which it compares and converts as it should


def truncated(x: Expr) -> Expr:
    """Floats that are known to fit, as int32."""
    return x.derive(x.code.fptosi(x.value, x.shaped(I32)))


def _saturated(x: Expr, zero: Expr) -> Expr:
    """A zero point in bytes is int8, and one in words is uint8. NaN becomes the least level."""
    least, wide = -128 if zero.element == I8 else 0, zero.convert(I32)
    low, high = ((-wide + bound).convert(F32) for bound in (least, least + 255))
    x = (x > low).select(x, low)
    rounded = ((x < high).select(x, high) + maths.ROUNDER).reinterpret(I32)
    return rounded + (wide - x.like(maths.ROUNDER).reinterpret(I32))


SATURATE = "quant.saturate"
_COSTLY: dict[str, Callable[..., Expr]] = {
    "exp": maths.exp,
    "log": maths.log,
    "log1p": maths.log1p,
    "tanh": maths.tanh,
    "erf": maths.erf,
    "sin": rarer_maths.sin,
    "cos": rarer_maths.cos,
    "expm1": rarer_maths.expm1,
    "pow": rarer_maths.power,
    "power": rarer_maths.power,
}
OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "neg": operator.neg,
    "abs": lambda x: x.intrinsic("fabs") if x.is_float else maths.maximum(x, -x),
    "maximum": maths.maximum,
    "minimum": maths.minimum,
    "relu": lambda x: (x <= 0).select(0, x),
    "floor": rarer_maths.floor,
    "floor_divide": rarer_maths.floor_divide,
    "remainder": rarer_maths.remainder,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "square": lambda x: x * x,
    "equal": lambda x, y: x.compare("==", y),
    "not_equal": lambda x, y: x.compare("!=", y),
    "less_than": operator.lt,
    "less_equal": operator.le,
    "where": Expr.select,
    **_COSTLY,
    "oarlock.hash_words": hash_words,
    "quant.whole_numbers": truncated,
    SATURATE: _saturated,
    # Each result is converted to its dtype, and operands are broadcast as they are read.
    **dict.fromkeys(("cast", "copy", "broadcast_to"), lambda x: x),
}

_EXACT = ("neg", "abs", "maximum", "minimum", "relu", "where", "cast", "copy", "broadcast_to")

# How to combine, what to start from, and in which type. A long sum would drift in float32.
REDUCTIONS: dict[str, tuple[Callable[[Expr, Expr], Expr], float, ir.Type]] = {
    "sum": (operator.add, 0.0, F64),
    "max": (maths.maximum, -math.inf, F32),
}


class Term(NamedTuple):
    """An operation on earlier terms or, without a name, an operand."""

    name: str | None
    arguments: tuple[int, ...]
    dtype: str
    varies: bool  # along the row


class Chain(NamedTuple):
    """What a loop computes. The operands are the first terms."""

    terms: tuple[Term, ...]
    results: tuple[tuple[int, bool], ...]  # the term to store, and whether it fills a row or is one number
    outer_axes: int


def in_memory(dtype: str) -> ir.Type:
    return I8 if dtype in ("bool", "uint8") else I16 if dtype in NARROW else ELEMENTS[dtype]


class Row:
    """Writes the code for one row, given where its operands and results start."""

    def __init__(
        self, f: KernelBuilder, chain: Chain, operands: list[Pointer], results: list[Pointer]
    ) -> None:
        self._f, self._terms, self._lanes = f, chain.terms, f.lanes
        self._results = [(*result, pointer) for result, pointer in zip(chain.results, results, strict=True)]
        self._stored = dict(enumerate(operands))  # the terms that can be read from memory by now
        self._repeated: dict[int, Expr] = {}  # the terms that are the same all along the row
        self._stages: list[int] = []  # for each term, the passes that must be over before it is known
        for term in chain.terms:
            earlier = max((self._stages[number] for number in term.arguments), default=0)
            self._stages.append(earlier + (term.name in REDUCTIONS))

    def write(self, start: Expr | int, stop: Expr) -> None:
        last = max(self._stages)
        # Until the last pass fills them, results can hold what would be costly to compute again.
        spare = [
            one for n, fills, one in self._results if fills and self._stages[n] == last and one.element == F32
        ]
        for stage in range(last + 1):
            own = [number for number, at in enumerate(self._stages) if at == stage]
            for number in own:
                if not self._terms[number].varies:
                    self._compute(number, self._repeated, 0, None)
            stores = []
            for number, fills, pointer in self._results:
                if number in own and fills:
                    stores.append((number, pointer))
                elif number in own:
                    pointer.store(self._to_store(number, self._repeated[number], pointer).lane(0))
            for number in own if stage < last else ():
                if spare and self._terms[number].name in _COSTLY and self._terms[number].varies:
                    stores.append((number, spare.pop()))
            self._pass(start, stop, stage, stores)

    def _pass(self, start: Expr | int, stop: Expr, stage: int, stores: list[tuple[int, Pointer]]) -> None:
        f = self._f
        reductions = {
            number: REDUCTIONS[term.name]
            for number, term in enumerate(self._terms)
            if term.name in REDUCTIONS and self._stages[number] == stage + 1
        }
        partial = {
            n: f.variable(f.vector(identity, element)) for n, (_, identity, element) in reductions.items()
        }
        for column, count in self._vectors(start, stop) if stores or reductions else ():
            known = dict(self._repeated)
            if self._lanes > f.lanes:
                known = {number: one.shuffle([0] * self._lanes) for number, one in known.items()}
            for number, (combine, identity, element) in reductions.items():
                values = self._compute(self._terms[number].arguments[0], known, column, count)
                if count is not None:
                    values = first_lanes(count, f.lanes).select(values, identity)
                partial[number].set(
                    combine(partial[number].get(), maths.folded(values.convert(element), combine, f.lanes))
                )
            # Everything is read before anything is written, since a result may be where an operand is.
            ready = [self._to_store(n, self._compute(n, known, column, count), one) for n, one in stores]
            for values, (_, pointer) in zip(ready, stores, strict=True):
                if count is None:
                    (pointer + column).store(values)
                else:
                    (pointer + column).store_where(values, first_lanes(count, f.lanes))
        self._stored.update(stores)
        for number, (combine, _, _) in reductions.items():
            total = maths.folded(partial[number].get(), combine)
            self._repeated[number] = total.convert(F32).shuffle([0] * f.lanes)

    def _vectors(self, start: Expr | int, stop: Expr) -> Iterator[tuple[Expr, Expr | None]]:
        """Quantizing makes long chains of dependent steps, and so goes through several vectors at once."""
        f = self._f
        if any(term.name == SATURATE for term in self._terms):
            self._lanes = f.lanes * f.target.registers // 8
            end = stop - (stop - start) % self._lanes
            with f.loop(start, end, self._lanes) as column:
                yield column, None
            start, self._lanes = end, f.lanes
        yield from f.vectors(start, stop, f.lanes)

    def _to_store(self, number: int, values: Expr, pointer: Pointer) -> Expr:
        if pointer.element == I16:
            return to_bits(values, self._terms[number].dtype, is_rounded=True)
        return values.convert(pointer.element)

    def _compute(self, number: int, known: dict[int, Expr], column: Expr | int, count: Expr | None) -> Expr:
        if number not in known:
            (name, arguments, dtype, varies), lanes = self._terms[number], self._lanes
            if name is None or number in self._stored:
                pointer = self._stored[number]
                values = (pointer + column).load(lanes, count) if varies else pointer.load().splat(lanes)
                values = from_bits(values, dtype) if pointer.element == I16 else values
                values = values.unsigned(I32) if dtype == "uint8" else values
            else:
                values = OPERATIONS[name](*[self._compute(one, known, column, count) for one in arguments])
                read = {self._terms[one].dtype for one in arguments} - {"bool"}
                if dtype in NARROW and not (name in _EXACT and read == {dtype}):  # as in eager mode
                    values = rounded(values.convert(F32), dtype)
                elif dtype == "uint8" and name != SATURATE:
                    values = values.convert(I32) & 255
            known[number] = values.convert(ELEMENTS[dtype])
        return known[number]
