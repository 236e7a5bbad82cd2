"""Class labels as rows of booleans."""

from __future__ import annotations

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import I8, I64, lane_numbers
from oarlock_native._kernels.elementwise import ELEMENTS


@kernel
def one_hot(k: KernelBuilder, dtype: str) -> None:
    labels, result = k.buffer("labels", ELEMENTS[dtype]), k.buffer("result", I8)
    rows, classes = k.size("rows"), k.size("classes")
    with k.loop(*k.share(rows)) as row:
        label = (labels + row).load().convert(I64)
        k.decline_if((label < 0) | (label >= classes))
        for column, count in k.vectors(0, classes, k.lanes):
            chosen = lane_numbers(k.code, I64, k.lanes).compare("==", label - column)
            (result + (row * classes + column)).store(chosen.convert(I8), count)
