"""The bfloat16 GEMM on AMX, which multiplies 16 rows by 16 words by 16 columns at once.

B's panels are in the tiles' order already. Each 32 rows of a block of A are first copied into tiles.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I64, first_lanes
from oarlock_native._kernels import amx
from oarlock_native._kernels.dense_gemm import BLOCK_FLOATS, MAX_KC, AForm
from oarlock_native._kernels.endings import Ending, require_bounds
from oarlock_native._kernels.gemm_blocks import Block, Sums, blocks, hand_on
from oarlock_native._kernels.panels import Matrix, Packing, transposed

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr, Pointer

_SIDE = amx.TILE_ROWS  # in words, as a vector is
ROWS = _WIDTH = 2 * _SIDE  # of the four tiles of sums
_A, _B = 4, 6  # the first of two tile registers for each


@kernel
def amx_gemm(f: KernelBuilder, form: AForm, ending: Ending) -> None:
    """As `dense_gemm`."""
    require_bounds(f, ending)
    a = f.scratch + BLOCK_FLOATS
    products = a + ROWS * MAX_KC
    amx.configure(f, products)
    for block in blocks(f, in_pairs=True):
        depth = (block.k_count + (_SIDE - 1)) // _SIDE * _SIDE
        # What an earlier block left in the last tile could be NaN.
        stale = (f.size("pack_b") > 0).select(block.panels, 0)
        with f.loop(0, stale) as panel, f.loop(block.k_count * _WIDTH, depth * _WIDTH, f.lanes) as index:
            (block.b + (panel * block.panel_step + index)).store(f.vector(0))
        with f.loop(block.top, block.bottom, ROWS) as top:
            bottom = (top + ROWS).min(block.bottom)
            with f.loop(top, bottom, _SIDE) as row, f.loop(0, depth, _SIDE) as k:
                _copy_tile(f, form, block, row, k, a + ((row - top) * MAX_KC + k * _SIDE))
            with f.loop(0, block.panels) as panel:
                for is_tall in f.either(bottom - top > _SIDE):
                    _multiply(f, 1 + is_tall, a, block.b + panel * block.panel_step, depth, products)
                starts = [block.first + (panel * _WIDTH + offset) for offset in (0, _SIDE)]
                with f.loop(top, bottom) as row:
                    sums = Sums(f, block, [row], starts, ending)
                    for n, total in enumerate(sums.tile[0]):
                        total.set(total.get() + (products + ((row - top) * _WIDTH + n * _SIDE)).load(f.lanes))
                    sums.store()
            hand_on(f, block, top, bottom)
    amx.release(f)


def _copy_tile(f: KernelBuilder, form: AForm, block: Block, top: Expr, k: Expr, tile: Pointer) -> None:
    """With zeros past the end of K. Rows past the block's are never stored, and may hold anything."""
    if form == "indexed":
        mask = first_lanes(block.k_count - k, f.lanes)
        offsets = (f.buffer("k_offsets", I64) + (block.k0 + k)).load_where(mask)
        with f.loop(top, (top + _SIDE).min(block.bottom)) as row:
            start = block.a.of(tile.element) + (f.buffer("row_offsets", I64) + row).load()
            (tile + (row - top) * _SIDE).store(start.gather(offsets, mask))
        return
    matrix = Matrix(block.a, f.size("K"), f.size("M"), form == "plain", Packing("bfloat16", None, True))
    place = (f, block.k0 + k, top)
    for n, words in enumerate(matrix.lines(*place) if form == "plain" else transposed(matrix.lines(*place))):
        (tile + n * _SIDE).store(words)


def _multiply(f: KernelBuilder, height: int, a: Pointer, b: Pointer, depth: Expr, products: Pointer) -> None:
    places, pitch = [*itertools.product(range(height), range(2))], I64(2 * amx.LINE)
    for down, across in places:
        amx.do(f, "tilezero", 2 * down + across)
    with f.loop(0, depth, _SIDE) as k:
        for down, across in places:
            if not across:
                amx.do(f, "tileloadd64", _A + down, (a + (k + down * MAX_KC) * _SIDE).value, I64(amx.LINE))
            if not down:
                amx.do(f, "tileloadd64", _B + across, (b + (k * _WIDTH + across * _SIDE)).value, pitch)
            amx.do(f, "tdpbf16ps", 2 * down + across, _A + down, _B + across)
    for down, across in places:
        amx.do(
            f, "tilestored64", 2 * down + across, (products + (down * _WIDTH + across) * _SIDE).value, pitch
        )
