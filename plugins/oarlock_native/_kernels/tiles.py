"""The tiles of `sparse_layout`, split: the values alone in one array, and the words of positions in another.

A weight that trains under a mask is held so. Its positions stay, and an update is a loop over the values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I32, first_lanes
from oarlock_native._kernels.panels import transposed

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from oarlock_native._codegen.expressions import Expr, Pointer
    from oarlock_native._kernels.sparse_layout import SparseLayout


_AHEAD = 64  # elements along a dense line. A chunk has more lines than the processor follows


class BTiles:
    """The argument `<name>_tiles` and, if it is split, `<name>_words`."""

    def __init__(
        self, f: KernelBuilder, layout: SparseLayout, is_split: bool = True, name: str = "b"
    ) -> None:
        self.layout, self._lanes, self._tiles = layout, f.lanes, f.buffer(f"{name}_tiles")
        self._words = f.buffer(f"{name}_words", I32) if is_split else None

    def chunk(self, number: Expr) -> tuple[Pointer, Pointer]:
        """Its vector of words, and its vectors of values. Chunks are numbered through all the strips."""
        if self._words is not None:
            return self._words + number * self._lanes, self._tiles + number * (
                self.layout.slots * self._lanes
            )
        start = self._tiles + number * (self.layout.vectors * self._lanes)
        return start.of(I32), start + self._lanes

    def prefetch(self, number: Expr, lane: Expr, count: int) -> None:
        """The share of a chunk that falls to `count` lanes from `lane`."""
        words, values = self.chunk(number)
        words.prefetch()
        for part in range(0, count * self.layout.slots, 16):
            (values + lane * self.layout.slots + part).prefetch()


def _choices(layout: SparseLayout, words: Expr, slot: int) -> Iterator[tuple[int, Expr]]:
    """The inputs of a chunk that a slot may hold, each with the lanes in which it does. Positions rise."""
    group, rank = divmod(slot, layout.keep)
    position = words >> slot * layout.bits & (1 << layout.bits) - 1
    for member in range(rank, layout.m - layout.keep + rank + 1):
        yield group * layout.m + member, position.compare("==", member)


def _dense_lines(f: KernelBuilder, tiles: BTiles, number: Expr) -> list[Expr]:
    """A vector for each input of a chunk."""
    layout, (positions, values) = tiles.layout, tiles.chunk(number)
    words, lines = positions.load(f.lanes), [f.vector(0)] * layout.depth
    for slot in range(layout.slots):
        kept = (values + slot * f.lanes).load(f.lanes)
        for k, is_here in _choices(layout, words, slot):
            lines[k] = is_here.select(kept, lines[k])
    return lines


def _store_kept(f: KernelBuilder, tiles: BTiles, number: Expr, lines: Pointer, pitch: int) -> None:
    """Fill a chunk from a vector for each of its inputs."""
    layout, (positions, values) = tiles.layout, tiles.chunk(number)
    words = positions.load(f.lanes)
    for slot in range(layout.slots):
        (first, _), *others = _choices(layout, words, slot)
        kept = (lines + first * pitch).load(f.lanes)
        for k, is_here in others:
            kept = is_here.select((lines + k * pitch).load(f.lanes), kept)
        (values + slot * f.lanes).store(kept)


def _store_lines(f: KernelBuilder, target: Pointer, pitch: int, lines: Sequence[Expr]) -> None:
    for n, line in enumerate(lines):
        (target + n * pitch).store(line)


@kernel
def expand_tiles(f: KernelBuilder, layout: SparseLayout) -> None:
    """Into `dense`, which is `[K, N]`. A chunk's lines pass through the scratch memory."""
    tiles, (K, N, chunks), lanes = BTiles(f, layout), f.sizes("K N chunks"), f.lanes
    with f.loop(*f.task_range(chunks)) as chunk, f.loop(0, N, lanes) as column:
        _store_lines(f, f.scratch, lanes, _dense_lines(f, tiles, column // lanes * chunks + chunk))
        tiles.prefetch((column + 2 * lanes).min(N - 1) // lanes * chunks + chunk, f.number(0), lanes)
        corner = f.buffer("dense") + (chunk * layout.depth * N + column)
        with f.loop(0, (K - chunk * layout.depth).min(layout.depth)) as k:
            (corner + (k * N + _AHEAD)).prefetch(2)
            (corner + k * N).store((f.scratch + k * lanes).load(lanes), N - column)


@kernel
def gather_tiles(f: KernelBuilder, layout: SparseLayout) -> None:
    """From `dense`, which has K lines of N, `pitch` apart. The last line stands in for those beyond."""
    tiles, (K, N, pitch, chunks), lanes = BTiles(f, layout), f.sizes("K N pitch chunks"), f.lanes
    with f.loop(*f.task_range(chunks)) as chunk, f.loop(0, N, lanes) as column:
        mask = first_lanes(N - column, lanes)
        tiles.prefetch((column + 2 * lanes).min(N - 1) // lanes * chunks + chunk, f.number(0), lanes)
        with f.loop(0, layout.depth) as k:
            line = f.buffer("dense") + ((chunk * layout.depth + k).min(K - 1) * pitch + column)
            (line + _AHEAD).prefetch(2)
            (f.scratch + k * lanes).store(line.load_where(mask))
        _store_kept(f, tiles, column // lanes * chunks + chunk, f.scratch, lanes)


@kernel
def transpose_tiles(f: KernelBuilder, layout: SparseLayout) -> None:
    """`result` is B with inputs and outputs swapped, in each of `taps`. It goes square by square.

    For each tap, B has `chunks` and the result has `result_chunks`.
    """
    source, result = BTiles(f, layout), BTiles(f, layout, name="result")
    taps, chunks, strips, result_chunks, result_strips = f.sizes(
        "taps chunks strips result_chunks result_strips"
    )
    depth, lanes = layout.depth, f.lanes
    across = depth // lanes
    with f.loop(*f.task_range(taps * chunks)) as chunk, f.loop(0, result_chunks) as result_chunk:
        with f.loop(0, across) as part:
            strip, corner = result_chunk * across + part, f.scratch + part * (lanes * depth)
            for exists in f.either(strip < strips):
                lines = (
                    _dense_lines(f, source, strip * taps * chunks + chunk)
                    if exists
                    else [f.vector(0)] * depth
                )
                for k in range(0, depth, lanes):
                    _store_lines(f, corner + k, depth, transposed(lines[k : k + lanes]))
        first = chunk % chunks * across
        with f.loop(first, (first + across).min(result_strips)) as strip:
            number = (strip * taps + chunk // chunks) * result_chunks + result_chunk
            _store_kept(f, result, number, f.scratch + (strip - first) * lanes, depth)
