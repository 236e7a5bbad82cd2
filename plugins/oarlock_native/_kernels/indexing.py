"""Kernels that follow integer positions. One that is out of range is declined before it is used."""

from __future__ import annotations

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import I8, I64, lane_numbers
from oarlock_native._kernels.chain import ELEMENTS
from oarlock_native._kernels.transposition import copy_words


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


@kernel
def gather_rows(k: KernelBuilder, dtype: str) -> None:
    """`[outer, count, words]` from `[outer, length, words]`. A negative position has `wrap` added."""
    source, result, indices = k.buffer("source"), k.buffer("result"), k.buffer("indices", ELEMENTS[dtype])
    outer, count, length, words, wrap = k.sizes("outer count length words wrap")
    with k.loop(*k.share(outer * count)) as row:
        index = (indices + row % count).load().convert(I64)
        index = (index < 0).choose(index + wrap, index)
        k.decline_if((index < 0) | (index >= length))
        copy_words(k, source + (row // count * length + index) * words, result + row * words, words)
