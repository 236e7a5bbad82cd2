"""The n:m GEMM for many rows, which is load-bound: each multiply-add loads its own vector of A.

The lanes are rows of the batch. A comes transposed, in panels of a few vectors, so a kept weight
multiplies the one line of the panel that its position names. Pruned weights cost nothing at all.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, Variable, kernel
from oarlock_native._codegen.expressions import F32, F64, I8, I64
from oarlock_native._kernels.panels import Matrix, transposed, write_square, zero_if_finite
from oarlock_native._kernels.tiles import BTiles

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._codegen.expressions import Expr, Pointer
    from oarlock_native._kernels.sparse_layout import SparseLayout

# The part of a panel, and the most of a strip, that stay in the first-level cache while they are used.
_BLOCK_BYTES, _BLOCK_CHUNKS = 16 << 10, 4
_UNROLLED = 32  # multiply-adds in the innermost loop


def panel_width(lanes: int, vectors: int) -> int:
    """A power of two, so that a position becomes an offset by a shift alone."""
    return lanes << (vectors - 1).bit_length()


@kernel
def pack_shared(f: KernelBuilder) -> None:
    """Every panel of A, for all threads. `pack_a(first row, part, panel)` packs one of its `parts`."""
    M, width, parts, padded_K = f.sizes("M width parts padded_K")
    with f.loop(*f.task_range((M + width - 1) // width * parts)) as unit:
        top = unit // parts * width
        f.delegate("pack_a", top, unit % parts, (f.buffer("a") + top * padded_K).address())


@kernel
def pack_rows(f: KernelBuilder) -> None:
    """One `run` of K of one panel of a matrix's rows. NaN and infinity are declined."""
    (top, part, address), (M, K, run, width, padded_K) = f.caller_args(3), f.sizes("M K run width padded_K")
    matrix, unusual = Matrix(f.buffer("source"), K, M, is_transposed=True), f.variable(f.vector(0))
    k0, panel = part * run, f.scratch.at(address)
    with f.loop(0, width, f.lanes) as row, f.loop(k0, (k0 + run).min(padded_K), f.lanes) as k:
        square = matrix.square(f, k, top + row)
        for n, vector in enumerate(square):
            (panel + ((k + n) * width + row)).store(vector)
        unusual.set(unusual.get() + zero_if_finite(square))
    f.decline_if(unusual.get().compare("!=", 0).any())


