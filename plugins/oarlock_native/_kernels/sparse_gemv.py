"""The n:4 GEMM for a few rows, which is bound by the bandwidth to read B.

The lanes are outputs. A group's four inputs are repeated across a vector, and each lane picks its own by the
two bits of its position.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import F32, I8, call, lane_numbers
from oarlock_native._kernels.panels import zero_if_finite
from oarlock_native._kernels.tiles import BTiles

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock_native._codegen.expressions import Expr
    from oarlock_native._kernels.sparse_layout import SparseLayout

_PERMUTES = {8: "llvm.x86.avx.vpermilvar.ps.256", 16: "llvm.x86.avx512.vpermilvar.ps.512"}


@kernel
def pad_rows(f: KernelBuilder) -> None:
    """Copy rows into ones of `padded_K`, a whole number of vectors. NaN and infinity are declined."""
    source, a = f.buffer("source"), f.buffer("a")
    M, K, padded_K = f.size("M"), f.size("K"), f.size("padded_K")
    unusual = f.variable(f.vector(0))
    with f.loop(0, M) as row, f.loop(0, padded_K, f.lanes) as k:
        values = (source + (row * K + k)).load(f.lanes, K - k)
        (a + (row * padded_K + k)).store(values)
        unusual.set(unusual.get() + zero_if_finite([values]))
    f.decline_if(unusual.get().compare("!=", 0).any())


def picker(f: KernelBuilder, positions: Expr, uses: int) -> Callable[[Expr], Expr]:
    """Gives each lane the one of a group's four values that the low two bits of its position name."""

    def permuted(group: Expr) -> Expr:
        repeated = group.shuffle([lane % 4 for lane in range(f.lanes)])
        return call(f.code, _PERMUTES[f.lanes], repeated.value.type, repeated.value, positions.value)

    if f.lanes == 8 and f.target.has("avx2") and uses > 2:
        # On AMD, a permute takes a multiply-add's turn, and a shuffle of bytes need not.
        places = permuted(lane_numbers(f.code, I8, 16).reinterpret(F32)).reinterpret(I8).value

        def shuffled(group: Expr) -> Expr:
            repeated = group.shuffle([0, 1, 2, 3] * 2).reinterpret(I8).value
            return call(f.code, "llvm.x86.avx2.pshuf.b", places.type, repeated, places).reinterpret(F32)

        return shuffled
    if f.target.has("avx"):
        return permuted

    def selected(group: Expr) -> Expr:
        members = [group.shuffle([member] * f.lanes) for member in range(4)]
        odd, high = (positions & 1) > 0, (positions & 2) > 0
        return high.select(odd.select(members[3], members[2]), odd.select(members[1], members[0]))

    return selected


@kernel
def sparse_gemv(f: KernelBuilder, layout: SparseLayout, mr: int, tile_strips: int, is_split: bool) -> None:
    """C = AB + bias, with A from `pad_rows`. Edge tiles repeat a row or strip."""
    a, b, c = f.buffer("a"), BTiles(f, layout, is_split), f.buffer("c")
    bias, bias_count = f.buffer("bias"), f.size("bias_count")
    M, N, chunks, padded_K = (f.size(name) for name in ("M", "N", "chunks", "padded_K"))
    strip_count = (N + (f.lanes - 1)) // f.lanes

    first, end = f.task_range((strip_count + (tile_strips - 1)) // tile_strips)
    with f.loop(first, end) as unit, f.loop(0, M, mr) as row:
        tile_row = [(row + n).min(M - 1) for n in range(mr)]
        strips = [(unit * tile_strips + n).min(strip_count - 1) for n in range(tile_strips)]
        starts = [strip * f.lanes for strip in strips]
        tile = [
            [f.variable((bias + start).load(f.lanes, bias_count - start)) for start in starts]
            for _ in tile_row
        ]

        with f.loop(0, chunks) as chunk:
            positions, weights = zip(*[b.chunk(strip * chunks + chunk) for strip in strips], strict=True)
            words = [f.variable(one.load(f.lanes)) for one in positions]
            with f.loop(0, layout.groups) as group:
                k = chunk * layout.depth + group * 4
                for strip, (weight, word) in enumerate(zip(weights, words, strict=True)):
                    slots = []
                    for slot in range(layout.keep):
                        kept = (weight + (group * layout.keep + slot) * f.lanes).load(f.lanes)
                        slots.append((kept, picker(f, word.get(), mr)))
                        word.set(word.get() >> 2)
                    for one, sums in zip(tile_row, tile, strict=True):
                        members = (a + (one * padded_K + k)).load(4)
                        for kept, pick in slots:
                            sums[strip].set(kept.fma(pick(members), sums[strip].get()))

        for sums, one in zip(tile, tile_row, strict=True):
            for total, start in zip(sums, starts, strict=True):
                (c + (one * N + start)).store(total.get(), N - start)
    own = [(one * (tile_strips * f.lanes)).min(N) for one in (first, end)]
    f.delegate("epilogue", f.size("first_row"), f.size("first_row") + M, *own)
