"""The random words behind dropout, bit for bit as the ops define them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I32, lane_numbers

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr


def hash_words(rows: Expr, columns: Expr) -> Expr:
    x = rows + columns
    x = (x * (x + x + 1)).rotated(16)
    return x * (x + x + 1)


def _folded_down(x: Expr, shift: int) -> Expr:
    return x.derive(x.code.xor(x.value, (x >> shift).value))


@kernel
def random_words(f: KernelBuilder) -> None:
    """`keys` has two for each `draw`."""
    keys = [(f.buffer("keys", I32) + (f.size("draw") * 2 + n)).load() for n in (0, 1)]
    for index, count in f.vectors(*f.task_range(f.size("count")), f.lanes):
        words = lane_numbers(f.code, I32, f.lanes) + index.convert(I32)
        for key in keys:
            words = _folded_down(words + key, 16) * (0x85EBCA6B - 2**32)
            words = _folded_down(_folded_down(words, 13) * (0xC2B2AE35 - 2**32), 16)
        (f.buffer("result", I32) + index).store(words, count)
