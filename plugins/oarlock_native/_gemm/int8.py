"""Launching the int8 GEMM: where its rows lie, and how the work is cut."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock_native._gemm.config import Int8Config, int8_config
from oarlock_native._gemm.int8_weights import panels_of
from oarlock_native._kernels.int8_amx import TALLEST_BLOCK, TILE_DEPTH, TILE_ROWS
from oarlock_native._kernels.int8_gemm import MOST_PARTS, PART_ARGUMENTS, int8_gemm
from oarlock_native._lowering.formulas import Int, largest, later_fields, prod
from oarlock_native._runtime.memory import CACHE_LINE, ceil_div, round_up

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Mapping, Sequence

    from oarlock.extension.programs import Node
    from oarlock_native._codegen.builder import Kernel, Launch
    from oarlock_native._gemm.operands import FusedEnding
    from oarlock_native._lowering.steps import Lowering

_A_BLOCK_BYTES = 400 << 10  # a block of A stays in L2 while the panels pass
_AMX_BLOCK, _AMX_CACHED_B_BYTES = 96, 1 << 20  # its L2 has room for such a B beside a lower block of C
_CACHED_B_BYTES, _C_BLOCK_BYTES = 300 << 10, 24 << 10
_ROWS_FOR_A_THREAD = 40  # from here on, it pays for each thread to read all of B and keep its own rows
_TASKS_FOR_A_THREAD = 16
_NEAR = 2048  # bytes to look ahead, where B is read only once


class Rows(NamedTuple):
    """A quantized A. Its rows are the positions of a `grid` of images by lines by pixels.

    Attributes:
        runs: Two axes of a row's contiguous runs, each as a count and a stride.
    """

    a: Hashable
    parameters: Hashable
    grid: Sequence[Int]
    a_strides: Sequence[Int]
    parameters_strides: Sequence[Int]
    run_bytes: int
    runs: Sequence[tuple[int, Int]] = ((1, 0), (1, 0))


class _Blocking(NamedTuple):
    tasks: int
    mr: int
    tiles: int
    row_blocks: int
    column_blocks: int
    fetches: int  # cache lines, for each step of a pass
    fetch_stride: int
    rows_ahead: int  # of C, to fetch
    block_bytes: int  # of A, in AMX's tiles


class _Weights(NamedTuple):
    N: int
    panels: int
    size: int
    chunk_bytes: int
    row_bytes: int  # of A


def _blocking(config: Int8Config, b: _Weights, threads: int, tasks: int, M: int) -> _Blocking:
    if not tasks:
        return _Blocking(0, 0, 0, 0, 0, 0, 0, 0, 0)
    on_amx = config.has_amx and config.mr < M
    most_rows, together = (TILE_ROWS, 2) if on_amx else (config.mr, 1)  # the tiles of one pass over a panel
    tiles, workers = ceil_div(M, most_rows), min(tasks, threads)
    takes_rows = _ROWS_FOR_A_THREAD * workers <= M
    # If B stays in L2, a block's results can stay in L1 until they are quantized. Otherwise A stays in L2.
    is_cached = takes_rows and b.size <= _CACHED_B_BYTES
    rows = _C_BLOCK_BYTES // (4 * b.N) if is_cached else max(_A_BLOCK_BYTES // b.row_bytes, 4 * most_rows)
    rows = min(rows, _AMX_BLOCK if on_amx and b.size <= _AMX_CACHED_B_BYTES else TALLEST_BLOCK)
    row_blocks, column_blocks = ceil_div(tiles, max(rows // (most_rows * together), 1) * together), 1
    if takes_rows:
        row_blocks = min(round_up(row_blocks, workers), tiles)
    else:
        column_blocks = min(workers // math.gcd(workers, row_blocks), b.panels)
    passes, step_bytes = ceil_div(tiles // row_blocks, together), b.chunk_bytes
    mr, block_bytes = ceil_div(M, tiles), 0
    if on_amx:  # expanding a sparse panel is one more pass
        passes, step_bytes = (
            passes + config.layout.is_sparse,
            step_bytes * TILE_DEPTH // config.layout.rows.depth,
        )
        mr, block_bytes = (
            TILE_ROWS,
            ceil_div(tiles, row_blocks) * TILE_ROWS * round_up(b.row_bytes, TILE_DEPTH),
        )
    stride = ceil_div(step_bytes, passes)
    fetches = ceil_div(stride, CACHE_LINE)
    fetches = 0 if is_cached else 1 << (fetches - 1).bit_length() if tiles > 1 else fetches
    tasks = min(row_blocks * column_blocks, _TASKS_FOR_A_THREAD * threads) if workers > 1 else 1
    ahead = most_rows * (tiles // row_blocks if is_cached else together)
    return _Blocking(tasks, mr, tiles, row_blocks, column_blocks, fetches, stride, ahead, block_bytes)


def int8_launch(
    lowering: Lowering,
    rows: Rows,
    products: Sequence[tuple[Node, Hashable]],
    epilogue: Launch | None = None,
    then: Launch | None = None,
    ending: FusedEnding | None = None,
) -> tuple[Launch, Int]:
    """Each product is a node and its C. Also returns whether whole rows go to `then`."""
    config, parts = int8_config(lowering.target, products[0][0].attributes["pattern"]), []
    for node, c in products:
        b, (scales, bias) = panels_of(lowering, node, config.layout), node.inputs[4:]
        parts.append((b, c, int(scales.spec.shape[0]), scales, bias))
    options = ending.ops if ending else ()
    arguments = {"parameters": rows.parameters, "epilogue": epilogue, "then": then}
    arguments |= {f"parameters_stride{axis}": stride for axis, stride in enumerate(rows.parameters_strides)}
    return tiled_launch(
        lowering,
        config,
        rows,
        parts,
        lambda mr, fetches: int8_gemm(lowering.target, config.layout, mr, fetches, options),
        arguments | dict(ending.arguments if ending else {}),
    )


def tiled_launch(
    lowering: Lowering,
    config: Int8Config,
    rows: Rows,
    parts: Sequence[tuple[Any, ...]],
    kernel: Callable[[int, int], Kernel],
    own_arguments: Mapping[str, object],
) -> tuple[Launch, Int]:
    """A part has its `PART_ARGUMENTS`. `kernel` takes a tile's rows, and the cache lines to fetch."""
    M, panels, panel_bytes = prod(rows.grid), sum(len(part[0]) for part in parts), parts[0][0].shape[1]
    arguments = {
        f"{name}{number}": parts[number][index] if number < len(parts) else 0
        for number in range(MOST_PARTS)
        for index, name in enumerate(PART_ARGUMENTS)
    }
    arguments |= {f"a_stride{axis}": stride for axis, stride in enumerate(rows.a_strides)}
    for axis, (count, stride) in enumerate(rows.runs):
        arguments |= {f"runs{axis}": count, f"run_stride{axis}": stride}

    chunk_bytes = 4 * lowering.target.lanes * config.layout.chunk_vectors
    tasks = lowering.tasks(largest(M, 8) * (panels * (panel_bytes / 128 + 16)), M * panels)
    row_bytes = rows.run_bytes * math.prod(count for count, _ in rows.runs)
    weights = _Weights(sum(part[2] for part in parts), panels, panels * panel_bytes, chunk_bytes, row_bytes)
    blocking = later_fields(_Blocking, _blocking, config, weights, lowering.threads, tasks, M)
    if config.has_amx:
        arguments["blocks"] = lowering.temporary(blocking.block_bytes * lowering.threads)
        arguments |= {"block_bytes": blocking.block_bytes, "steps": ceil_div(row_bytes, TILE_DEPTH)}
    launch = kernel(blocking.mr, blocking.fetches).launch(
        blocking.tasks,
        a=rows.a,
        M=M,
        down=rows.grid[1],
        across=rows.grid[2],
        run_bytes=rows.run_bytes,
        parts=len(parts),
        panels=panels,
        panel_bytes=panel_bytes,
        lookahead=(blocking.tiles > 1) * (panel_bytes - _NEAR) + _NEAR,
        tiles=blocking.tiles,
        row_blocks=blocking.row_blocks,
        column_blocks=blocking.column_blocks,
        fetch_stride=blocking.fetch_stride,
        rows_ahead=blocking.rows_ahead,
        **arguments | dict(own_arguments),
    )
    return launch, blocking.column_blocks < 2
