"""Launching a weight's gradient at the kept positions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from oarlock_native._gemm.sparse import packing_run
from oarlock_native._kernels.kept_gradient import PANEL_ROWS, kept_gradient, kept_gradient_by_picking
from oarlock_native._kernels.sparse_gemm import pack_rows, pack_shared
from oarlock_native._kernels.sparse_gemv import pad_rows
from oarlock_native._kernels.windows import pack_windows
from oarlock_native._lowering.formulas import Int, later, later_fields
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
    vectors: int
    width: int
    panels: int
    task_chunks: int
    task_strips: int


def _blocking(lanes: int, tasks: int, M: int, chunks: int, strips: int) -> _Blocking:
    """The panels follow from the rows alone, so that the sums are the same with any number of threads."""
    if not tasks:
        return _Blocking(0, 0, 0, 0, 0, 0)
    vectors = ceil_div(M, lanes * ceil_div(M, PANEL_ROWS)) if M else 1
    # Chunks are cut first, since tasks that share one each transpose it.
    task_chunks = max(chunks // tasks, 1)
    task_strips = ceil_div(strips, max(tasks // (2 * chunks), 1))
    tasks = min(tasks, ceil_div(chunks, task_chunks) * ceil_div(strips, task_strips))
    return _Blocking(tasks, vectors, vectors * lanes, ceil_div(M, vectors * lanes), task_chunks, task_strips)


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
    target, layout, K, N, chunks, strips = (
        lowering.target,
        tiling.layout,
        tiling.K,
        tiling.N,
        tiling.chunks,
        tiling.strips,
    )
    common = {"b_tiles": result, "b_words": tiling.words, "M": M, "chunks": chunks}
    padded_K, padded_N, work = (
        chunks * layout.depth,
        strips * target.lanes,
        (M + 16) * K * N / (4 * target.lanes),
    )
    launches: list[Launch] = []
    is_few: Int = 0
    if layout.m == 4 and target.has("avx") and not offsets:
        is_few = _FEW_VECTORS * target.lanes >= M
        rows = lowering.temporary(4 * is_few * M * padded_K)
        launches += [
            pad_rows(target).launch(is_few, source=a, a=rows, M=M, K=K, padded_K=padded_K),
            kept_gradient_by_picking(target, layout).launch(
                lowering.tasks(is_few * work, is_few * strips), a=rows, g=g, N=N, padded_K=padded_K, **common
            ),
        ]

    is_many = 1 - is_few
    tasks = lowering.tasks(is_many * work, is_many * chunks * strips)
    blocking = later_fields(_Blocking, _blocking, target.lanes, tasks, M, chunks, strips)
    sizes, g_run = (
        {"M": M, "width": blocking.width},
        later(packing_run, lowering.threads, blocking.panels, padded_N),
    )
    parts = ceil_div(padded_N, g_run)
    if offsets:
        run, tables = (
            math.gcd(offsets.run, layout.depth),
            {"row_offsets": offsets.rows, "k_offsets": offsets.ks},
        )
        pack_a = pack_windows(target).launch(1, source=a, K=K, padded_K=K, run=run, **tables, **sizes)
    else:
        pack_a = pack_rows(target).launch(
            1, source=a, K=K, padded_K=padded_K, run=(run := layout.depth), **sizes
        )
    panels = lowering.temporary(4 * blocking.panels * blocking.width * padded_N)
    pack_g = pack_rows(target).launch(1, source=g, K=N, padded_K=padded_N, run=g_run, **sizes)
    return [
        *launches,
        pack_shared(target).launch(
            lowering.tasks(is_many * M * N / 2, blocking.panels * parts),
            a=panels,
            pack_a=pack_g,
            parts=parts,
            padded_K=padded_N,
            **sizes,
        ),
        kept_gradient(target, layout, blocking.vectors).launch(
            blocking.tasks,
            a=a,
            a_pitch=0 if offsets else K,
            g=panels,
            pack_a=pack_a,
            run=run,
            K=K,
            strips=strips,
            task_chunks=blocking.task_chunks,
            task_strips=blocking.task_strips,
            **common,
        ),
    ]
