"""The n:4 product for a few rows, where the time goes to reading the weights.

The lanes are outputs. A group's four inputs are repeated across a vector, and each lane picks its own by the
two bits of its position.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import F32, I8, I32, call, lane_numbers
from oarlock_native._kernels.panels import zero_if_finite

if TYPE_CHECKING:
    from collections.abc import Callable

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


def _picker(k: KernelBuilder, positions: Expr, uses: int) -> Callable[[Expr], Expr]:
    """Gives each lane the one of a group's four values that the low two bits of its position name."""

    def permuted(group: Expr) -> Expr:
        repeated = group.shuffle([lane % 4 for lane in range(k.lanes)])
        return call(k.code, _PERMUTES[k.lanes], repeated.value.type, repeated.value, positions.value)

    if k.lanes == 8 and k.target.has("avx2") and uses > 2:
        # On AMD, a permute takes a multiply-add's turn, and a shuffle of bytes need not.
        places = permuted(lane_numbers(k.code, I8, 16).reinterpret(F32)).reinterpret(I8).value

        def shuffled(group: Expr) -> Expr:
            repeated = group.shuffle([0, 1, 2, 3] * 2).reinterpret(I8).value
            return call(k.code, "llvm.x86.avx2.pshuf.b", places.type, repeated, places).reinterpret(F32)

        return shuffled
    if k.target.has("avx"):
        return permuted

    def selected(group: Expr) -> Expr:
        members = [group.shuffle([member] * k.lanes) for member in range(4)]
        odd, high = (positions & 1) > 0, (positions & 2) > 0
        return high.choose(odd.choose(members[3], members[2]), odd.choose(members[1], members[0]))

    return selected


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
                for strip, (weight, word) in enumerate(zip(weights, words, strict=True)):
                    slots = []
                    for slot in range(layout.keep):
                        kept = (weight + (group * layout.keep + (slot + 1)) * k.lanes).load(k.lanes)
                        slots.append((kept, _picker(k, word.get(), tile_rows)))
                        word.set(word.get() >> 2)
                    for one, sums in zip(tile_row, tile, strict=True):
                        members = (left + (one * padded_depth + level)).load(4)
                        for kept, pick in slots:
                            sums[strip].set(kept.times_plus(pick(members), sums[strip].get()))

        for sums, one in zip(tile, tile_row, strict=True):
            for total, start in zip(sums, starts, strict=True):
                (result + (one * columns + start)).store(total.get(), columns - start)
    own = [(one * (tile_strips * k.lanes)).at_most(columns) for one in (first, end)]
    k.delegate("epilogue", k.size("first_row"), k.size("first_row") + rows, *own)