@kernel
def sparse_gemm(f: KernelBuilder, layout: SparseLayout, vectors: int, is_split: bool) -> None:
    """C = AB + bias, with A in panels whose first `vectors` hold rows.

    A unit of work is one panel by `task_strips` strips of B. With `private_panels`, each thread packs the
    panel that it is about to use; otherwise `pack_shared` has packed them all.
    """
    M, N, padded_K, task_strips = f.sizes("M N padded_K task_strips")
    width, strips = panel_width(f.lanes, vectors), (N + (f.lanes - 1)) // f.lanes
    blocks, is_private = (strips + task_strips - 1) // task_strips, f.size("private_panels") > 0
    first, end = f.task_range((M + (width - 1)) // width * blocks)
    with f.loop(first, end) as unit:
        top, first_strip = unit // blocks * width, unit % blocks * task_strips
        panel = f.buffer("a") + is_private.select(f.thread() * width, top) * padded_K
        is_new = unit.compare("==", first) | first_strip.compare("==", 0)
        with f.when(is_private & is_new), f.loop(0, f.size("parts")) as part:
            f.delegate("pack_a", top, part, panel.address())
        own = (strips - first_strip).min(task_strips)
        _multiply(f, BTiles(f, layout, is_split), vectors, panel, top, first_strip, own)
        f.delegate("store", top, first_strip * f.lanes, ((first_strip + own) * f.lanes).min(N))


def _multiply(
    f: KernelBuilder, b: BTiles, vectors: int, panel: Pointer, top: Expr, first_strip: Expr, strips: Expr
) -> None:
    """One panel by some strips, which leaves their part of C transposed in the scratch memory."""
    layout, bias, chunks = b.layout, f.buffer("bias"), f.size("chunks")
    lanes, width = f.lanes, panel_width(f.lanes, vectors)
    tile_columns = next(n for n in (8, 4, 2, 1) if n <= lanes and n * vectors <= f.target.registers * 3 // 4)
    block_chunks = min(max(1, _BLOCK_BYTES // (4 * width * layout.depth)), _BLOCK_CHUNKS)

    with f.loop(0, strips * lanes) as own_column:
        index = first_strip * lanes + own_column
        offset = (bias + index).load(lanes, (f.size("bias_count") - index).min(1)).shuffle([0] * lanes)
        for n in range(vectors):
            (f.scratch + (own_column * width + n * lanes)).store(offset)

    turn = f.variable(f.number(0))
    with f.loop(0, chunks, block_chunks) as k0, f.loop(0, strips) as strip:
        first_chunk = (first_strip + strip) * chunks
        # Strips are far apart, so ask for what comes next; each tile asks for its part of that.
        onward = (strip + 1 < strips).select(chunks, -strip * chunks + block_chunks)
        with f.loop(0, lanes, tile_columns) as lane:
            _prefetch_c(f, turn, top, width, first_strip * lanes, strips * lanes)
            homes = [
                [
                    f.scratch + ((strip * lanes + lane) * width + (column * width + n * lanes))
                    for n in range(vectors)
                ]
                for column in range(tile_columns)
            ]
            tile = [[f.variable(home.load(lanes)) for home in line] for line in homes]
            with f.loop(k0, (k0 + block_chunks).min(chunks)) as chunk:
                b.prefetch(first_chunk + chunk + onward, lane, tile_columns)
                words, weights = (one + lane for one in b.chunk(first_chunk + chunk))
                _add_chunk(f, layout, tile, words, weights, panel + chunk * (layout.depth * width), width)
            for sums, line in zip(tile, homes, strict=True):
                for total, home in zip(sums, line, strict=True):
                    home.store(total.get())


def _prefetch_c(f: KernelBuilder, turn: Variable, top: Expr, width: int, left: Expr, columns: Expr) -> None:
    """A few lines in each turn. Storing C has no arithmetic to hide its misses behind."""
    (M, N), now = f.sizes("M N"), turn.get()
    with f.when((column := now // width * 64) < columns):
        for part in range(0, 64, 16):
            (
                f.buffer("c") + ((top + now % width).min(M - 1) * N + left + (column + part).min(columns - 1))
            ).prefetch(2)
    turn.set(now + 1)


def _add_chunk(
    f: KernelBuilder,
    layout: SparseLayout,
    tile: list[list[Variable]],
    positions: Pointer,
    own: Pointer,
    lines: Pointer,
    width: int,
) -> None:
    """A kept weight costs a rotation, a mask and an addition beside its loads and multiply-adds."""
    fitting = _UNROLLED // (layout.keep * len(tile) * len(tile[0]))
    groups = max(
        n for n in range(1, layout.groups + 1) if n == 1 or (n <= fitting and layout.groups % n == 0)
    )
    shift = (4 * width).bit_length() - 1
    words = [f.variable((positions + column).load()) for column in range(len(tile))]
    with f.loop(0, layout.groups, groups) as group:
        weights, start = (
            (own + group * (layout.keep * f.lanes)).opaque(),
            (lines + group * (layout.m * width)).opaque(),
        )
        for slot in range(groups * layout.keep):
            factors = _each_repeated(f, weights + slot * f.lanes, len(tile))
            for word, sums, weight in zip(words, tile, factors, strict=True):
                offset = (
                    word.get().rotated(slot * layout.bits - shift).opaque() & (1 << layout.bits) - 1 << shift
                )
                line = (start.of(I8) + offset.unsigned(I64)).of(start.element)
                if len(sums) > 1:  # on Intel, an address of two registers makes each multiply-add two steps
                    line = line.opaque()
                for n, total in enumerate(sums):
                    values = (line + (slot // layout.keep * layout.m * width + n * f.lanes)).load(f.lanes)
                    total.set(values.fma(weight, total.get()))
        for word in words:
            word.set(word.get().rotated(groups * layout.keep * layout.bits))


def _each_repeated(f: KernelBuilder, numbers: Pointer, count: int) -> Iterator[Expr]:
    """A vector for each. Loads are the limit, and on x86 shuffles are spare, so a few share one."""
    together = min(count, 4) if f.lanes >= 8 else 1
    for first in range(0, count, together):
        if together == 1:
            yield (numbers + first).load().splat(f.lanes)
            continue
        pairs = (numbers + first).of(F64).load(together // 2)
        loaded = pairs.shuffle([n % (together // 2) for n in range(f.lanes // 2)]).reinterpret(F32).opaque()
        for own in range(together):
            yield loaded.shuffle([own + lane // 4 * 4 for lane in range(f.lanes)])


@kernel
def store_transposed(f: KernelBuilder) -> None:
    """Some columns of one panel's sums, from scratch memory into C, and on to `epilogue`."""
    (top, first, end), (M, N, width, first_row) = (
        f.caller_args(3),
        f.sizes("M N width first_row"),
    )
    height, c = (M - top).min(width), f.buffer("c")
    with f.loop(0, height, f.lanes) as row:
        with f.loop(first, end, f.lanes) as column:
            sums, corner = (
                f.scratch + ((column - first) * width + row),
                c + ((top + row) * N + column),
            )
            square = transposed([(sums + width * n).load(f.lanes) for n in range(f.lanes)])
            write_square(f, square, lambda n: corner + N * n, height - row, end - column)
        done = first_row + top + row
        f.delegate("epilogue", done, done + (height - row).min(f.lanes), first, end)
