"""cuSPARSELt takes only packed matrices whose sizes are multiples of 16. Others are padded with zeros."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from oarlock_cuda._libraries.cusparselt import MULTIPLE
from oarlock_cuda._running.memory import aligned

if TYPE_CHECKING:
    from oarlock_cuda._planning.products import Gemm


def padded(size: int) -> int:
    return -(-size // MULTIPLE) * MULTIPLE


class Padding(NamedTuple):
    """The sizes that the library sees, and the temporary bytes for an input or result that needs a copy."""

    rows: int
    inputs: int
    outputs: int
    input_bytes: int
    result_bytes: int


def padding_for(gemm: Gemm) -> Padding:
    rows, inputs, outputs = map(padded, (gemm.rows, gemm.inner, gemm.columns))
    x = gemm.left
    input_fits = (rows, inputs, inputs) == (gemm.rows, gemm.inner, x.leading) and not (
        x.by_columns or x.offset % 8
    )
    result_fits = (rows, outputs) == (gemm.rows, gemm.columns)
    return Padding(
        rows,
        inputs,
        outputs,
        0 if input_fits else aligned(2 * rows * inputs),
        0 if result_fits else aligned(2 * rows * outputs),
    )
