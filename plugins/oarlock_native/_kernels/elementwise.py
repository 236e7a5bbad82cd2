"""The three ways to walk a chain over its rows, which have `width` elements.

An operand has a stride, perhaps 0, on each outer axis. Results are contiguous.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._kernels.chain import Chain, Row, in_memory

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock_native._expressions import Expr

ELEMENTS_IN_A_SHARE = 64  # tasks part at whole cache lines


@kernel
def elementwise(k: KernelBuilder, chain: Chain) -> None:
    """Tasks may part within a row."""
    (rows, width), row_at = k.sizes("rows width"), _rows(k, chain)
    shares = k.share((rows * width + (ELEMENTS_IN_A_SHARE - 1)) // ELEMENTS_IN_A_SHARE)
    start, stop = ((share * ELEMENTS_IN_A_SHARE).at_most(rows * width) for share in shares)
    with k.loop(start // width, (stop + width - 1) // width) as row:
        row_at(row).write((start - row * width).at_least(0), (stop - row * width).at_most(width))


@kernel
def by_rows(k: KernelBuilder, chain: Chain) -> None:
    """Whole rows, as reductions need. The maximum of nothing is declined."""
    (rows, width), row_at = k.sizes("rows width"), _rows(k, chain)
    if any(term.name == "max" for term in chain.terms):
        k.decline_if(width < 1)
    with k.loop(*k.share(rows)) as row:
        row_at(row).write(0, width)


@kernel
def epilogue(k: KernelBuilder, chain: Chain) -> None:
    """The rectangle that another kernel has just computed."""
    (top, bottom, left, right), row_at = k.handed(4), _rows(k, chain)
    with k.loop(top, bottom) as row:
        row_at(row).write(left, right)


def _rows(k: KernelBuilder, chain: Chain) -> Callable[[Expr], Row]:
    width, axes = k.size("width"), [k.size(f"axis{axis}") for axis in range(1, chain.outer_axes)]
    operands = [
        (
            k.buffer(f"operand{n}", in_memory(term.dtype)),
            [k.size(f"stride{n}_{a}") for a in range(chain.outer_axes)],
        )
        for n, term in enumerate(chain.terms)
        if term.name is None
    ]
    results = [
        (k.buffer(f"result{n}", in_memory(chain.terms[term].dtype)), width if fills else 1)
        for n, (term, fills) in enumerate(chain.results)
    ]

    def row_at(row: Expr) -> Row:
        position = [row]
        for size in reversed(axes):
            position[:1] = position[0] // size, position[0] % size
        starts = [
            pointer + sum(map(operator.mul, position, strides), k.number(0)) for pointer, strides in operands
        ]
        return Row(k, chain, starts, [pointer + row * step for pointer, step in results])

    return row_at
