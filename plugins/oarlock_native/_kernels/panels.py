"""Cutting a matrix into panels: `[panel][depth][width]`, padded with zeros, for products to stream."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import BOOL

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from oarlock_native._expressions import Expr, Pointer

DEPTH_IN_A_SHARE = 64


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


def is_not_finite(values: Expr) -> Expr:
    return (values.intrinsic("fabs") < math.inf).compare("==", 0)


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

    def squares(self, k: KernelBuilder, level: Expr, column: Expr) -> Iterator[list[Expr]]:
        """The square at this place, a vector for each level of depth; once for inside, once for an edge."""
        line, lines, offset, length = (
            (column, self.columns, level, self.depth)
            if self.flipped
            else (level, self.depth, column, self.columns)
        )
        corner = self.start + (line * length + offset)
        for inside in k.either((line + k.lanes <= lines) & (offset + k.lanes <= length)):
            counts = [
                None if inside else (line + n < lines).choose(length - offset, 0) for n in range(k.lanes)
            ]
            vectors = [(corner + length * n).load(k.lanes, count) for n, count in enumerate(counts)]
            yield transposed(vectors) if self.flipped else vectors


@kernel
def pack_panels(k: KernelBuilder, *, flipped: bool, finite_only: bool) -> None:
    """`width` and `padded_depth` are whole vectors. With `finite_only`, NaN and infinity are declined."""
    first_matrix = Matrix.from_arguments(k, flipped=flipped)
    packed, width, padded_depth = k.buffer("packed"), k.size("width"), k.size("padded_depth")
    panels, elements = (first_matrix.columns + width - 1) // width, first_matrix.depth * first_matrix.columns
    shares = (padded_depth + (DEPTH_IN_A_SHARE - 1)) // DEPTH_IN_A_SHARE
    unusual = k.variable(k.vector(0, BOOL))
    with k.loop(*k.share(k.size("stacks") * panels * shares)) as unit:
        panel, top = unit // shares, unit % shares * DEPTH_IN_A_SHARE
        matrix = attrs.evolve(first_matrix, start=first_matrix.start + panel // panels * elements)
        # Read along the source's lines: they may be a power of two apart, and then evict one another.
        levels = (top, (top + DEPTH_IN_A_SHARE).at_most(padded_depth), k.lanes)
        outer, inner = ((0, width, k.lanes), levels) if flipped else (levels, (0, width, k.lanes))
        with k.loop(*outer) as first, k.loop(*inner) as second:
            level, column = (second, first) if flipped else (first, second)
            corner = packed + ((panel * padded_depth + level) * width + column)
            for square in matrix.squares(k, level, panel % panels * width + column):
                for n, vector in enumerate(square):
                    (corner + width * n).store(vector)
                    if finite_only:
                        unusual.set(unusual.get() | is_not_finite(vector))
    k.decline_if(unusual.get().any())
