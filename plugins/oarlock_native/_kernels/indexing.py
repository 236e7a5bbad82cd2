"""Kernels that follow integer positions. One that is out of range is declined before it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I8, I64, lane_numbers
from oarlock_native._kernels.chain import ELEMENTS
from oarlock_native._kernels.transposition import UNITS, copy_elements

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._codegen.expressions import Expr, Pointer

_ROWS_AHEAD = 12
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)  # times this, neighbouring keys land far apart


@kernel
def one_hot(f: KernelBuilder, dtype: str) -> None:
    labels, result = f.buffer("labels", ELEMENTS[dtype]), f.buffer("result", I8)
    rows, classes = f.sizes("rows classes")
    with f.loop(*f.task_range(rows)) as row:
        label = (labels + row).load().convert(I64)
        f.decline_if((label < 0) | (label >= classes))
        for column, count in f.vectors(0, classes, f.lanes):
            chosen = lane_numbers(f.code, I64, f.lanes).compare("==", label - column)
            (result + (row * classes + column)).store(chosen.convert(I8), count)


def _pieces(f: KernelBuilder, width: Expr) -> Iterator[tuple[Expr, int | None]]:
    """A row as vectors and then single elements. Rows are short, and masked stores would stall on them."""
    start = f.number(0)
    for lanes in dict.fromkeys((f.lanes, 4, 1)):
        stop = width & -lanes
        with f.loop(start, stop, lanes) as column:
            yield column, lanes if lanes > 1 else None
        start = stop


def _width(f: KernelBuilder, is_single: bool) -> Expr:
    """As a constant, 1 leaves no loop over a row."""
    return f.number(1) if is_single else f.size("width")


def _copy_row(f: KernelBuilder, source: Pointer, result: Pointer, width: Expr) -> None:
    for column, lanes in _pieces(f, width):
        (result + column).store((source + column).load(lanes))


def _checked_position(f: KernelBuilder, at: Pointer) -> Expr:
    """A negative position has `wrap` added."""
    index = at.load().convert(I64)
    index = (index < 0).select(index + f.size("wrap"), index)
    f.decline_if((index < 0) | (index >= f.size("length")))
    return index


def _fetch_ahead(table: Pointer, indices: Pointer, at: Expr, count: Expr, width: Expr) -> None:
    """A large table's rows are nearly all out of the cache."""
    row = table + (indices + (at + _ROWS_AHEAD).min(count - 1)).load().convert(I64) * width
    row.prefetch()
    (row + (width - 1)).prefetch()


@kernel
def locate(f: KernelBuilder, dtypes: tuple[str, ...], outer_axes: int, wraps: bool) -> None:
    """One position for each set of coordinates, which come from index tensors that broadcast together."""
    rows, width = f.sizes("rows width")
    with f.loop(*f.task_range(rows)) as row:
        starts = [f.buffer(f"indices{n}", ELEMENTS[dtype]) for n, dtype in enumerate(dtypes)]
        rest = row
        for axis in reversed(range(outer_axes)):
            size = f.size(f"size{axis}")
            starts = [one + rest % size * f.size(f"stride{n}_{axis}") for n, one in enumerate(starts)]
            rest //= size
        with f.loop(0, width) as column:
            position = f.number(0)
            for n, start in enumerate(starts):
                length, step = f.sizes(f"length{n} stride{n}_{outer_axes}")
                index = (start + column * step).load().convert(I64)
                index = (index < 0).select(index + length, index) if wraps else index
                f.decline_if((index < 0) | (index >= length))
                position = position * length + index
            (f.buffer("result", I64) + (row * width + column)).store(position)


@kernel
def gather_rows(f: KernelBuilder, dtype: str, itemsize: int, is_single: bool) -> None:
    """`[outer, count, width]` from `[outer, length, width]`. `is_single` says that `width` is 1."""
    source, result = (f.buffer(name, UNITS[itemsize]) for name in ("source", "result"))
    indices = f.buffer("indices", ELEMENTS[dtype])
    (outer, count, length), width = f.sizes("outer count length"), _width(f, is_single)
    start, stop = f.task_range(outer * count)
    with f.when(start < stop), f.loop(start // count, (stop - 1) // count + 1) as slab:
        table, first = source + slab * length * width, slab * count
        with f.loop((start - first).max(0), (stop - first).min(count)) as at:
            _fetch_ahead(table, indices, at, count, width)
            row = table + _checked_position(f, indices + at) * width
            _copy_row(f, row, result + (first + at) * width, width)


@kernel
def scatter_rows(f: KernelBuilder, dtype: str, element: str | int, is_single: bool) -> None:
    """`source`, `[outer, length, width]`, with `updates`, `[outer, count, width]`, in NumPy's order.

    They are added if `element` names a dtype, and otherwise put, as units of so many bytes. A task owns some
    of the `parts` of `length`. `result` may be `source`, so every position is checked before any write.
    """
    kind = ELEMENTS[element] if isinstance(element, str) else UNITS[element]
    source, updates, result = (f.buffer(name, kind) for name in ("source", "updates", "result"))
    indices = f.buffer("indices", ELEMENTS[dtype])
    (outer, parts, count, length), width = f.sizes("outer parts count length"), _width(f, is_single)
    with f.loop(0, count) as at:
        _checked_position(f, indices + at)
    with f.loop(*f.task_range(outer * parts)) as unit:
        slab, part = unit // parts, unit % parts
        first, end = length * part // parts, length * (part + 1) // parts
        start, table = (slab * length + first) * width, result + slab * length * width
        with f.when(source.address().compare("!=", result.address())):
            copy_elements(f, source + start, result + start, (end - first) * width)
        with f.loop(0, count) as at:
            position = _checked_position(f, indices + at)
            row, update = table + position * width, updates + (slab * count + at) * width
            with f.when((position >= first) & (position < end)):
                for column, lanes in _pieces(f, width):
                    values = (update + column).load(lanes)
                    (row + column).store(
                        (row + column).load(lanes) + values if isinstance(element, str) else values
                    )


@kernel
def put_rows(f: KernelBuilder, dtype: str, itemsize: int) -> None:
    """One task, so that the last of several rows for one position stays. It checks before it writes."""
    table, values = (f.buffer(name, UNITS[itemsize]) for name in ("table", "values"))
    indices = f.buffer("indices", ELEMENTS[dtype])
    count, width = f.sizes("count width")
    with f.loop(0, count) as at:
        _checked_position(f, indices + at)
    with f.loop(0, count) as at:
        _fetch_ahead(table, indices, at, count, width)
        _copy_row(f, values + at * width, table + _checked_position(f, indices + at) * width, width)


@kernel
def first_mentions(f: KernelBuilder) -> None:
    """One task, with a hash table of `2 ** bits` positions that is at most half full."""
    keys, result, table = (f.buffer(name, I64) for name in ("keys", "result", "table"))
    count, bits = f.sizes("count bits")
    size = f.number(1) << bits
    with f.loop(0, size) as slot:
        (table + slot).store(f.number(-1))
    with f.loop(0, count) as at:
        key = (keys + at).load()
        place = f.variable((key * _GOLDEN_RATIO) >> (f.number(64) - bits))

        def holds_another_key() -> Expr:
            held = (table + place.get()).load()
            return (held >= 0) & (keys + held.max(0)).load().compare("!=", key)

        with f.repeat(holds_another_key):
            place.set((place.get() + 1) & (size - 1))
        held = (table + place.get()).load()
        first = (held < 0).select(at, held)
        (table + place.get()).store(first)
        (result + at).store(first)
