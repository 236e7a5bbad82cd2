"""Grouped convolutions and their gradients, as one product in which each column reads its own group."""

from __future__ import annotations

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I64, first_lanes

TILE_ROWS = 6
_K_IN_A_PASS = 256  # so that the tiles of a unit find that much of B in the cache
TILES_IN_A_UNIT = 8


@kernel
def grouped_gemm(f: KernelBuilder, inputs: int, outputs: int) -> None:
    """C[m, n] = sum over k of A[m, k, n // outputs * inputs] * B[k, n], for each item of a batch.

    A[m, k] is at `row_offsets[m] + k_offsets[k]`. A group has so many `inputs` and `outputs`. Where groups
    are narrow, a vector has several, and its part of A is a shuffle in place of a broadcast.
    """
    M, K, N = f.sizes("M K N")
    together = max(f.lanes // max(inputs, outputs), 1)
    vectors = 1 if together > 1 else min(-(-outputs // f.lanes), f.target.registers // 8)
    row_offsets, k_offsets = f.buffer("row_offsets", I64), f.buffer("k_offsets", I64)
    unit_rows = TILE_ROWS * TILES_IN_A_UNIT
    units = (M + (unit_rows - 1)) // unit_rows
    with f.loop(*f.task_range(f.size("batch") * units)) as unit:
        item, first = unit // units, unit % units * unit_rows
        end = (first + unit_rows).min(M)
        a, b, c = (
            f.buffer(name) + item * stride
            for name, stride in (("a", f.size("a_stride")), ("b", K * N), ("c", M * N))
        )
        with (
            f.loop(0, K.max(1), _K_IN_A_PASS) as k0,
            f.loop(0, N // outputs, together) as group,
            f.loop(group * outputs, stop := ((group + together) * outputs).min(N), vectors * f.lanes) as left,
            f.loop(first, end, TILE_ROWS) as top,
        ):
            columns = [
                (left + n * f.lanes, first_lanes(stop - left - n * f.lanes, f.lanes)) for n in range(vectors)
            ]
            span = first_lanes((stop // outputs - group - 1) * inputs + 1, f.lanes)
            rows = [(top + n).min(end - 1) for n in range(TILE_ROWS)]  # the last tile repeats a row
            lines = [a + ((row_offsets + row).load() + group * inputs) for row in rows]
            tile = [[f.variable(f.vector(0)) for _ in columns] for _ in rows]
            with f.when(k0 > 0):
                for row, sums in zip(rows, tile, strict=True):
                    for (column, mask), total in zip(columns, sums, strict=True):
                        total.set((c + (row * N + column)).load_where(mask))
            with f.loop(k0, (k0 + _K_IN_A_PASS).min(K)) as k:
                offset = (k_offsets + k).load()
                factors = [(b + (k * N + column)).load_where(mask) for column, mask in columns]
                for line, sums in zip(lines, tile, strict=True):
                    picks = [min(lane // outputs, together - 1) * inputs for lane in range(f.lanes)]
                    own = (
                        (line + offset).load_where(span).shuffle(picks)
                        if together > 1
                        else (line + offset).load()
                    )
                    for factor, total in zip(factors, sums, strict=True):
                        total.set(factor.fma(own, total.get()))
            for row, sums in zip(rows, tile, strict=True):
                for (column, mask), total in zip(columns, sums, strict=True):
                    (c + (row * N + column)).store_where(total.get(), mask)
        f.delegate("epilogue", item * M + first, item * M + end, f.number(0), N)
