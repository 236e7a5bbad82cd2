"""Sums, running sums and maxima of an array `[outer, length, inner]` along its middle axis."""

from __future__ import annotations

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import F32
from oarlock_native._kernels.chain import ELEMENTS, REDUCTIONS
from oarlock_native._kernels.narrow import element_of, widened
from oarlock_native._kernels.transposition import copy_elements

WIDEST_STRIP = 2048  # its totals stay in the first-level cache


@kernel
def reduce_columns(f: KernelBuilder, name: str, dtype: str) -> None:
    """The lanes run along the inner axis. A unit of work is a `strip` of columns, read row by row."""
    combine, identity, element = REDUCTIONS[name]
    source, result, totals = f.buffer("source", element_of(dtype)), f.buffer("result"), f.scratch.of(element)
    outer, length, inner, strip = f.sizes("outer length inner strip")
    f.decline_if(length < int(name == "max"))
    strips = (inner + strip - 1) // strip
    with f.loop(*f.task_range(outer * strips)) as unit:
        block, first = unit // strips, unit % strips * strip
        width = (inner - first).min(strip)
        with f.loop(0, width, f.lanes) as column:
            (totals + column).store(f.vector(identity, element))
        with f.loop(0, length) as row:
            line = source + ((block * length + row) * inner + first)
            for column, count in f.vectors(0, width, f.lanes):
                values = widened((line + column).load(f.lanes, count), dtype).convert(element)
                (totals + column).store(combine((totals + column).load(f.lanes), values))
        with f.loop(0, width, f.lanes) as column:
            values = (totals + column).load(f.lanes).convert(F32)
            (result + (block * inner + first + column)).store(values, width - column)


@kernel
def running_sums(f: KernelBuilder, dtype: str, is_single: bool) -> None:
    """In the array's own dtype, as the backend does. `is_single` says that `inner` is 1."""
    outer, length, inner = f.sizes("outer length inner")
    source, result = (f.buffer(name, ELEMENTS[dtype]) for name in ("source", "result"))
    with f.when(length > 0), f.loop(*f.task_range(outer)) as block:
        start = block * length * inner
        if is_single:
            total = f.variable((source + start).load())
            (result + start).store(total.get())
            with f.loop(start + 1, start + length) as at:
                total.set(total.get() + (source + at).load())
                (result + at).store(total.get())
        else:
            copy_elements(f, source + start, result + start, inner)
            with f.loop(1, length) as row:
                for at, count in f.vectors(start + row * inner, start + (row + 1) * inner, f.lanes):
                    before = (result + (at - inner)).load(f.lanes, count)
                    (result + at).store(before + (source + at).load(f.lanes, count), count)
