"""The dense GEMM: a tile of C stays in registers while a packed panel of B streams past.

It goes along K in words, which are float32 or pairs of bfloat16. C is float32.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from oarlock_native._codegen.builder import KernelBuilder, Variable, kernel
from oarlock_native._codegen.expressions import F32, I8, I16, I32, I64, first_lanes
from oarlock_native._kernels.endings import Ending, ender, require_bounds
from oarlock_native._kernels.narrow import NARROW, to_bits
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

    A unit of work is a rectangle of `task_rows` by `task_panels`, summed over `kc` of K at a time and then
    given to `epilogue`. B is in `b_panels` already, or else `pack_b` packs each block of it. If N fits
    into fewer `vectors` than a panel has, the others are left out. The tables of an indexed A count words.
    """
    require_bounds(f, ending)
    M, N, task_rows, task_panels, kc, padded_K = f.sizes("M N task_rows task_panels kc padded_K")
    K = (f.size("K") + 1) >> 1 if in_pairs else f.size("K")
    width, packs = PANEL_VECTORS * f.lanes, f.size("pack_b") > 0
    panels, row_tasks = (N + (width - 1)) // width, (M + task_rows - 1) // task_rows
    rectangles = row_tasks * ((panels + task_panels - 1) // task_panels)
    panel_step = packs.select(kc, padded_K) * width

    with f.loop(*f.task_range(f.size("batch") * rectangles)) as unit:
        item, top = unit // rectangles, unit % row_tasks * task_rows
        first_panel = unit % rectangles // row_tasks * task_panels
        bottom, own_panels = (top + task_rows).min(M), (panels - first_panel).min(task_panels)
        first, end = first_panel * width, ((first_panel + own_panels) * width).min(N)
        a = f.buffer("a", I16 if in_pairs else F32) + item * f.size("a_stride")

        with f.loop(0, K.max(1), kc) as k0:
            k_count = (K - k0).min(kc)
            f.delegate("pack_b", item, k0, k_count, first, end)
            b = (f.buffer("b_panels") + (first_panel * panel_step + k0 * width)).unless(packs, f.scratch)
            # While this block is multiplied, the tiles fetch the next one between them. Where there is
            # none they fetch this one, since asking for memory that is not mapped is very slow.
            onward = (first_panel + own_panels * 2 <= panels).select(own_panels * panel_step - k0 * width, 0)
            coming = b + packs.select(0, (k0 + kc < K).select(kc * width, onward))
            turn = f.variable(f.number(0))
            with f.loop(top, bottom, mr) as row:
                # At the edges, a tile repeats its last row or panel.
                tile_row = [(row + n).min(bottom - 1) for n in range(mr)]
                a_rows = _a_rows(f, form, a, tile_row, k0, k_count, turn.get())
                with f.loop(0, own_panels, tile_panels) as panel:
                    chosen = [(panel + n).min(own_panels - 1) for n in range(tile_panels)]
                    parts = [(one, vector * f.lanes) for one in chosen for vector in range(vectors)]
                    ahead = (coming + (panel + turn.get() % tile_panels).min(own_panels - 1) * panel_step).of(
                        I8
                    )
                    ahead += (
                        turn.get()
                        // tile_panels
                        * (k_count * width // max(width, 32))
                        * f.size("prefetch_stride")
                    )
                    _microkernel(
                        f,
                        a_rows,
                        [b + (one * panel_step + offset) for one, offset in parts],
                        [(item * M + one) * N for one in tile_row],
                        [first + one * width + offset for one, offset in parts],
                        (k0, k_count, k0 + kc >= K),
                        ahead if mr > 3 and vectors > 1 else None,
                        ending,
                        in_pairs,
                    )
                turn.set(turn.get() + 1)
                with f.when(k0 + kc >= K):
                    f.delegate("epilogue", item * M + row, item * M + tile_row[-1] + 1, first, end)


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
    a: _ARows,
    b_vectors: list[Pointer],
    c_offsets: list[Expr],
    starts: list[Expr],
    block: tuple[Expr, Expr, Expr],
    ahead: Pointer | None,
    ending: Ending,
    in_pairs: bool,
) -> None:
    """Add one block's products to a vector at each of `starts` in each row of C at `c_offsets`."""
    c_rows = [f.buffer("c") + offset for offset in c_offsets]
    (N, prefetch_stride), (k0, k_count, is_last) = f.sizes("N prefetch_stride"), block
    bias = f.buffer("bias")
    apart = (k0 > 0) & (f.size("sums_blocks_apart") > 0)  # this block is summed from zero, and then added
    known = (k0 > 0).select(apart.select(0, N), f.size("bias_count"))
    masks = [first_lanes(known - start, f.lanes) for start in starts]
    sources = [bias.unless(k0 > 0, c) for c in c_rows]
    tile = [
        [f.variable((source + start).load_where(mask)) for start, mask in zip(starts, masks, strict=True)]
        for source in sources
    ]

    dtype = next((name for name in ending if name in NARROW), None)
    final_rows = [f.buffer("narrowed", I16) + offset for offset in c_offsets] if dtype else c_rows
    for c in final_rows:  # or the stores at the end would wait for these lines one after another
        for start in starts[:: 64 // c.itemsize // f.lanes]:
            (c + start).prefetch()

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

    masks = [first_lanes(N - start, f.lanes) for start in starts]
    with f.when(apart):
        for sums, c in zip(tile, c_rows, strict=True):
            for total, start, mask in zip(sums, starts, masks, strict=True):
                total.set(total.get() + (c + start).load_where(mask))
    if ending:
        with f.when(is_last):
            ended = ender(f, tuple(name for name in ending if name != dtype))
            for sums, row in zip(tile, c_offsets, strict=True):
                for total, start, mask in zip(sums, starts, masks, strict=True):
                    total.set(ended(total.get(), row + start, mask))
    for narrows in f.either(is_last) if dtype else [False]:
        rows = final_rows if narrows else c_rows
        for whole in [False] if f.target.has("avx512bw") else f.either(starts[-1] + f.lanes <= N):
            for sums, row_start in zip(tile[::-1], rows[::-1], strict=True):  # a row goes after its repeats
                for total, start, mask in zip(sums, starts, masks, strict=True):
                    values = to_bits(total.get(), dtype) if narrows and dtype else total.get()
                    # A masked store is slow, but for AVX-512's.
                    (row_start + start).store_where(values, None if whole else mask)
