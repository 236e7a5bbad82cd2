"""Sums and maxima of a float32 array `[outer, length, inner]` along its middle axis."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import F32, F64, I64, Expr, constant, lane_numbers
from oarlock_native._kernels import maths

if TYPE_CHECKING:
    from collections.abc import Callable

    from llvmlite import ir

# How to combine, what to start from, and in which type. A long sum would drift in float32.
REDUCTIONS: dict[str, tuple[Callable[[Expr, Expr], Expr], float, ir.Type]] = {
    "sum": (operator.add, 0.0, F64),
    "max": (maths.maximum, -math.inf, F32),
}
STRIP = 16  # columns that are reduced together: one cache line


@kernel
def reduce_rows(k: KernelBuilder, name: str) -> None:
    """For `inner == 1`: the lanes run along the reduced axis, and are combined at the end."""
    combine, identity, element = REDUCTIONS[name]
    source, result, outer, length = k.buffer("source"), k.buffer("result"), k.size("outer"), k.size("length")
    k.decline_if(length < int(name == "max"))
    with k.loop(*k.share(outer)) as row:
        partial = k.variable(k.vector(identity, element))
        for column, count in k.vectors(0, length, k.lanes):
            values = (source + (row * length + column)).load(k.lanes, count).convert(element)
            if count is not None:
                values = (lane_numbers(k.code, I64, k.lanes) < count).choose(values, identity)
            partial.set(combine(partial.get(), values))
        total, lanes = partial.get(), k.lanes
        while lanes := lanes // 2:
            total = combine(total.shuffle(range(lanes)), total.shuffle(range(lanes, 2 * lanes)))
        (result + row).store(total.lane(0).convert(F32))


@kernel
def reduce_columns(k: KernelBuilder, name: str) -> None:
    """The lanes run along the inner axis, each with a result of its own."""
    combine, identity, element = REDUCTIONS[name]
    source, result = k.buffer("source"), k.buffer("result")
    outer, length, inner = k.size("outer"), k.size("length"), k.size("inner")
    k.decline_if(length < int(name == "max"))
    strips = (inner + (STRIP - 1)) // STRIP
    with k.loop(*k.share(outer * strips)) as unit:
        block, column = unit // strips, unit % strips * STRIP
        total = k.variable(constant(k.code, element, identity, STRIP))
        with k.loop(0, length) as row:
            values = (source + ((block * length + row) * inner + column)).load(STRIP, inner - column)
            total.set(combine(total.get(), values.convert(element)))
        (result + (block * inner + column)).store(total.get().convert(F32), inner - column)
