"""Grouped convolutions and their gradients, as one product in which each column reads its own group."""

from __future__ import annotations

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I64, first_lanes

UNIT_ROWS = 96
_K_IN_A_PASS = 144  # so that the tiles of a unit find that much of B in the cache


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
    width, height = vectors * f.lanes, 8 if vectors == 1 else 6
    picks = [min(lane // outputs, together - 1) * inputs for lane in range(f.lanes)]
    units = (M + (UNIT_ROWS - 1)) // UNIT_ROWS
    with f.loop(*f.task_range(f.size("batch") * units)) as unit:
        item, first = unit // units, unit % units * UNIT_ROWS
        end = (first + UNIT_ROWS).min(M)
        a, b, c = (
            f.buffer(name) + item * stride
            for name, stride in (("a", f.size("a_stride")), ("b", K * N), ("c", M * N))
        )
        with (
            f.loop(0, K.max(1), _K_IN_A_PASS) as k0,
            f.loop(0, N // outputs, together) as group,
            f.loop(group * outputs, stop := ((group + together) * outputs).min(N), width) as left,
        ):
            masks = {n: first_lanes(stop - left - n, f.lanes) for n in range(0, width, f.lanes)}
            span = first_lanes((stop // outputs - group - 1) * inputs + 1, f.lanes)
            k_count = (K - k0).min(_K_IN_A_PASS)
            with f.loop(0, k_count) as k:  # B's lines may be a power of two apart, and evict one another
                for n, mask in masks.items():
                    (f.scratch + (k * width + n)).store((b + ((k0 + k) * N + left + n)).load_where(mask))
            with f.loop(first, end, height) as top:
                rows = [(top + n).min(end - 1) for n in range(height)]  # the last tile repeats a row
                lines = [a + ((row_offsets + row).load() + group * inputs) for row in rows]
                tile = {(at, n): f.variable(f.vector(0)) for at in range(height) for n in masks}
                with f.when(k0 > 0):
                    for (at, n), total in tile.items():
                        total.set((c + (rows[at] * N + left + n)).load_where(masks[n]))
                with f.loop(0, k_count) as k:
                    offset = (k_offsets + (k0 + k)).load()
                    factors = {n: (f.scratch + (k * width + n)).load(f.lanes) for n in masks}
                    for at, line in enumerate(lines):
                        own = (
                            (line + offset).load_where(span).shuffle(picks)
                            if together > 1
                            else (line + offset).load()
                        )
                        for n, factor in factors.items():
                            tile[at, n].set(factor.fma(own, tile[at, n].get()))
                for (at, n), total in tile.items():
                    (c + (rows[at] * N + left + n)).store_where(total.get(), masks[n])
        f.delegate("epilogue", item * M + first, item * M + end, f.number(0), N)
