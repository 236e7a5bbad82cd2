"""The n:4 product for a few rows, where the time goes to reading the weights.

The lanes are outputs. A group's four inputs are repeated across a vector, and each lane picks its own by the
two bits of its position.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import I32, call
from oarlock_native._kernels.panels import zero_if_finite

if TYPE_CHECKING:
    from oarlock_native._expressions import Expr
    from oarlock_native._kernels.sparse_layout import Layout

_PERMUTES = {8: "llvm.x86.avx.vpermilvar.ps.256", 16: "llvm.x86.avx512.vpermilvar.ps.512"}


@kernel
def pad_rows(k: KernelBuilder) -> None:
    """Copy rows into ones of `padded_depth`, a whole number of vectors. NaN and infinity are declined."""
    source, packed = k.buffer("source"), k.buffer("packed")
    rows, depth, padded_depth = k.size("rows"), k.size("depth"), k.size("padded_depth")
    unusual = k.variable(k.vector(0))
    with k.loop(0, rows) as row, k.loop(0, padded_depth, k.lanes) as level:
        values = (source + (row * depth + level)).load(k.lanes, depth - level)
        (packed + (row * padded_depth + level)).store(values)
        unusual.set(unusual.get() + zero_if_finite([values]))
    k.decline_if(unusual.get().compare("!=", 0).any())


def _pick(k: KernelBuilder, group: Expr, positions: Expr) -> Expr:
    """For each lane, the one of `group`'s four values that the low two bits of its position name."""
    if k.target.has("avx"):
        repeated = group.shuffle([lane % 4 for lane in range(k.lanes)])
        return call(k.code, _PERMUTES[k.lanes], repeated.value.type, repeated.value, positions.value)
    members = [group.shuffle([member] * k.lanes) for member in range(4)]
    odd, high = (positions & 1) > 0, (positions & 2) > 0
    return high.choose(odd.choose(members[3], members[2]), odd.choose(members[1], members[0]))


@kernel
def sparse_few_rows(k: KernelBuilder, layout: Layout, tile_rows: int, tile_strips: int) -> None:
    """`result = left @ packed + bias`, with `left` from `pad_rows`. Edge tiles repeat a row or strip."""
    left, packed, result = k.buffer("left"), k.buffer("packed"), k.buffer("result")
    bias, bias_count = k.buffer("bias"), k.size("bias_count")
    rows, columns, chunks, padded_depth = (
        k.size(name) for name in ("rows", "columns", "chunks", "padded_depth")
    )
    chunk_size = layout.vectors * k.lanes
    strip_count = (columns + (k.lanes - 1)) // k.lanes

    first, end = k.share((strip_count + (tile_strips - 1)) // tile_strips)
    with k.loop(first, end) as unit, k.loop(0, rows, tile_rows) as row:
        tile_row = [(row + n).at_most(rows - 1) for n in range(tile_rows)]
        strips = [(unit * tile_strips + n).at_most(strip_count - 1) for n in range(tile_strips)]
        starts = [strip * k.lanes for strip in strips]
        tile = [
            [k.variable((bias + start).load(k.lanes, bias_count - start)) for start in starts]
            for _ in tile_row
        ]

        with k.loop(0, chunks) as chunk:
            weights = [packed + (strip * chunks + chunk) * chunk_size for strip in strips]
            words = [k.variable(weight.of(I32).load(k.lanes)) for weight in weights]
            with k.loop(0, layout.groups) as group:
                level = chunk * layout.depth + group * 4
                inputs = [(left + (one * padded_depth + level)).load(4) for one in tile_row]
                for slot in range(layout.keep):
                    for strip, (weight, word) in enumerate(zip(weights, words, strict=True)):
                        kept = (weight + (group * layout.keep + (slot + 1)) * k.lanes).load(k.lanes)
                        for sums, members in zip(tile, inputs, strict=True):
                            sums[strip].set(kept.times_plus(_pick(k, members, word.get()), sums[strip].get()))
                        word.set(word.get() >> 2)

        for sums, one in zip(tile, tile_row, strict=True):
            for total, start in zip(sums, starts, strict=True):
                (result + (one * columns + start)).store(total.get(), columns - start)
    own = [(one * (tile_strips * k.lanes)).at_most(columns) for one in (first, end)]
    k.delegate("epilogue", k.size("first_row"), k.size("first_row") + rows, *own)
