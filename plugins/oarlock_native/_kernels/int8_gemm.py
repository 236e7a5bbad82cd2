"""The int8 GEMM, dense or 2:4: a tile of exact int32 sums stays in registers for the whole of K."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, NamedTuple

from oarlock_native._codegen.builder import KernelBuilder, Variable, kernel
from oarlock_native._codegen.expressions import F32, I8, I16, I32, I64, first_lanes
from oarlock_native._kernels.endings import Ending, ender
from oarlock_native._kernels.int8_amx import TILE_ROWS, Amx
from oarlock_native._kernels.int8_layout import add_dots, shuffled, with_signs_of

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock_native._codegen.expressions import Expr, Pointer
    from oarlock_native._kernels.int8_layout import Int8Layout

    Corner = tuple[Expr, Expr]  # a row and a column

MOST_PARTS = 3  # as for Q, K and V
PART_ARGUMENTS = ("b", "c", "N", "scales", "bias")
EPILOGUE_COLUMNS = 256


class Part(NamedTuple):
    """One of the products that share A."""

    b: Pointer
    c: Pointer
    N: Expr
    scales: Pointer
    bias: Pointer

    @classmethod
    def numbered(cls, f: KernelBuilder, number: Expr) -> Part:
        words = [f.size(f"{name}0") for name in PART_ARGUMENTS]
        for part in range(1, MOST_PARTS):
            own = (f.size(f"{name}{part}") for name in PART_ARGUMENTS)
            words = [(number >= part).select(*pair) for pair in zip(own, words, strict=True)]
        b, c, _, scales, bias = map(f.scratch.at, words)
        return cls(b.of(I8), c, words[2], scales, bias)


class Arithmetic(abc.ABC):
    """What the tiles of `multiply` compute. A table has two words for each row: its address, and its own."""

    def __init__(self, f: KernelBuilder, layout: Int8Layout) -> None:
        self.f, self.layout = f, layout

    @abc.abstractmethod
    def row_word(self, a: Pointer, position: Sequence[Expr]) -> Expr: ...

    @abc.abstractmethod
    def first_sums(self, table: Pointer, rows: int, panel: Pointer, left: Expr) -> list[list[Expr]]:
        """What the zero points add to a tile."""

    @abc.abstractmethod
    def add_chunk(
        self, tile: list[list[Variable]], starts: list[Pointer], offset: Expr, chunk: Pointer
    ) -> None: ...

    @abc.abstractmethod
    def store(
        self, tile: list[list[Expr]], table: Pointer, part: Part, corner: Corner, block: Corner
    ) -> None:
        """`block` is the corner of what the next epilogue gets."""


class _Scaled(Arithmetic):
    """A row's word has its scale and its offset."""

    def __init__(self, f: KernelBuilder, layout: Int8Layout, ending: Ending) -> None:
        super().__init__(f, layout)
        self.ending = ending

    def row_word(self, a: Pointer, position: Sequence[Expr]) -> Expr:
        return _at(self.f, "parameters", position).of(I64).load()

    def first_sums(self, table: Pointer, rows: int, panel: Pointer, left: Expr) -> list[list[Expr]]:
        lanes = self.f.lanes
        totals = [(panel.of(I32) + n * lanes).load(lanes) for n in range(self.layout.vectors)]
        offsets = [((table + (2 * row + 1)).of(I32) + 1).load() for row in range(rows)]
        return [[total * offset for total in totals] for offset in offsets]

    def add_chunk(
        self, tile: list[list[Variable]], starts: list[Pointer], offset: Expr, chunk: Pointer
    ) -> None:
        _add_chunk(self.f, self.layout, tile, starts, offset, chunk)

    def store(
        self, tile: list[list[Expr]], table: Pointer, part: Part, corner: Corner, block: Corner
    ) -> None:
        _store(self.f, self.layout, self.ending, tile, table, part, corner)


@kernel
def int8_gemm(f: KernelBuilder, layout: Int8Layout, mr: int, fetches: int, ending: Ending) -> None:
    """C = AB * scales + bias."""
    multiply(_Scaled(f, layout, ending), mr, fetches)


