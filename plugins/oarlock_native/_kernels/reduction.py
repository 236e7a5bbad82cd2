"""Sums and maxima of a float32 array `[outer, length, inner]` along its middle axis."""

from __future__ import annotations

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import F32
from oarlock_native._kernels.chain import REDUCTIONS

WIDEST_STRIP = 2048  # its totals stay in the first-level cache


@kernel
def reduce_columns(k: KernelBuilder, name: str) -> None:
    """The lanes run along the inner axis. A unit of work is a `strip` of columns, read row by row."""
    combine, identity, element = REDUCTIONS[name]
    source, result, totals = k.buffer("source"), k.buffer("result"), k.scratch.of(element)
    outer, length, inner, strip = k.sizes("outer length inner strip")
    k.decline_if(length < int(name == "max"))
    strips = (inner + strip - 1) // strip
    with k.loop(*k.share(outer * strips)) as unit:
        block, first = unit // strips, unit % strips * strip
        width = (inner - first).at_most(strip)
        with k.loop(0, width, k.lanes) as column:
            (totals + column).store(k.vector(identity, element))
        with k.loop(0, length) as row:
            line = source + ((block * length + row) * inner + first)
            for column, count in k.vectors(0, width, k.lanes):
                values = (line + column).load(k.lanes, count).convert(element)
                (totals + column).store(combine((totals + column).load(k.lanes), values))
        with k.loop(0, width, k.lanes) as column:
            values = (totals + column).load(k.lanes).convert(F32)
            (result + (block * inner + first + column)).store(values, width - column)
