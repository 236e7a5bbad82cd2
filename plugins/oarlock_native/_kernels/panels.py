"""Cutting a matrix into panels: `[panel][K][width]`, padded with zeros, for a GEMM to stream.

A panel has words: float32, or pairs of bfloat16, in which case it is half as deep.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import attrs

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import F32, first_lanes
from oarlock_native._kernels.narrow import element_of, rounded, widened
from oarlock_native._kernels.pairs import as_halves, zipped

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from llvmlite import ir

    from oarlock_native._codegen.expressions import Expr, Pointer

PANEL_VECTORS = 2  # in a panel of the dense product
K_PER_UNIT = 64
LINES_AHEAD = 8  # lines of a matrix are too far apart for the processor to foresee


def transposed(square: Sequence[Expr]) -> list[Expr]:
    """A square of vectors, mirrored. Each round swaps one bit of the row number with that bit of the lane."""
    rows, lanes = list(square), len(square)
    bit = lanes
    while bit := bit // 2:
        for low in (row for row in range(lanes) if not row & bit):
            first, second = rows[low], rows[low | bit]
            rows[low] = first.shuffle([lanes + (n ^ bit) if n & bit else n for n in range(lanes)], second)
            rows[low | bit] = first.shuffle([lanes + n if n & bit else n | bit for n in range(lanes)], second)
    return rows


def zero_if_finite(vectors: Sequence[Expr]) -> Expr:
    """Zeros, with NaN in each lane where one of `vectors` has NaN or infinity."""
    total = vectors[0].like(0)
    for vector in vectors:
        total = vector.fma(0, total)
    return total


class Packing(NamedTuple):
    """How the elements of a matrix become words."""

    stored: str = "float32"
    rounds_to: str | None = None  # a 16-bit dtype, for float32 that is multiplied as if it had been cast
    in_pairs: bool = False


AS_STORED = Packing()


@attrs.frozen
class Matrix:
    """`[K, N]` in memory, or if it is transposed, `[N, K]`. It is read as words, whose rows `k` counts.

    A pair's rows are neighbours, or else are `period` apart within runs of twice that many.
    """

    start: Pointer
    K: Expr
    N: Expr
    is_transposed: bool
    packing: Packing = AS_STORED
    period: Expr | None = None

    @classmethod
    def from_arguments(cls, f: KernelBuilder, *, is_transposed: bool, packing: Packing = AS_STORED) -> Matrix:
        source = f.buffer("source", element_of(packing.stored))
        return cls(source, f.size("K"), f.size("N"), is_transposed, packing)

    def _words(self, f: KernelBuilder, stored: Expr) -> Expr:
        """Of elements that are neighbours in memory."""
        dtype, rounds_to, in_pairs = self.packing
        if in_pairs:
            return as_halves(f.target, stored).reinterpret(F32)
        return rounded(stored, rounds_to) if rounds_to else widened(stored, dtype)

    def square(self, f: KernelBuilder, k: Expr, column: Expr) -> list[Expr]:
        """The square at this place, a vector for each k."""
        vectors = self.lines(f, k, column)
        return transposed(vectors) if self.is_transposed else vectors

    def lines(self, f: KernelBuilder, k: Expr, column: Expr) -> list[Expr]:
        """The same square, with a vector for each line in memory."""
        depth = 1 + self.packing.in_pairs
        if depth > 1 and not self.is_transposed:
            square = f.stack_memory(f.lanes * f.lanes)
            with f.loop(0, f.lanes) as n:
                count = ((k + n) * 2 < self.K).select(self.N - column, 0)
                (square + n * f.lanes).store(self.row(f, k + n)(column, f.lanes, count))
            return [(square + n * f.lanes).load(f.lanes) for n in range(f.lanes)]
        line, lines, offset, length = (
            (column, self.N, k * depth, self.K) if self.is_transposed else (k, self.K, column, self.N)
        )
        corner = self.start + (line * length + offset)
        return read_square(
            f,
            lambda n: corner + length * n,
            lines - line,
            length - offset,
            words=(depth, lambda stored: self._words(f, stored)),
        )

    def row(self, f: KernelBuilder, k: Expr) -> Callable[[Expr, int, Expr | None], Expr]:
        """Reads words from a column on: how many, and how many of those exist. It is not transposed."""
        first, gap = k * (1 + self.packing.in_pairs), f.number(1)
        if self.period is not None:
            first, gap = first - k % self.period, self.period
        has_second = first + gap < self.K
        lines = [self.start + one * self.N for one in (first, has_second.select(first + gap, first))]

        def read(column: Expr, lanes: int, count: Expr | None) -> Expr:
            stored = []
            for line in lines[: 1 + self.packing.in_pairs]:
                for part in range(0, lanes, 64 // line.itemsize):
                    (line + (column + part + self.N * LINES_AHEAD)).prefetch()
                stored.append((line + column).load(lanes, count))
            if not self.packing.in_pairs:
                return self._words(f, stored[0])
            low, high = (as_halves(f.target, one) for one in stored)
            return zipped(low, has_second.select(high, 0))

        return read


def read_square(
    f: KernelBuilder,
    line_at: Callable[[Expr], Pointer],
    lines: Expr,
    length: Expr,
    element: ir.Type = F32,
    words: tuple[int, Callable[[Expr], Expr]] = (1, lambda stored: stored),
) -> list[Expr]:
    """A vector from the start of each line. There are zeros past `lines` and `length`.

    `words` has how many elements make a lane, and what makes the lanes of them.
    """
    square, width, convert = f.stack_memory(f.lanes * f.lanes, element), words[0] * f.lanes, words[1]
    vectors = [f.variable(f.vector(0, element)) for _ in range(f.lanes)]
    for inside in f.either((lines >= f.lanes) & (length >= width)):
        if not inside:  # in a loop, which is quick to compile
            with f.loop(0, f.lanes) as n:
                (square + n * f.lanes).store(f.vector(0, element))
                with f.when(n < lines):
                    (square + n * f.lanes).store(convert(line_at(n).load_where(first_lanes(length, width))))
        for index, vector in enumerate(vectors):
            if inside:
                vector.set(convert(line_at(f.number(index)).load(width)))
            else:
                vector.set((square + index * f.lanes).load(f.lanes))
    return [vector.get() for vector in vectors]


def write_square(
    f: KernelBuilder, vectors: list[Expr], line_at: Callable[[Expr], Pointer], lines: Expr, length: Expr
) -> None:
    """Store a vector at the start of each line, up to `lines` and `length`."""
    square = f.stack_memory(f.lanes * f.lanes, vectors[0].element)
    for inside in f.either((lines >= f.lanes) & (length >= f.lanes)):
        for index, vector in enumerate(vectors):
            (line_at(f.number(index)) if inside else square + index * f.lanes).store(vector)
        if not inside:
            with f.loop(0, lines.min(f.lanes)) as n:
                line_at(n).store((square + n * f.lanes).load(f.lanes), length)


@kernel
def pack_panels(f: KernelBuilder, is_transposed: bool, packing: Packing) -> None:
    """All of B. `width` and `padded_K` are whole vectors."""
    matrix = Matrix.from_arguments(f, is_transposed=is_transposed, packing=packing)
    packed, (width, padded_K) = f.buffer("packed"), f.sizes("width padded_K")
    parts = (padded_K + (K_PER_UNIT - 1)) // K_PER_UNIT
    with f.loop(*f.task_range((matrix.N + width - 1) // width * parts)) as unit:
        panel, top = unit // parts, unit % parts * K_PER_UNIT
        # Read along the source's lines: they may be a power of two apart, and then evict one another.
        k_count = (top, (top + K_PER_UNIT).min(padded_K), f.lanes)
        outer, inner = ((0, width, f.lanes), k_count) if is_transposed else (k_count, (0, width, f.lanes))
        with f.loop(*outer) as first, f.loop(*inner) as second:
            k, column = (second, first) if is_transposed else (first, second)
            corner = packed + ((panel * padded_K + k) * width + column)
            square = matrix.square(f, k, panel * width + column)
            for n, vector in enumerate(square):
                (corner + width * n).store(vector)


@kernel
def pack_block(f: KernelBuilder, is_transposed: bool, packing: Packing, has_period: bool) -> None:
    """One block of one B of a batch, into the scratch memory of the dense GEMM.

    With a period, the batch is one matrix of `rows`, of which the last item may have fewer than K.
    """
    (item, k0, k_count, first, end), kc, width = f.caller_args(5), f.size("kc"), PANEL_VECTORS * f.lanes
    matrix = Matrix.from_arguments(f, is_transposed=is_transposed, packing=packing)
    matrix = attrs.evolve(matrix, start=matrix.start + item * matrix.K * matrix.N)
    if has_period:
        matrix = attrs.evolve(matrix, K=f.size("rows") - item * matrix.K, period=f.size("period"))
    if is_transposed:
        with (
            f.loop(0, (end - first + (width - 1)) // width * width, f.lanes) as column,
            f.loop(0, k_count, f.lanes) as k,
        ):
            corner = f.scratch + ((column // width * kc + k) * width + column % width)
            for n, vector in enumerate(matrix.square(f, k0 + k, first + column)):
                (corner + width * n).store(vector)
        return
    with f.loop(0, k_count) as k:
        read = matrix.row(f, k0 + k)
        for column, count in f.vectors(0, end - first, width):
            (f.scratch + (column * kc + k * width)).store(read(first + column, width, count))