def multiply(arithmetic: Arithmetic, mr: int, fetches: int) -> None:
    """Each of `parts` products, whose panels are numbered through.

    M is cut into `tiles` tiles of `mr` or `mr - 1` rows, or if `mr` is `TILE_ROWS`, into AMX's tiles. A unit
    of work is one of `row_blocks` by one of `column_blocks`. Its results go to `epilogue`, and if they are
    whole rows, on to `then`.
    """
    f, layout = arithmetic.f, arithmetic.layout
    M, tiles, panels, row_blocks, column_blocks = f.sizes("M tiles panels row_blocks column_blocks")
    width, panel_bytes = layout.vectors * f.lanes, f.size("panel_bytes")
    amx, table = Amx(f, layout) if mr == TILE_ROWS else None, f.scratch.of(I64)
    fetching, fetch_stride = f.variable(f.number(0)), f.size("fetch_stride")

    def fetch() -> None:
        for line in range(fetches):
            (table.of(I8).at(fetching.get()) + 64 * line).prefetch(level=2)
        fetching.set(fetching.get() + fetch_stride)

    with f.loop(*f.task_range(row_blocks * column_blocks)) as unit:
        down, across = unit // column_blocks, unit % column_blocks
        first_tile, end_tile = (tiles * (down + n) // row_blocks for n in (0, 1))
        first, end = (f.variable(panels * (across + n) // column_blocks) for n in (0, 1))
        # The first tiles are the taller ones.
        taller = tiles if amx else M - tiles * (mr - 1)
        top, bottom = ((tile * (mr - 1) + tile.min(taller)).min(M) for tile in (first_tile, end_tile))
        _locate_rows(arithmetic, top, bottom)
        if amx:
            amx.pack(table, bottom - top)
        with f.loop(0, f.size("parts")) as number:
            part = Part.numbered(f, number)
            count = (part.N + (width - 1)) // width
            start, stop = first.get().max(0), end.get().min(count)
            finished = f.variable(start * width)
            with f.loop(start, stop) as panel:
                # While this panel is multiplied, its tiles fetch the next between them.
                b = part.b + panel * panel_bytes
                is_last = panel + 1 >= stop
                onward = b.unless(end.get() > count, Part.numbered(f, number + 1).b)
                fetching.set((b + f.size("lookahead")).unless(is_last & (tiles > 1), onward).address())
                left, block = panel * width, (top, finished.get())
                if amx:
                    for own, dots in amx.multiply(b + 4 * width, bottom - top, fetch):
                        (sums,) = arithmetic.first_sums(table + own * 2, 1, b, left)
                        sums = [one + other for one, other in zip(sums, dots, strict=True)]
                        arithmetic.store([sums], table + own * 2, part, (top + own, left), block)
                else:
                    row = f.variable(top)
                    with f.loop(first_tile, end_tile) as tile:
                        for is_tall in f.either(tile < taller) if mr > 1 else [True]:
                            entries = table + (row.get() - top) * 2
                            lines = _sums(arithmetic, entries, mr - (not is_tall), b, left, fetch)
                            arithmetic.store(lines, entries, part, (row.get(), left), block)
                            row.set(row.get() + len(lines))
                reached = ((panel + 1) * width).min(part.N)
                with f.when(is_last | (reached - finished.get() >= EPILOGUE_COLUMNS)):
                    f.delegate("epilogue", top, bottom, finished.get(), reached)
                    finished.set(reached)
            for bound in (first, end):
                bound.set(bound.get() - count)
        with f.when(column_blocks < 2):
            f.delegate("then", top, bottom)
    if amx:
        amx.release()


def _at(f: KernelBuilder, name: str, position: Sequence[Expr]) -> Pointer:
    place = f.buffer(name, I8)
    for axis, index in enumerate(position):
        place += index * f.size(f"{name}_stride{axis}")
    return place


def _locate_rows(arithmetic: Arithmetic, top: Expr, bottom: Expr) -> None:
    """Fills the table. Rows are the positions of a grid of images by `down` by `across`."""
    f = arithmetic.f
    down, across = f.sizes("down across")
    with f.loop(top, bottom) as row:
        line = row // across
        position = (line // down, line % down, row % across)
        a, entry = _at(f, "a", position), f.scratch.of(I64) + (row - top) * 2
        entry.store(a.address())
        (entry + 1).store(arithmetic.row_word(a, position))


def _sums(
    arithmetic: Arithmetic, table: Pointer, rows: int, panel: Pointer, left: Expr, fetch: Callable[[], None]
) -> list[list[Expr]]:
    """A row of A is a window: `runs0` by `runs1` runs of `run_bytes`, each with its own stride."""
    f, layout = arithmetic.f, arithmetic.layout
    b = panel + 4 * f.lanes * layout.vectors
    tile = [list(map(f.variable, sums)) for sums in arithmetic.first_sums(table, rows, panel, left)]
    starts = [b.at((table + 2 * row).load()) for row in range(rows)]
    chunk, chunk_bytes = f.variable(b.address()), layout.rows.depth * layout.rows.spread
    run_bytes = f.size("run_bytes")
    with f.loop(0, f.size("runs0")) as outer, f.loop(0, f.size("runs1")) as inner:
        run = outer * f.size("run_stride0") + inner * f.size("run_stride1")
        with f.loop(run, run + run_bytes, chunk_bytes) as offset:
            fetch()
            arithmetic.add_chunk(tile, starts, offset, b.at(chunk.get()))
            chunk.set(chunk.get() + 4 * f.lanes * layout.chunk_vectors)
    return [[total.get() for total in sums] for sums in tile]


def _add_chunk(
    f: KernelBuilder,
    layout: Int8Layout,
    tile: list[list[Variable]],
    starts: list[Pointer],
    offset: Expr,
    chunk: Pointer,
) -> None:
    size, form = 4 * f.lanes, layout.rows
    step_bytes = form.depth * form.spread // layout.steps
    nibbles = [(chunk + n * size).load(size) for n in range(layout.position_vectors)]
    for step in range(layout.steps):
        positions = [(one.reinterpret(I16) >> 4).reinterpret(I8) if step else one for one in nibbles]
        if form.negated:  # otherwise no nibble has its top bit, for which the shuffle would give zero
            positions = [one & 15 for one in positions]
        first = layout.position_vectors + step * layout.vectors
        weights = [(chunk + (first + n) * size).load(size) for n in range(layout.vectors)]
        moves_signs = layout.dot == "maddubs" and not layout.is_sparse
        factors = [one.max(-one) if moves_signs else one for one in weights]
        for sums, start in zip(tile, starts, strict=True):
            unit = I64 if layout.is_sparse else I32
            count = max(step_bytes // 8, 1)
            piece = (start + offset + step * step_bytes).of(unit).load(count)
            inputs = piece.shuffle([n % count for n in range(size * 8 // unit.width)]).reinterpret(I8)
            picked = [shuffled(f.target, inputs, one) for one in positions] or [inputs]
            for n, total in enumerate(sums):
                own = picked[n * len(picked) // layout.vectors]
                own = with_signs_of(weights[n], own) if moves_signs else own
                total.set(add_dots(f.target, layout.dot, total.get(), own, factors[n]))
            offset = f.after([total.get() for total in sums], offset)


def _store(
    f: KernelBuilder,
    layout: Int8Layout,
    ending: Ending,
    tile: list[list[Expr]],
    table: Pointer,
    part: Part,
    corner: Corner,
) -> None:
    lanes, (top, left), c, ended = f.lanes, corner, part.c, ender(f, ending)
    fetched = (f.buffer("residual") if "add" in ending else c) + f.size("rows_ahead") * part.N
    for whole in f.either(left + layout.vectors * lanes <= part.N):
        masks = [
            None if whole else first_lanes(part.N - left - n * lanes, lanes) for n in range(layout.vectors)
        ]
        place = top * part.N + left
        for row, sums in enumerate(tile):
            scale = (table + (2 * row + 1)).of(F32).load()
            for n, mask in enumerate(masks):
                total, own = sums[n], place + n * lanes
                if layout.pattern == "paired":  # the first vector of a pair has the even outputs
                    picks = [(n % 2 * lanes + lane) // 2 + lane % 2 * lanes for lane in range(lanes)]
                    total = sums[n & ~1].shuffle(picks, sums[n | 1])
                scales, bias = (
                    (one + left + n * lanes).load_where(mask, lanes) for one in (part.scales, part.bias)
                )
                values = total.convert(F32) * scale * scales + bias  # unfused, to give the reference's bits
                (c + own).store_where(ended(values, own, mask), mask)
                if whole and n * lanes % 16 == 0:
                    (fetched + own).prefetch(level=2)
            place += part.N
