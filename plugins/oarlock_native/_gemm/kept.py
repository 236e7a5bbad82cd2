"""Launching a weight's gradient at the kept positions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from oarlock_native._gemm.sparse import packing_run
from oarlock_native._kernels.kept_gradient import (
    PANEL_ROWS,
    add_parts,
    kept_gradient,
    kept_gradient_by_picking,
)
from oarlock_native._kernels.sparse_gemm import pack_rows, pack_shared
from oarlock_native._kernels.sparse_gemv import pad_rows
from oarlock_native._kernels.windows import pack_windows
from oarlock_native._lowering.formulas import Int, largest, later, later_fields
from oarlock_native._runtime.memory import ceil_div

if TYPE_CHECKING:
    from collections.abc import Hashable

    from oarlock_native._codegen.builder import Launch
    from oarlock_native._gemm.operands import Offsets
    from oarlock_native._gemm.tiling import Tiling
    from oarlock_native._lowering.steps import Lowering

_FEW_VECTORS = 4  # of rows. Up to here, adding up the lanes of each dot product costs more than picking


class _Blocking(NamedTuple):
    tasks: int
    by_rows: bool  # whether each task has whole rows, and so packs its own G
    vectors: int
    panels: int  # of G, in memory at once
    task_rows: int
    task_chunks: int
    task_strips: int


def _blocking(tiling: Tiling, threads: int, tasks: int, M: int) -> _Blocking:
    if not tasks:
        return _Blocking(0, False, 0, 0, max(M, 1), 0, 0)
    lanes, chunks, strips, parts = tiling.target.lanes, tiling.chunks, tiling.strips, min(tasks, threads)
    # By rows, a thread reads the rows that it has itself computed, but then all threads' sums must be added.
    by_rows = parts == 1 or (
        parts * PANEL_ROWS <= M and parts * tiling.kept.size <= M * (tiling.K + tiling.N)
    )
    rows = max(ceil_div(M, parts if by_rows else 1), 1)
    panels = ceil_div(rows, PANEL_ROWS)
    vectors = ceil_div(rows, lanes * panels)
    panels = ceil_div(rows, vectors * lanes)
    task_rows = panels * vectors * lanes
    if by_rows:
        return _Blocking(parts, True, vectors, threads, task_rows, chunks, strips)
    # Chunks are cut first, since tasks that share one each transpose it.
    task_chunks, task_strips = max(chunks // tasks, 1), ceil_div(strips, max(tasks // (2 * chunks), 1))
    tasks = min(tasks, ceil_div(chunks, task_chunks) * ceil_div(strips, task_strips))
    return _Blocking(tasks, False, vectors, panels, task_rows, task_chunks, task_strips)


class _Operands(NamedTuple):
    tiling: Tiling
    a: Hashable
    g: Hashable
    result: Hashable
    M: Int
    offsets: Offsets | None

    def work(self) -> Int:
        return (self.M + 16) * self.tiling.kept.size / (2 * self.tiling.target.lanes)

    def arguments(self) -> dict[str, object]:
        return {
            "b_tiles": self.result,
            "b_words": self.tiling.words,
            "M": self.M,
            "chunks": self.tiling.chunks,
        }


def kept_gradient_launches(
    lowering: Lowering,
    tiling: Tiling,
    a: Hashable,
    g: Hashable,
    result: Hashable,
    M: Int,
    offsets: Offsets | None = None,
) -> list[Launch]:
    """AᵀG into the tiles `result`. With `offsets`, A is windows."""
    operands, target = _Operands(tiling, a, g, result, M, offsets), lowering.target
    if tiling.layout.m != 4 or not target.has("avx") or offsets:
        return _in_panels(lowering, operands, 1)
    is_few = _FEW_VECTORS * target.lanes >= M
    return [*_by_picking(lowering, operands, is_few), *_in_panels(lowering, operands, 1 - is_few)]


def _by_picking(lowering: Lowering, operands: _Operands, is_used: Int) -> list[Launch]:
    tiling, target, M = operands.tiling, lowering.target, operands.M
    padded_K = tiling.chunks * tiling.layout.depth
    rows = lowering.temporary(4 * is_used * M * padded_K)
    tasks = lowering.tasks(is_used * operands.work(), is_used * tiling.strips)
    return [
        pad_rows(target).launch(is_used, source=operands.a, a=rows, M=M, K=tiling.K, padded_K=padded_K),
        kept_gradient_by_picking(target, tiling.layout).launch(
            tasks, a=rows, g=operands.g, N=tiling.N, padded_K=padded_K, **operands.arguments()
        ),
    ]


def _in_panels(lowering: Lowering, operands: _Operands, is_used: Int) -> list[Launch]:
    (tiling, a, g, result, M, offsets), target = operands, lowering.target
    K, N, size, padded_N = tiling.K, tiling.N, tiling.kept.size, tiling.strips * target.lanes
    tasks = lowering.tasks(is_used * operands.work(), is_used * tiling.chunks * tiling.strips)
    blocking = later_fields(_Blocking, _blocking, tiling, lowering.threads, tasks, M)
    sizes, run = {"M": M, "width": blocking.vectors * target.lanes}, tiling.layout.depth
    if offsets:
        run, tables = math.gcd(offsets.run, run), {"row_offsets": offsets.rows, "k_offsets": offsets.ks}
        pack_a = pack_windows(target).launch(1, source=a, K=K, padded_K=K, run=run, **tables, **sizes)
    else:
        pack_a = pack_rows(target).launch(1, source=a, K=K, padded_K=tiling.chunks * run, run=run, **sizes)

    g_run = later(packing_run, lowering.threads, (1 - blocking.by_rows) * blocking.panels, padded_N)
    pack_g = pack_rows(target).launch(1, source=g, K=N, padded_K=padded_N, run=g_run, **sizes)
    panels, parts = (
        lowering.temporary(4 * blocking.panels * sizes["width"] * padded_N),
        ceil_div(padded_N, g_run),
    )
    shared_tasks = lowering.tasks(is_used * M * N / 2, (1 - blocking.by_rows) * blocking.panels * parts)
    count = largest(ceil_div(M, blocking.task_rows) - 1, 0)
    others = lowering.temporary(4 * count * size)
    return [
        pack_shared(target).launch(
            shared_tasks, a=panels, pack_a=pack_g, parts=parts, padded_K=padded_N, **sizes
        ),
        kept_gradient(target, tiling.layout, blocking.vectors).launch(
            blocking.tasks,
            a=a,
            a_pitch=0 if offsets else K,
            pack_a=pack_a,
            run=run,
            g=panels,
            pack_g=pack_g,
            by_rows=blocking.by_rows,
            others=others,
            K=K,
            strips=tiling.strips,
            task_rows=blocking.task_rows,
            task_chunks=blocking.task_chunks,
            task_strips=blocking.task_strips,
            **operands.arguments(),
        ),
        add_parts(target).launch(
            lowering.tasks(count * size / 2, (count > 0) * tiling.strips),
            result=result,
            others=others,
            size=size,
            count=count,
        ),
    ]
