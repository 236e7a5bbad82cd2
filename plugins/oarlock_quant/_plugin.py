"""The hooks through which quantization joins oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock import hookimpl

if TYPE_CHECKING:
    from oarlock.extension.ops import Op
    from oarlock_hookspecs import Recipe


@hookimpl
def oarlock_ops() -> list[Op]:
    from oarlock_quant._ops import INT8_CONV2D, INT8_LINEAR
    from oarlock_quant._qdq import BIASED_CONV2D, DEQUANTIZE, GEMM, QUANTIZE

    return [INT8_LINEAR, INT8_CONV2D, QUANTIZE, DEQUANTIZE, BIASED_CONV2D, GEMM]


@hookimpl
def oarlock_recipes() -> dict[str, Recipe]:
    from oarlock_quant._fitting import Int8Recipe

    return {"int8": Int8Recipe("dense"), "2:4-int8": Int8Recipe("2:4"), "paired-int8": Int8Recipe("paired")}
