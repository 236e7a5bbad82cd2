"""Launching the n:m GEMM: whole panels of rows first, and then the rest in the kernel that suits them."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from oarlock_native._gemm import weights
from oarlock_native._gemm.operands import PackedB, Weight
from oarlock_native._kernels.panels import K_PER_UNIT
from oarlock_native._kernels.sparse_gemm import pack_shared, panel_width
from oarlock_native._lowering.commands import Inside
from oarlock_native._lowering.formulas import Int, later, later_fields
from oarlock_native._runtime.memory import ceil_div, round_up

if TYPE_CHECKING:
    from collections.abc import Hashable

    from numpy.typing import NDArray

    from oarlock_native._codegen.builder import Launch
    from oarlock_native._gemm.config import GemmConfig
    from oarlock_native._gemm.operands import Gemm
    from oarlock_native._kernels.sparse_layout import SparseLayout
    from oarlock_native._lowering.steps import Lowering

_TASK_COLUMNS = 256  # their part of C stays in L2
_PANELS_FOR_A_THREAD = 4  # from here on, each thread packs its own


@attrs.frozen(eq=False)
class SplitB:
    """A B that is in tiles already, with the words of its positions apart from its values."""

    values: Hashable
    words: NDArray[Any]


class _Rows(NamedTuple):
    """How many of M go to each launch, in order."""

    whole_panels: int
    last_panel: int
    gemv: int


def _split_rows(config: GemmConfig, has_gemv: bool, M: int) -> _Rows:
    rest = M % config.sparse.mr
    if rest > config.sparse.mr - config.target.lanes:  # which fills a panel anyway
        return _Rows(M, 0, 0)
    few = rest if has_gemv and config.sparse.gemv_is_faster(rest) else 0
    return _Rows(M - rest, rest - few, few)


def sparse_launches(lowering: Lowering, gemm: Gemm, layout: SparseLayout) -> list[Launch]:
    chunks = ceil_div(gemm.K, layout.depth)
    tiles, launches = (
        (gemm.b.values, []) if isinstance(gemm.b, SplitB) else _tiles(lowering, gemm, layout, chunks)
    )
    words = gemm.b.words if isinstance(gemm.b, SplitB) else None
    common = {"b_tiles": tiles, "b_words": words, "N": gemm.N, "chunks": chunks, **gemm.bias_arguments()}
    common["padded_K"] = round_up(chunks * layout.depth, lowering.target.lanes)
    has_gemv = layout.m == 4 and not gemm.offsets
    whole, last, few = later_fields(_Rows, _split_rows, gemm.config, has_gemv, gemm.M)
    launches += _gemm(lowering, gemm, layout, common, 0, whole)
    launches += _gemm(lowering, gemm, layout, common, whole, last)
    return launches + (_gemv(lowering, gemm, layout, common, whole, few) if has_gemv else [])


def _tiles(lowering: Lowering, gemm: Gemm, layout: SparseLayout, chunks: int) -> tuple[object, list[Launch]]:
    """B in the kernels' layout, and the launch that puts it there unless it is constant."""
    b, N, sparse, target = gemm.b, gemm.N, gemm.config.sparse, lowering.target
    size = gemm.config.types.b.itemsize * round_up(N, target.lanes) * chunks * layout.vectors
    tasks = lowering.tasks(gemm.K * N, ceil_div(N, target.lanes))
    sources: dict[str, object]
    if isinstance(b, PackedB):
        taps, slots = math.prod(b.shape[2:]), ceil_div(b.shape[b.pattern.axis], layout.m) * layout.keep
        launch, sources = (
            sparse.tile_packed_b(target, layout, b.pattern.paired).launch,
            {"values": b.values, "indices": b.indices},
        )
        pack = functools.partial(launch, tasks, N=N, chunks=chunks, taps=taps, slots_per_tap=slots)
        if b.is_constant:
            return weights.from_operands(lowering, b, layout, size, pack), []
    else:
        launch, sources = sparse.pack_b(target, layout, gemm.transpose_b).launch, {"source": b}
        tasks = tasks if isinstance(b, Weight) else (gemm.M > 0) * tasks
        pack = functools.partial(launch, tasks, K=gemm.K, N=N, chunks=chunks)
        if isinstance(b, Weight):
            form = layout, gemm.transpose_b, gemm.config.packing
            return weights.from_dense(lowering, b, form, size, pack), []
    tiles = lowering.temporary(size)
    return tiles, [pack(packed=tiles, **sources)]


class _Panels(NamedTuple):
    tasks: int
    vectors: int
    width: int
    task_strips: int
    are_private: bool
    in_memory: int  # how many at once


