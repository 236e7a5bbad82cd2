"""The dense GEMM: a tile of C stays in registers while a packed panel of B streams past.

It goes along K in words, which are float32 or pairs of bfloat16. C is float32.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from oarlock_native._codegen.builder import KernelBuilder, Variable, kernel
from oarlock_native._codegen.expressions import F32, I8, I16, I32, I64, first_lanes
from oarlock_native._kernels.endings import Ending, require_bounds
from oarlock_native._kernels.gemm_blocks import Sums, blocks, hand_on
from oarlock_native._kernels.pairs import dot, zipped
from oarlock_native._kernels.panels import LINES_AHEAD, PANEL_VECTORS

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr, Pointer

MAX_KC = 320  # a tile's rows of A then stay in L1
BLOCK_FLOATS = 5 << 13  # and a block of B in L2, at the start of the scratch memory
_MAX_MR, _TILES_COPIED = 8, 5

AForm = Literal["plain", "transposed", "indexed"]
"""A is stored `[M, K]`, stored `[K, M]`, or at `row_offsets[row] + k_offsets[k]`."""


class _ARows(NamedTuple):
    """Where each of a tile's rows starts in a block. Its words are `step` apart, or else at `offsets`."""

    starts: list[Pointer]
    step: int
    offsets: Pointer | None = None
    ends_in_half: Expr | None = None  # whether the last word's upper half is past the row's end


@kernel
def dense_gemm(
    f: KernelBuilder,
    in_pairs: bool,
    mr: int,
    tile_panels: int,
    form: AForm,
    ending: Ending,
    vectors: int = PANEL_VECTORS,
) -> None:
    """C = AB + bias, for each item of a batch.

    If N fits into fewer `vectors` than a panel has, the others are left out. The tables of an indexed A count
    words.
    """
    require_bounds(f, ending)
    width = PANEL_VECTORS * f.lanes
    for block in blocks(f, in_pairs=in_pairs):
        turn, last_panel = f.variable(f.number(0)), block.panels - 1
        with f.loop(block.top, block.bottom, mr) as row:
            # At the edges, a tile repeats its last row or panel.
            tile_row = [(row + n).min(block.bottom - 1) for n in range(mr)]
            a_rows = _a_rows(f, form, block.a, tile_row, block.k0, block.k_count, turn.get())
            with f.loop(0, block.panels, tile_panels) as panel:
                chosen = [(panel + n).min(last_panel) for n in range(tile_panels)]
                parts = [(one, vector * f.lanes) for one in chosen for vector in range(vectors)]
                # While this block is multiplied, the tiles fetch the next one between them.
                ahead = (
                    block.coming + (panel + turn.get() % tile_panels).min(last_panel) * block.panel_step
                ).of(I8)
                share = block.k_count * width // max(width, 32) * f.size("prefetch_stride")
                ahead += turn.get() // tile_panels * share
                starts = [block.first + one * width + offset for one, offset in parts]
                sums = Sums(f, block, tile_row, starts, ending)
                for c in sums.final_rows:  # or the stores would wait for these lines one after another
                    for start in starts[:: 64 // c.itemsize // f.lanes]:
                        (c + start).prefetch()
                b_vectors = [block.b + (one * block.panel_step + offset) for one, offset in parts]
                fetches = mr > 3 and vectors > 1
                _microkernel(
                    f, sums.tile, a_rows, b_vectors, block.k_count, ahead if fetches else None, in_pairs
                )
                sums.store()
            turn.set(turn.get() + 1)
            hand_on(f, block, row, tile_row[-1] + 1)


def _a_rows(
    f: KernelBuilder, form: AForm, a: Pointer, tile_row: list[Expr], k0: Expr, k_count: Expr, turn: Expr
) -> _ARows:
    in_pairs, K = a.element == I16, f.size("K")
    if form == "plain":
        starts = [(a + row * K).of(F32) + k0 for row in tile_row]
        return _ARows(starts, 1, ends_in_half=(k0 + k_count) * 2 > K if in_pairs else None)
    if form == "indexed":
        starts = [a.of(F32) + (f.buffer("row_offsets", I64) + row).load() for row in tile_row]
        return _ARows(starts, 0, f.buffer("k_offsets", I64) + k0)
    # Read in place, A's columns would evict one another. Some tiles are copied at once, to share lines.
    stride, copy, tile_size = f.size("M"), f.scratch + BLOCK_FLOATS, MAX_KC * _MAX_MR
    with f.when((turn % _TILES_COPIED).compare("==", 0)):
        masks = [first_lanes(stride - tile_row[0] - n * len(tile_row), _MAX_MR) for n in range(_TILES_COPIED)]
        with f.loop(0, k_count) as k:
            first = (k0 + k) * (1 + in_pairs)
            lines = [a + ((first + n).min(K - 1) * stride + tile_row[0]) for n in range(1 + in_pairs)]
            for line in lines:
                for n in (0, 64) if in_pairs else (0, 64, 128):
                    ((line + stride * (k_count - k - 1).min(LINES_AHEAD) * len(lines)).of(I8) + n).prefetch()
            for n, mask in enumerate(masks):
                words, *high = ((line + n * len(tile_row)).load_where(mask) for line in lines)
                words = zipped(words, (first + 1 < K).select(high[0], 0)) if high else words
                (copy + (k * _MAX_MR + n * tile_size)).store(words)
    own = copy + turn % _TILES_COPIED * tile_size
    return _ARows([own + n for n in range(len(tile_row))], _MAX_MR)


def _microkernel(
    f: KernelBuilder,
    tile: list[list[Variable]],
    a: _ARows,
    b_vectors: list[Pointer],
    k_count: Expr,
    ahead: Pointer | None,
    in_pairs: bool,
) -> None:
    """Add one block's products to the tile."""
    prefetch_stride = f.size("prefetch_stride")
    width, fetching = PANEL_VECTORS * f.lanes, f.variable((ahead or b_vectors[0]).address())

    def add(sums: list[Variable], vectors: list[Expr], word: Expr) -> None:
        factor = word.splat(f.lanes)
        for total, vector in zip(sums, vectors, strict=True):
            total.set(
                dot(f.target, vector, factor, total.get()) if in_pairs else vector.fma(factor, total.get())
            )

    if a.ends_in_half is not None:
        k_count -= a.ends_in_half.convert(I64)
        with f.when(a.ends_in_half):
            vectors = [(b_vector + k_count * width).load(f.lanes) for b_vector in b_vectors]
            for sums, line in zip(tile, a.starts, strict=True):
                add(sums, vectors, (line + k_count).of(I16).load().unsigned(I32).reinterpret(F32))

    # A small tile cannot hide the cost of the loop.
    unrolled = 1 if len(tile) * len(b_vectors) >= 16 or ahead is None else 4
    whole_levels = k_count - k_count % unrolled
    for low, high, count in ((0, whole_levels, unrolled), (whole_levels, k_count, 1))[: 1 + (unrolled > 1)]:
        with f.loop(low, high, count) as k:
            panels, offset = [(b_vector + k * width) for b_vector in b_vectors], k * a.step
            for n in range(count):
                if ahead is not None and count == unrolled and n * width % 32 == 0:
                    ahead.at(fetching.get()).prefetch(level=2)
                    fetching.set(fetching.get() + prefetch_stride)
                if a.offsets is not None:
                    offset = (a.offsets + k + n).load()
                vectors = [(panel + n * width).load(f.lanes) for panel in panels]
                for sums, line in zip(tile, a.starts, strict=True):
                    add(sums, vectors, (line + offset + n * a.step).load())
                    offset = f.after([total.get() for total in sums], offset)
