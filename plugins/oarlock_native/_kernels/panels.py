"""Cutting a matrix into panels: `[panel][depth][width]`, padded with zeros, for products to stream."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import F32, first_lanes

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from llvmlite import ir

    from oarlock_native._expressions import Expr, Pointer

PANEL_VECTORS = 2  # in a panel of the dense product
DEPTH_IN_A_SHARE = 64
LINES_AHEAD = 8  # lines of a matrix are too far apart for the processor to foresee


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """A square of vectors, mirrored. Each round swaps one bit of the row number with that bit of the lane."""
    rows, lanes = list(rows), len(rows)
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
        total = vector.times_plus(0, total)
    return total


@attrs.frozen
class Matrix:
    """`[depth, columns]` in memory, or with `flipped`, `[columns, depth]`."""

    start: Pointer
    depth: Expr
    columns: Expr
    flipped: bool

    @classmethod
    def from_arguments(cls, k: KernelBuilder, *, flipped: bool) -> Matrix:
        return cls(k.buffer("source"), k.size("depth"), k.size("columns"), flipped)

    def square(self, k: KernelBuilder, level: Expr, column: Expr) -> list[Expr]:
        """The square at this place, a vector for each level of depth."""
        line, lines, offset, length = (
            (column, self.columns, level, self.depth)
            if self.flipped
            else (level, self.depth, column, self.columns)
        )
        corner = self.start + (line * length + offset)
        vectors = read_square(k, lambda n: corner + length * n, lines - line, length - offset)
        return transposed(vectors) if self.flipped else vectors


def read_square(
    k: KernelBuilder, line_at: Callable[[Expr], Pointer], lines: Expr, length: Expr, element: ir.Type = F32
) -> list[Expr]:
    """A vector from the start of each line. There are zeros past `lines` and `length`."""
    square = k.stack_memory(k.lanes * k.lanes, element)
    vectors = [k.variable(k.vector(0, element)) for _ in range(k.lanes)]
    for inside in k.either((lines >= k.lanes) & (length >= k.lanes)):
        if not inside:  # in a loop, which is quick to compile
            with k.loop(0, k.lanes) as n:
                (square + n * k.lanes).store(k.vector(0, element))
                with k.when(n < lines):
                    (square + n * k.lanes).store(line_at(n).load_where(first_lanes(length, k.lanes)))
        for index, vector in enumerate(vectors):
            vector.set((line_at(k.number(index)) if inside else square + index * k.lanes).load(k.lanes))
    return [vector.get() for vector in vectors]


def write_square(
    k: KernelBuilder, vectors: list[Expr], line_at: Callable[[Expr], Pointer], lines: Expr, length: Expr
) -> None:
    """Store a vector at the start of each line, up to `lines` and `length`."""
    square = k.stack_memory(k.lanes * k.lanes, vectors[0].element)
    for inside in k.either((lines >= k.lanes) & (length >= k.lanes)):
        for index, vector in enumerate(vectors):
            (line_at(k.number(index)) if inside else square + index * k.lanes).store(vector)
        if not inside:
            with k.loop(0, lines.at_most(k.lanes)) as n:
                line_at(n).store((square + n * k.lanes).load(k.lanes), length)


@kernel
def pack_panels(k: KernelBuilder, *, flipped: bool, finite_only: bool) -> None:
    """`width` and `padded_depth` are whole vectors. With `finite_only`, NaN and infinity are declined."""
    matrix = Matrix.from_arguments(k, flipped=flipped)
    packed, (width, padded_depth) = k.buffer("packed"), k.sizes("width padded_depth")
    shares = (padded_depth + (DEPTH_IN_A_SHARE - 1)) // DEPTH_IN_A_SHARE
    unusual = k.variable(k.vector(0))
    with k.loop(*k.share((matrix.columns + width - 1) // width * shares)) as unit:
        panel, top = unit // shares, unit % shares * DEPTH_IN_A_SHARE
        # Read along the source's lines: they may be a power of two apart, and then evict one another.
        levels = (top, (top + DEPTH_IN_A_SHARE).at_most(padded_depth), k.lanes)
        outer, inner = ((0, width, k.lanes), levels) if flipped else (levels, (0, width, k.lanes))
        with k.loop(*outer) as first, k.loop(*inner) as second:
            level, column = (second, first) if flipped else (first, second)
            corner = packed + ((panel * padded_depth + level) * width + column)
            square = matrix.square(k, level, panel * width + column)
            for n, vector in enumerate(square):
                (corner + width * n).store(vector)
            if finite_only:
                unusual.set(unusual.get() + zero_if_finite(square))
    k.decline_if(unusual.get().compare("!=", 0).any())


@kernel
def pack_block(k: KernelBuilder, *, flipped: bool) -> None:
    """Some levels and columns of one of a stack of matrices, into the scratch memory of the dense product."""
    stack, front, levels, first, end = k.handed(5)
    matrix, block, width = Matrix.from_arguments(k, flipped=flipped), k.size("block"), PANEL_VECTORS * k.lanes
    matrix = attrs.evolve(matrix, start=matrix.start + stack * matrix.depth * matrix.columns)
    if flipped:
        with (
            k.loop(0, (end - first + (width - 1)) // width * width, k.lanes) as column,
            k.loop(0, levels, k.lanes) as level,
        ):
            corner = k.scratch + ((column // width * block + level) * width + column % width)
            for n, vector in enumerate(matrix.square(k, front + level, first + column)):
                (corner + width * n).store(vector)
        return
    with k.loop(0, levels) as level:
        line = matrix.start + ((front + level) * matrix.columns + first)
        for column, count in k.vectors(0, end - first, width):
            (line + (column + matrix.columns * LINES_AHEAD)).prefetch()
            (k.scratch + (column * block + level * width)).store((line + column).load(width, count))
