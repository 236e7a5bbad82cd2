"""The ways to walk a chain over its rows, which have `width` elements.

An operand has a stride, perhaps 0, on each outer axis. Results are contiguous.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I8
from oarlock_native._kernels.chain import Chain, Row, in_memory

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from oarlock_native._codegen.expressions import Expr, Pointer

ELEMENTS_PER_UNIT = 64  # tasks part at whole cache lines
_ROWS_HANDED_ON = 4


@kernel
def elementwise(f: KernelBuilder, chain: Chain) -> None:
    """Tasks may part within a row."""
    (rows, width), row_at = f.sizes("rows width"), _rows(f, chain)
    shares = f.task_range((rows * width + (ELEMENTS_PER_UNIT - 1)) // ELEMENTS_PER_UNIT)
    start, stop = ((share * ELEMENTS_PER_UNIT).min(rows * width) for share in shares)
    with f.loop(start // width, (stop + width - 1) // width) as row:
        row_at(row).write((start - row * width).max(0), (stop - row * width).min(width))


@kernel
def by_rows(f: KernelBuilder, chain: Chain) -> None:
    """Whole rows, as reductions need, which go on to `then`. The maximum of nothing is declined."""
    (rows, width), row_at = f.sizes("rows width"), _rows(f, chain)
    if any(term.name == "max" for term in chain.terms):
        f.decline_if(width < 1)
    first, end = f.task_range(rows)
    with f.loop(first, end, _ROWS_HANDED_ON) as top:
        with f.loop(top, bottom := (top + _ROWS_HANDED_ON).min(end)) as row:
            row_at(row).write(0, width)
        f.delegate("then", top, bottom)


@kernel
def epilogue(f: KernelBuilder, chain: Chain) -> None:
    """The rectangle that another kernel has just computed."""
    (top, bottom, left, right), row_at = f.caller_args(4), _rows(f, chain)
    with f.loop(top, bottom) as row:
        row_at(row).write(left, right)


@kernel
def staged_epilogue(f: KernelBuilder, chain: Chain, staged: int, start: int) -> None:
    """The same, where that operand's rectangle is `start` bytes into the scratch memory, by `pitch`."""
    top, bottom, left, right = f.caller_args(4)
    stage = (f.scratch.of(I8) + start).of(in_memory(chain.terms[staged].dtype))
    row_at = _rows(f, chain, {staged: lambda row: stage + ((row - top) * f.size("pitch") - left)})
    with f.loop(top, bottom) as row:
        row_at(row).write(left, right)


def _rows(
    f: KernelBuilder, chain: Chain, elsewhere: Mapping[int, Callable[[Expr], Pointer]] | None = None
) -> Callable[[Expr], Row]:
    width, axes = f.size("width"), [f.size(f"axis{axis}") for axis in range(1, chain.outer_axes)]
    operands = [
        (
            f.buffer(f"operand{n}", in_memory(term.dtype)),
            [f.size(f"stride{n}_{a}") for a in range(chain.outer_axes)],
        )
        for n, term in enumerate(chain.terms)
        if term.name is None
    ]
    results = [
        (f.buffer(f"result{n}", in_memory(chain.terms[term].dtype)), width if fills else 1)
        for n, (term, fills) in enumerate(chain.results)
    ]

    def row_at(row: Expr) -> Row:
        position = [row]
        for size in reversed(axes):
            position[:1] = position[0] // size, position[0] % size
        starts = [
            pointer + sum(map(operator.mul, position, strides), f.number(0)) for pointer, strides in operands
        ]
        for number, locate in (elsewhere or {}).items():
            starts[number] = locate(row)
        return Row(f, chain, starts, [pointer + row * step for pointer, step in results])

    return row_at
