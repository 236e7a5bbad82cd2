"""The 2:4 GEMM on bfloat16 dot products: one word has a group's two kept weights.

The lanes are outputs. A group's four inputs are repeated across a vector, and a shuffle of bytes gives each
lane the pair that it keeps. So a shuffle and a dot product do the work of two dot products.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import F32, F64, I8, I32, call
from oarlock_native._kernels.endings import Ending, require_bounds
from oarlock_native._kernels.gemm_blocks import Block, Sums, blocks, hand_on
from oarlock_native._kernels.pairs import dot
from oarlock_native._kernels.panels import PANEL_VECTORS
from oarlock_native._kernels.sparse_layout import compact

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr, Pointer


@kernel
def sparse_pairs_gemm(f: KernelBuilder, mr: int, ending: Ending) -> None:
    """As `dense_gemm`, for a plain A, whole groups, and a B that `pack_b` packs.

    It declines a B without the pattern, and an A with NaN or infinity.
    """
    require_bounds(f, ending)
    lanes, width = f.lanes, PANEL_VECTORS * f.lanes
    for block in blocks(f, in_pairs=True):
        _compact_block(f, block)
        with f.loop(block.top, block.bottom, mr) as row:
            tile_row = [(row + n).min(block.bottom - 1) for n in range(mr)]
            lines = [(block.a + one * f.size("K")).of(F32) + block.k0 for one in tile_row]
            _require_finite(f, lines, block.k_count)
            with f.loop(0, block.panels) as panel:
                starts = [block.first + panel * width + offset for offset in range(0, width, lanes)]
                sums = Sums(f, block, tile_row, starts, ending)
                for c in sums.final_rows:
                    for start in starts[:: 64 // c.itemsize // lanes]:
                        (c + start).prefetch()
                with f.loop(0, block.k_count, 2) as k:
                    b = block.b + (panel * block.panel_step + k * width)
                    kept = [(b + offset).load(lanes) for offset in range(0, width, lanes)]
                    picks = [
                        (b + (width + offset)).of(I8).load(4 * lanes) for offset in range(0, width, lanes)
                    ]
                    for totals, line in zip(sums.tile, lines, strict=True):
                        group = (line + k).of(F64).load().splat(lanes // 2).reinterpret(I8).value
                        for total, weights, pick in zip(totals, kept, picks, strict=True):
                            pairs = call(f.code, "llvm.x86.avx512.pshuf.b.512", group.type, group, pick.value)
                            total.set(dot(f.target, weights, pairs, total.get()))
                sums.store()
            hand_on(f, block, row, tile_row[-1] + 1)


def _compact_block(f: KernelBuilder, block: Block) -> None:
    """In place, a group's two lines of pairs become a line of kept pairs and a line of the bytes to pick."""
    lanes, width, most = f.lanes, PANEL_VECTORS * f.lanes, f.variable(f.vector(0, I32))
    with f.loop(0, block.panels) as panel, f.loop(0, block.k_count, 2) as k:
        for offset in range(0, width, lanes):
            homes = [
                (block.b + (panel * block.panel_step + (k + n) * width + offset)).of(I32) for n in (0, 1)
            ]
            words = [home.load(lanes) for home in homes]
            members = [half.reinterpret(F32) for word in words for half in (word << 16, word >> 16 << 16)]
            (low, high), positions, found = compact(f, members, 2)
            most.set(most.get().max(found))
            homes[0].store(low.reinterpret(I32) >> 16 | high.reinterpret(I32))
            picks = positions[0] << 1 | positions[1] << 17
            homes[1].store(picks | picks << 8 | 0x01000100)
    f.decline_if((most.get() > 2).any())


def _require_finite(f: KernelBuilder, lines: list[Pointer], words: Expr) -> None:
    """A pruned weight is skipped, where the dense product would make NaN of it."""
    zeros = [f.variable(f.vector(0)) for _ in lines]
    for k, count in f.vectors(0, words, f.lanes):
        for zero, line in zip(zeros, lines, strict=True):
            zero.set(dot(f.target, (line + k).load(f.lanes, count), f.vector(0), zero.get()))
    f.decline_if(sum((zero.get() for zero in zeros[1:]), zeros[0].get()).compare("!=", 0).any())
