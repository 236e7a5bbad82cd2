"""A weight's gradient at the kept positions only: of AᵀG, for A[M, K] and G[M, N], as split tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I8, I64, first_lanes
from oarlock_native._kernels.panels import transposed
from oarlock_native._kernels.sparse_gemv import picker
from oarlock_native._kernels.tiles import BTiles
from oarlock_native._runtime.memory import round_up

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr, Pointer
    from oarlock_native._kernels.sparse_layout import SparseLayout

PANEL_ROWS = 128  # at most; a chunk of A is then 16 KB, and stays in the first-level cache
_SUMS = 8  # under way at once, which hides the latency of a multiply-add


@kernel
def kept_gradient(f: KernelBuilder, layout: SparseLayout, vectors: int) -> None:
    """For many rows. They are the lanes, as in `sparse_gemm`, so each kept weight is a dot product of lines.

    A unit of work is `task_rows` by `task_chunks` by `task_strips`. The sums of all but the first rows go to
    `others`, for `add_parts`. G is in transposed panels of so many `vectors`; `by_rows`, each thread packs
    its own with `pack_g`. `pack_a` transposes one chunk of a panel of A at a time, in parts of `run`.
    No rows at all are declined.
    """
    M, chunks, strips, run, a_pitch = f.sizes("M chunks strips run a_pitch")
    task_rows, task_chunks, task_strips = f.sizes("task_rows task_chunks task_strips")
    f.decline_if(M < 1)
    tiles, lanes, width, depth = BTiles(f, layout), f.lanes, vectors * f.lanes, layout.depth
    blocks, by_rows = (strips + task_strips - 1) // task_strips, f.size("by_rows") > 0
    rectangles = (chunks + task_chunks - 1) // task_chunks * blocks
    with f.loop(*f.task_range((M + task_rows - 1) // task_rows * rectangles)) as unit:
        row_part, first_strip = unit // rectangles, unit % blocks * task_strips
        first_row, first_chunk = row_part * task_rows, unit % rectangles // blocks * task_chunks
        end_chunk = (first_chunk + task_chunks).min(chunks)
        others = f.buffer("others") + (row_part - 1) * strips * chunks * (layout.slots * lanes)
        result = f.buffer("b_tiles").unless(row_part > 0, others)
        with f.loop(first_row, (first_row + task_rows).min(M), width) as top:
            panel = f.buffer("g") + by_rows.select(f.thread() * width, top) * strips * lanes
            with f.when(by_rows):
                f.delegate("pack_g", top, f.number(0), panel.address())
            with f.loop(first_chunk, end_chunk) as chunk:
                k0 = chunk * depth
                with f.loop(k0 // run, ((k0 + depth).min(f.size("K")) + run - 1) // run) as part:
                    f.delegate("pack_a", top, part, (f.scratch + -k0 * width).address())
                is_last = chunk + 1 >= end_chunk
                coming_top = is_last.select((top + width).min(M - 1), top)
                coming = f.buffer("a") + (
                    coming_top * a_pitch + is_last.select(first_chunk, chunk + 1) * depth
                )
                last_row = (M - coming_top).min(width) - 1
                with f.loop(first_strip, (first_strip + task_strips).min(strips)) as strip:
                    words, _ = tiles.chunk(number := strip * chunks + chunk)
                    values, onward = (
                        result + number * (layout.slots * lanes),
                        (strip + 1 < strips).select(chunks, 0),
                    )
                    (words + onward * lanes).prefetch()
                    by_output = f.stack_memory(lanes * (pitch := round_up(layout.slots, lanes)))
                    with f.loop(0, lanes) as lane:
                        # Each output asks for one row of A's next chunk, and for its share of the next sums.
                        row = ((strip - first_strip) * lanes + lane).min(last_row)
                        for k in (*range(0, depth, 16), depth - 1):
                            (coming + (row * a_pitch + k)).prefetch(2)
                        (values + (onward * lanes + lane) * layout.slots).prefetch()
                        g = panel + (strip * lanes + lane) * width
                        for n, total in enumerate(_one_output(f, layout, (words + lane).load(), g, vectors)):
                            (by_output + (lane * pitch + n * lanes)).store(total)
                    _store_by_slot(f, layout.slots, by_output, values, adds=top > first_row)


def _store_by_slot(f: KernelBuilder, slots: int, by_output: Pointer, values: Pointer, adds: Expr) -> None:
    lanes, pitch = f.lanes, round_up(slots, f.lanes)
    for first in range(0, slots, lanes):
        square = transposed([(by_output + (n * pitch + first)).load(lanes) for n in range(lanes)])
        homes = [values + slot * lanes for slot in range(first, min(first + lanes, slots))]
        for is_later in f.either(adds):
            for home, total in zip(homes, square, strict=False):
                home.store(total + home.load(lanes) if is_later else total)


@kernel
def add_parts(f: KernelBuilder) -> None:
    """Add each of `count` arrays at `others` to `result`. All have `size` elements, in whole vectors."""
    result, size = f.buffer("result"), f.size("size")
    with f.loop(*f.task_range(size // f.lanes)) as vector:
        total = f.variable((result + vector * f.lanes).load(f.lanes))
        with f.loop(0, f.size("count")) as part:
            total.set(total.get() + (f.buffer("others") + (part * size + vector * f.lanes)).load(f.lanes))
        (result + vector * f.lanes).store(total.get())


def _one_output(f: KernelBuilder, layout: SparseLayout, word: Expr, g: Pointer, vectors: int) -> list[Expr]:
    """One output's dot products with the chunk in the scratch memory, with a slot in each lane."""
    width, lanes = vectors * f.lanes, f.lanes
    count = round_up(layout.slots, max(lanes, _SUMS))
    sums: dict[int, Expr] = {}
    for first in range(0, count, _SUMS):
        slots = range(first, min(first + _SUMS, layout.slots))
        lines = []
        for slot in slots:
            position = (word >> slot * layout.bits & (1 << layout.bits) - 1).opaque().unsigned(I64)
            line = (f.scratch.of(I8) + position * (4 * width)).of(g.element).opaque()
            lines.append(line + slot // layout.keep * layout.m * width)
        own = [f.vector(0)] * _SUMS
        for n in range(vectors):
            factor = (g + n * lanes).load(lanes)
            for index, line in enumerate(lines):
                inputs = (line + n * lanes).load(lanes)
                own[index] = inputs.fma(factor, own[index]) if n else inputs * factor
        sums |= enumerate(own, first)
        for bit in (2, 4, 1):  # the first round has the most work, and this order makes it the cheapest
            _fold(sums, bit, first)
        if f.target.registers < 32:  # too few to keep G's line for the next slots
            g = g.opaque()
    _fold(sums, 8, 0)
    return [sums[first] for first in range(0, layout.slots, lanes)]


def _fold(sums: dict[int, Expr], bit: int, first: int) -> None:
    """Halve the sums from `first` on. A lane goes on with the one whose number has the same `bit`."""
    for number in [one for one in sums if one >= first and not one & bit]:
        low = sums[number]
        if bit < (lanes := low.lanes or 1):
            high = sums.pop(number | bit)
            own = low.shuffle([lanes + n if n & bit else n for n in range(lanes)], high)
            sums[number] = own + low.shuffle(
                [lanes + (n ^ bit) if n & bit else n | bit for n in range(lanes)], high
            )


@kernel
def kept_gradient_by_picking(f: KernelBuilder, layout: SparseLayout) -> None:
    """For a few rows and groups of four. The lanes are outputs, which pick their inputs as in `sparse_gemv`.

    A is from `pad_rows`.
    """
    M, N, chunks, padded_K = f.sizes("M N chunks padded_K")
    tiles, lanes = BTiles(f, layout), f.lanes
    with f.loop(*f.task_range((N + (lanes - 1)) // lanes)) as strip:
        mask = first_lanes(N - strip * lanes, lanes)
        with f.loop(0, M) as row:
            (f.scratch + row * lanes).store((f.buffer("g") + (row * N + strip * lanes)).load_where(mask))
        with f.loop(0, chunks) as chunk, f.loop(0, layout.slots, _SUMS) as first:
            positions, values = tiles.chunk(strip * chunks + chunk)
            words = positions.load(lanes) >> (first * 2).convert(positions.element)
            picks = [picker(f, words >> 2 * slot, _SUMS) for slot in range(_SUMS)]
            sums = [f.variable(f.vector(0)) for _ in picks]
            a = f.buffer("a") + (chunk * layout.depth + first // layout.keep * 4)
            with f.loop(0, M) as row:
                factor = (f.scratch + row * lanes).load(lanes)
                groups = [(a + row * padded_K + 4 * n).load(4) for n in range(_SUMS // layout.keep)]
                for slot, (pick, total) in enumerate(zip(picks, sums, strict=True)):
                    total.set(pick(groups[slot // layout.keep]).fma(factor, total.get()))
            for slot, total in enumerate(sums):
                (values + (first + slot) * lanes).store(total.get())