def _panels(config: GemmConfig, threads: int, tasks: int, M: int, strips: int) -> _Panels:
    if not tasks:
        return _Panels(0, 0, 0, 0, False, 0)
    lanes = config.target.lanes
    vectors = ceil_div(min(M, config.sparse.mr), lanes)
    width = panel_width(lanes, vectors)
    panels = ceil_div(M, width)
    tasks = min(tasks, panels * strips)
    task_strips = ceil_div(strips, max(ceil_div(tasks, panels), ceil_div(strips * lanes, _TASK_COLUMNS)))
    if threads > 1 and panels < _PANELS_FOR_A_THREAD * threads:
        return _Panels(panels * ceil_div(strips, task_strips), vectors, width, task_strips, False, panels)
    # A task that starts in the middle of a panel packs it again, so there are few unless none does.
    is_even = panels % threads == 0 or panels > 16 * threads
    return _Panels(
        min(panels, 64 * threads) if is_even else 2 * threads, vectors, width, task_strips, True, threads
    )


def packing_run(threads: int, panels: int, K: int) -> int:
    """How much of K is packed at a time. Long runs read faster, if there are enough for all threads."""
    parts = math.lcm(threads, panels) // panels if 0 < panels < _PANELS_FOR_A_THREAD * threads else 1
    return round_up(ceil_div(max(K, 1), parts), K_PER_UNIT)


def _gemm(
    lowering: Lowering, gemm: Gemm, layout: SparseLayout, common: dict[str, Any], top: Int, M: Int
) -> list[Launch]:
    """The rows from `top`."""
    K, N, padded_K, (types, sparse) = (
        gemm.K,
        gemm.N,
        common["padded_K"],
        (gemm.config.types, gemm.config.sparse),
    )
    target, strips = lowering.target, ceil_div(N, lowering.target.lanes)
    tasks = lowering.tasks((M + target.lanes) * (M > 0) * K * N / (4 * target.lanes), M * strips)
    panels = later_fields(_Panels, _panels, gemm.config, lowering.threads, tasks, M, strips)

    sizes = {"M": M, "K": K, "padded_K": padded_K, "width": panels.width}
    if offsets := gemm.offsets:
        tables = {"row_offsets": Inside(offsets.rows, 8 * top), "k_offsets": offsets.ks}
        pack_a = sparse.pack_a_windows(target).launch(1, source=gemm.a, run=offsets.run, **sizes, **tables)
        parts = K // offsets.run
    else:
        source = Inside(gemm.a, types.a.itemsize * top * K)
        run = later(packing_run, lowering.threads, panels.in_memory, padded_K)
        pack_a = sparse.pack_a(target).launch(1, source=source, run=run, **sizes)
        parts = ceil_div(padded_K, run)
    a = lowering.temporary(types.a.itemsize * panels.in_memory * panels.width * padded_K)
    packing = sizes | {"a": a, "pack_a": pack_a, "parts": parts}
    c = Inside(gemm.c, types.c.itemsize * top * N)
    store = sparse.store_c(target).launch(1, c=c, N=N, first_row=top, epilogue=gemm.epilogue, **sizes)
    shared_units = (1 - panels.are_private) * panels.in_memory * parts
    return [
        pack_shared(target).launch(lowering.tasks(M * K / 2, shared_units), **packing),
        sparse.gemm(target, layout, panels.vectors, isinstance(gemm.b, SplitB)).launch(
            panels.tasks,
            task_strips=panels.task_strips,
            private_panels=panels.are_private,
            store=store,
            c=c,
            **common | packing,
        ),
    ]


class _Tile(NamedTuple):
    mr: int
    strips: int


def _tile(M: int) -> _Tile:
    mr = ceil_div(M, ceil_div(M, 8) or 1)
    return _Tile(mr, 4 if mr < 3 else 2 if mr < 4 else 1)


def _gemv(
    lowering: Lowering, gemm: Gemm, layout: SparseLayout, common: dict[str, Any], top: Int, M: Int
) -> list[Launch]:
    K, N, padded_K, (types, sparse) = (
        gemm.K,
        gemm.N,
        common["padded_K"],
        (gemm.config.types, gemm.config.sparse),
    )
    target, tile, has_rows = lowering.target, later_fields(_Tile, _tile, M), M > 0
    a, source = (
        lowering.temporary(types.a.itemsize * M * padded_K),
        Inside(gemm.a, types.a.itemsize * top * K),
    )
    tasks = lowering.tasks((M + has_rows) * K * N / 14, has_rows * ceil_div(N, tile.strips * target.lanes))
    c = Inside(gemm.c, types.c.itemsize * top * N)
    return [
        sparse.pad_a(target).launch(has_rows, source=source, a=a, M=M, K=K, padded_K=padded_K),
        sparse.gemv(target, layout, *tile, isinstance(gemm.b, SplitB)).launch(
            tasks, a=a, c=c, M=M, first_row=top, epilogue=gemm.epilogue, **common
        ),
    ]
