"""Kernels that follow integer positions. One that is out of range is declined before it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import I8, I64, lane_numbers
from oarlock_native._kernels.chain import ELEMENTS
from oarlock_native._kernels.transposition import copy_words

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._expressions import Expr, Pointer

_ROWS_AHEAD = 12
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)  # times this, neighbouring keys land far apart


@kernel
def one_hot(k: KernelBuilder, dtype: str) -> None:
    labels, result = k.buffer("labels", ELEMENTS[dtype]), k.buffer("result", I8)
    rows, classes = k.sizes("rows classes")
    with k.loop(*k.share(rows)) as row:
        label = (labels + row).load().convert(I64)
        k.decline_if((label < 0) | (label >= classes))
        for column, count in k.vectors(0, classes, k.lanes):
            chosen = lane_numbers(k.code, I64, k.lanes).compare("==", label - column)
            (result + (row * classes + column)).store(chosen.convert(I8), count)


def _pieces(k: KernelBuilder, words: Expr) -> Iterator[tuple[Expr, int | None]]:
    """A row as vectors and then single words. Rows are short, and masked stores would stall on them."""
    start = k.number(0)
    for lanes in dict.fromkeys((k.lanes, 4, 1)):
        stop = words & -lanes
        with k.loop(start, stop, lanes) as column:
            yield column, lanes if lanes > 1 else None
        start = stop


def _copy_row(k: KernelBuilder, source: Pointer, result: Pointer, words: Expr) -> None:
    for column, lanes in _pieces(k, words):
        (result + column).store((source + column).load(lanes))


def _checked_position(k: KernelBuilder, at: Pointer) -> Expr:
    """A negative position has `wrap` added."""
    index = at.load().convert(I64)
    index = (index < 0).choose(index + k.size("wrap"), index)
    k.decline_if((index < 0) | (index >= k.size("length")))
    return index


def _fetch_ahead(table: Pointer, indices: Pointer, at: Expr, count: Expr, words: Expr) -> None:
    """A large table's rows are nearly all out of the cache."""
    row = table + (indices + (at + _ROWS_AHEAD).at_most(count - 1)).load().convert(I64) * words
    row.prefetch()
    (row + (words - 1)).prefetch()


@kernel
def gather_rows(k: KernelBuilder, dtype: str) -> None:
    """`[outer, count, words]` from `[outer, length, words]`."""
    source, result, indices = k.buffer("source"), k.buffer("result"), k.buffer("indices", ELEMENTS[dtype])
    outer, count, length, words = k.sizes("outer count length words")
    start, stop = k.share(outer * count)
    with k.when(start < stop), k.loop(start // count, (stop - 1) // count + 1) as slab:
        table, first = source + slab * length * words, slab * count
        with k.loop((start - first).at_least(0), (stop - first).at_most(count)) as at:
            _fetch_ahead(table, indices, at, count, words)
            row = table + _checked_position(k, indices + at) * words
            _copy_row(k, row, result + (first + at) * words, words)


@kernel
def add_rows(k: KernelBuilder, dtype: str) -> None:
    """`source`, `[outer, length, words]`, plus `updates`, `[outer, count, words]`. In NumPy's order."""
    source, updates, result = map(k.buffer, ("source", "updates", "result"))
    indices = k.buffer("indices", ELEMENTS[dtype])
    outer, count, length, words = k.sizes("outer count length words")
    with k.loop(*k.share(outer)) as slab:
        table = result + slab * length * words
        copy_words(k, source + slab * length * words, table, length * words)
        with k.loop(0, count) as at:
            row = table + _checked_position(k, indices + at) * words
            update = updates + (slab * count + at) * words
            for column, lanes in _pieces(k, words):
                (row + column).store((row + column).load(lanes) + (update + column).load(lanes))


@kernel
def put_rows(k: KernelBuilder, dtype: str) -> None:
    """One task, so that the last of several rows for one position stays. It checks before it writes."""
    table, values, indices = k.buffer("table"), k.buffer("values"), k.buffer("indices", ELEMENTS[dtype])
    count, words = k.sizes("count words")
    with k.loop(0, count) as at:
        _checked_position(k, indices + at)
    with k.loop(0, count) as at:
        _fetch_ahead(table, indices, at, count, words)
        _copy_row(k, values + at * words, table + (indices + at).load().convert(I64) * words, words)


@kernel
def first_mentions(k: KernelBuilder) -> None:
    """One task, with a hash table of `2 ** bits` positions that is at most half full."""
    keys, result, table = (k.buffer(name, I64) for name in ("keys", "result", "table"))
    count, bits = k.sizes("count bits")
    size = k.number(1) << bits
    with k.loop(0, size) as slot:
        (table + slot).store(k.number(-1))
    with k.loop(0, count) as at:
        key = (keys + at).load()
        place = k.variable((key * _GOLDEN_RATIO) >> (k.number(64) - bits))

        def holds_another_key() -> Expr:
            held = (table + place.get()).load()
            return (held >= 0) & (keys + held.at_least(0)).load().compare("!=", key)

        with k.repeat(holds_another_key):
            place.set((place.get() + 1) & (size - 1))
        held = (table + place.get()).load()
        first = (held < 0).choose(at, held)
        (table + place.get()).store(first)
        (result + at).store(first)
