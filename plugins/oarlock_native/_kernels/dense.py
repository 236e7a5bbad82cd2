"""The dense product: a tile of the result stays in registers while a packed panel streams past."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import I8, I64, first_lanes
from oarlock_native._kernels.panels import LINES_AHEAD, PANEL_VECTORS

if TYPE_CHECKING:
    from oarlock_native._expressions import Expr, Pointer

DEEPEST_BLOCK = 320  # a tile's rows of the left operand then stay in the first-level cache
BLOCK_FLOATS = 5 << 13  # and a block of the right one in the second, at the start of the scratch memory
_TALLEST_TILE, _TILES_COPIED = 8, 5

LeftForm = Literal["rows", "flipped", "indexed"]
"""Stored `[rows, depth]`, stored `[depth, rows]`, or at `row_offsets[row] + level_offsets[level]`."""


class _Lines(NamedTuple):
    """Where each of a tile's rows starts in a block. Its levels are `step` apart, or else at `offsets`."""

    starts: list[Pointer]
    step: int
    offsets: Pointer | None = None


@kernel
def dense_product(k: KernelBuilder, tile_rows: int, tile_panels: int, form: LeftForm) -> None:
    """`result = left @ right + bias`, for each of `stacks`.

    A unit of work is a rectangle of `task_rows` by `task_panels`, summed `block` levels at a time and then
    handed to `epilogue`. The right operand is `packed` already, or else `packer` packs each block of it.
    """
    rows, depth, columns, task_rows, task_panels, block, padded_depth = k.sizes(
        "rows depth columns task_rows task_panels block padded_depth"
    )
    width, packs = PANEL_VECTORS * k.lanes, k.size("packer") > 0
    panels, row_tasks = (columns + (width - 1)) // width, (rows + task_rows - 1) // task_rows
    rectangles = row_tasks * ((panels + task_panels - 1) // task_panels)
    panel_step = packs.choose(block, padded_depth) * width

    with k.loop(*k.share(k.size("stacks") * rectangles)) as unit:
        stack, top = unit // rectangles, unit % row_tasks * task_rows
        first_panel = unit % rectangles // row_tasks * task_panels
        bottom, own_panels = (top + task_rows).at_most(rows), (panels - first_panel).at_most(task_panels)
        first, end = first_panel * width, ((first_panel + own_panels) * width).at_most(columns)
        left, result = (
            k.buffer("left") + stack * k.size("left_step"),
            k.buffer("result") + stack * rows * columns,
        )

        with k.loop(0, depth.at_least(1), block) as front:
            levels = (depth - front).at_most(block)
            k.delegate("packer", stack, front, levels, first, end)
            right = (k.buffer("packed") + (first_panel * panel_step + front * width)).unless(packs, k.scratch)
            # While this block is multiplied, the tiles fetch the next one between them. Where there is
            # none they fetch this one, since asking for memory that is not mapped is very slow.
            onward = (first_panel + own_panels * 2 <= panels).choose(
                own_panels * panel_step - front * width, 0
            )
            coming = right + packs.choose(0, (front + block < depth).choose(block * width, onward))
            turn = k.variable(k.number(0))
            with k.loop(top, bottom, tile_rows) as row:
                # At the edges, a tile repeats its last row or panel.
                tile_row = [(row + n).at_most(bottom - 1) for n in range(tile_rows)]
                lines = _lines(k, form, left, tile_row, front, levels, turn.get())
                with k.loop(0, own_panels, tile_panels) as panel:
                    chosen = [(panel + n).at_most(own_panels - 1) for n in range(tile_panels)]
                    parts = [(one, vector * k.lanes) for one in chosen for vector in range(PANEL_VECTORS)]
                    ahead = (
                        coming + (panel + turn.get() % tile_panels).at_most(own_panels - 1) * panel_step
                    ).of(I8)
                    ahead += turn.get() // tile_panels * (levels * width // max(width, 32)) * k.size("pace")
                    _tile(
                        k,
                        lines,
                        [right + (one * panel_step + offset) for one, offset in parts],
                        [result + one * columns for one in tile_row],
                        [first + one * width + offset for one, offset in parts],
                        (front, levels),
                        ahead if tile_rows > 3 else None,
                    )
                turn.set(turn.get() + 1)
                with k.when(front + block >= depth):
                    k.delegate("epilogue", stack * rows + row, stack * rows + tile_row[-1] + 1, first, end)


def _lines(
    k: KernelBuilder, form: LeftForm, left: Pointer, rows: list[Expr], front: Expr, levels: Expr, turn: Expr
) -> _Lines:
    if form == "rows":
        return _Lines([left + (row * k.size("depth") + front) for row in rows], 1)
    if form == "indexed":
        starts = [left + (k.buffer("row_offsets", I64) + row).load() for row in rows]
        return _Lines(starts, 0, k.buffer("level_offsets", I64) + front)
    # Read in place, far-apart levels would evict one another. Some tiles are copied at once, to share lines.
    stride, copy, tile_size = k.size("rows"), k.scratch + BLOCK_FLOATS, DEEPEST_BLOCK * _TALLEST_TILE
    with k.when((turn % _TILES_COPIED).compare("==", 0)):
        masks = [first_lanes(stride - rows[0] - n * len(rows), _TALLEST_TILE) for n in range(_TILES_COPIED)]
        with k.loop(0, levels) as level:
            line = left + ((front + level) * stride + rows[0])
            for n in (0, 1, 2):
                (line + (stride * (levels - level - 1).at_most(LINES_AHEAD) + n * 16)).prefetch()
            for n, mask in enumerate(masks):
                (copy + (level * _TALLEST_TILE + n * tile_size)).store(
                    (line + n * len(rows)).load_where(mask)
                )
    own = copy + turn % _TILES_COPIED * tile_size
    return _Lines([own + n for n in range(len(rows))], _TALLEST_TILE)


def _tile(
    k: KernelBuilder,
    left: _Lines,
    weights: list[Pointer],
    results: list[Pointer],
    starts: list[Expr],
    block: tuple[Expr, Expr],
    ahead: Pointer | None,
) -> None:
    """Add one block's products to a vector at each of `starts` in each row of `results`."""
    (columns, pace), (front, levels), bias = k.sizes("columns pace"), block, k.buffer("bias")
    apart = (front > 0) & (k.size("blocks_apart") > 0)  # this block is summed from zero, and then added
    known = (front > 0).choose(apart.choose(0, columns), k.size("bias_count"))
    masks = [first_lanes(known - start, k.lanes) for start in starts]
    sources = [bias.unless(front > 0, result) for result in results]
    tile = [
        [k.variable((source + start).load_where(mask)) for start, mask in zip(starts, masks, strict=True)]
        for source in sources
    ]

    for result in results:  # or the stores at the end would wait for these lines one after another
        for start in starts[:: 16 // k.lanes]:
            (result + start).prefetch()

    width, fetching = PANEL_VECTORS * k.lanes, k.variable((ahead or weights[0]).address())
    # A small tile cannot hide the cost of the loop.
    unrolled = 1 if len(tile) * len(weights) >= 16 or ahead is None else 4
    whole_levels = levels - levels % unrolled
    for low, high, count in ((0, whole_levels, unrolled), (whole_levels, levels, 1))[: 1 + (unrolled > 1)]:
        with k.loop(low, high, count) as level:
            panels, offset = [(weight + level * width) for weight in weights], level * left.step
            for n in range(count):
                if ahead is not None and count == unrolled and n * width % 32 == 0:
                    ahead.at(fetching.get()).prefetch(level=2)
                    fetching.set(fetching.get() + pace)
                if left.offsets is not None:
                    offset = (left.offsets + level + n).load()
                vectors = [(panel + n * width).load(k.lanes) for panel in panels]
                for sums, line in zip(tile, left.starts, strict=True):
                    factor = (line + offset + n * left.step).load().splat(k.lanes)
                    for total, vector in zip(sums, vectors, strict=True):
                        total.set(vector.times_plus(factor, total.get()))
                    offset = k.after([total.get() for total in sums], offset)

    masks = [first_lanes(columns - start, k.lanes) for start in starts]
    with k.when(apart):
        for sums, result in zip(tile, results, strict=True):
            for total, start, mask in zip(sums, starts, masks, strict=True):
                total.set(total.get() + (result + start).load_where(mask))
    for whole in [False] if k.target.has("avx512f") else k.either(starts[-1] + k.lanes <= columns):
        for sums, result in zip(tile[::-1], results[::-1], strict=True):  # a row goes after its repeats
            for total, start, mask in zip(sums, starts, masks, strict=True):
                if whole:  # a masked store is slow, but for AVX-512's
                    (result + start).store(total.get())
                else:
                    (result + start).store_where(total.get(), mask)
