"""Launching the dense GEMM: its tile, and how the work is cut."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock_native._gemm import weights
from oarlock_native._gemm.operands import PackedB, Panels, Weight
from oarlock_native._kernels.panels import K_PER_UNIT
from oarlock_native._lowering.formulas import Int, largest, later_fields
from oarlock_native._runtime.memory import CACHE_LINE, ceil_div, round_up

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

    from oarlock_native._codegen.builder import Launch
    from oarlock_native._gemm.config import GemmConfig
    from oarlock_native._gemm.operands import Gemm
    from oarlock_native._kernels.dense_gemm import AForm
    from oarlock_native._lowering.steps import Lowering

_TALLEST_TASK = 512
_ROW_BLOCK = 1 << 17  # elements of B that stay in L2 while the tiles of whole rows pass them
_WORD = 4  # bytes
_LONGEST_SUM = 1 << 13  # a running sum of more terms drifts


class _Blocking(NamedTuple):
    tasks: int
    mr: int
    tile_panels: int
    kc: int
    task_rows: int
    task_panels: int
    prefetch_stride: int


def _even_part(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts of `total` that are about `most` at most."""
    return round_up(ceil_div(total, ceil_div(total, max(most, 1))), multiple)


def _blocking(
    config: GemmConfig, form: AForm, threads: int, tasks: int, batch: int, M: int, panels: int, K: int
) -> _Blocking:
    if not tasks:
        return _Blocking(0, 0, 0, 0, 0, 0, 0)
    dense = config.dense
    mr, tile_panels = dense.tile(form, M, panels)
    kc = _even_part(max(K, 1), dense.kc, config.target.lanes)

    # Columns are cut first, so that threads neither pack nor fetch the same weights.
    row_tiles, column_tiles = ceil_div(M, mr), ceil_div(panels, tile_panels)
    tasks, row_parts = min(tasks, batch * row_tiles * column_tiles), ceil_div(M, _TALLEST_TASK)
    column_parts = ceil_div(min(tasks, threads * (1 if form == "transposed" else 2)), batch * row_parts)
    widest = dense.block_size // (kc * dense.nr * tile_panels)
    task_tiles = _even_part(column_tiles, min(widest, ceil_div(column_tiles, column_parts)))
    others = batch * ceil_div(column_tiles, task_tiles)
    while others * row_parts < 8 * threads and others * row_parts % min(tasks, threads):
        row_parts += 1  # so that every thread gets as many rectangles
    task_rows = ceil_div(row_tiles, row_parts) * mr

    # The tiles of a task prefetch the next block of B between them.
    block_row_bytes = _WORD * max(dense.nr, 32) * tile_panels
    stride = min(ceil_div(block_row_bytes, min(task_rows, M + mr - 1) // mr), CACHE_LINE)
    tasks = min(others * ceil_div(M, task_rows), 64 * threads) if tasks > 1 else 1
    return _Blocking(tasks, mr, tile_panels, kc, task_rows, task_tiles * tile_panels, stride)


def _blocking_by_rows(
    config: GemmConfig, form: AForm, threads: int, tasks: int, batch: int, M: int, panels: int, K: int
) -> _Blocking:
    if not tasks:
        return _Blocking(0, 0, 0, 0, 0, 0, 0)
    task_rows = ceil_div(M, min(tasks, threads))
    mr, tile_panels = config.dense.tile(form, task_rows, panels)
    deepest = max(_ROW_BLOCK // (panels * config.dense.nr), 64) if task_rows > mr else K
    kc = _even_part(max(K, 1), deepest, config.target.lanes)
    return _Blocking(batch * ceil_div(M, task_rows), mr, tile_panels, kc, task_rows, panels, 0)


def _depth(gemm: Gemm) -> Int:
    """K in words."""
    return ceil_div(gemm.K, gemm.config.dense.depth)


def dense_launch(lowering: Lowering, gemm: Gemm, *, by_rows: bool = False) -> Launch:
    """`by_rows` gives the epilogue whole rows. Each thread then reads all of B."""
    config, M, N, K, target = gemm.config, gemm.M, gemm.N, _depth(gemm), lowering.target
    panels, padded_K = ceil_div(N, config.dense.nr), round_up(K, target.lanes)
    form: AForm = "indexed" if gemm.offsets else "transposed" if gemm.transpose_a else "plain"
    tasks = lowering.tasks(gemm.batch * largest(M, 4) * largest(K, 8) * panels, gemm.batch * M * panels)
    choose = _blocking_by_rows if by_rows else _blocking
    blocking = later_fields(
        _Blocking, choose, config, form, lowering.threads, tasks, gemm.batch, M, panels, K
    )

    b: dict[str, object]
    if isinstance(gemm.b, Weight | PackedB | Panels):
        b = {
            "b_panels": gemm.b.buffer if isinstance(gemm.b, Panels) else _panels(lowering, gemm, gemm.b),
            "pack_b": None,
            "prefetch_stride": blocking.prefetch_stride,
        }
    else:
        pairing = {"period": gemm.pairing.period, "rows": gemm.pairing.rows} if gemm.pairing else {}
        kernel = config.dense.pack_b_block(target, gemm.transpose_b, config.packing, bool(pairing))
        pack = kernel.launch(1, source=gemm.b, K=gemm.K, N=N, kc=blocking.kc, **pairing)
        b = {"b_panels": None, "pack_b": pack, "prefetch_stride": 0}
    return config.dense.gemm(target, blocking.mr, blocking.tile_panels, form, gemm.ending.ops).launch(
        blocking.tasks,
        task_rows=blocking.task_rows,
        task_panels=blocking.task_panels,
        kc=blocking.kc,
        padded_K=padded_K,
        sums_blocks_apart=K > _LONGEST_SUM,
        **gemm.arguments() | b,
    )


def _packing(lowering: Lowering, gemm: Gemm) -> tuple[tuple[Int, Int, int], Int, Callable[..., Launch]]:
    """The shape of B's panels, their bytes, and the launch that makes them from `source` at `packed`."""
    N, K, dense = gemm.N, _depth(gemm), gemm.config.dense
    shape = panels, padded_K, nr = ceil_div(N, dense.nr), round_up(K, lowering.target.lanes), dense.nr
    tasks = lowering.tasks(K * N / 2, panels * ceil_div(padded_K, K_PER_UNIT))
    kernel = dense.pack_b(lowering.target, gemm.transpose_b, gemm.config.packing)
    pack = functools.partial(kernel.launch, tasks, K=gemm.K, N=N, padded_K=padded_K, width=nr)
    return shape, _WORD * panels * padded_K * nr, pack


def packed_ahead(lowering: Lowering, gemm: Gemm) -> tuple[Panels, Launch]:
    """For a B that changes between runs, but that one run multiplies by many times."""
    _, size, pack = _packing(lowering, gemm)
    packed = lowering.temporary(size)
    return Panels(packed), pack(source=gemm.b, packed=packed)


def _panels(lowering: Lowering, gemm: Gemm, weight: Weight | PackedB) -> NDArray[Any]:
    N, K, config, is_transposed = gemm.N, gemm.K, gemm.config, gemm.transpose_b
    (panels, padded_K, nr), size, pack = _packing(lowering, gemm)

    def unpack(packed: NDArray[Any]) -> NDArray[Any]:
        elements = packed.view(config.types.a).reshape(panels, padded_K, nr, config.dense.depth)
        matrix = elements.transpose(1, 3, 0, 2).reshape(padded_K * config.dense.depth, panels * nr)[:K, :N]
        return matrix.T if is_transposed else matrix

    form, is_whole = ("dense", is_transposed, config.packing), not config.packing.rounds_to
    return weights.from_dense(lowering, weight, form, size, pack, unpack if is_whole else None)
