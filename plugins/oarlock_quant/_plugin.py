"""The hooks through which quantization joins oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock import hookimpl

if TYPE_CHECKING:
    from oarlock.extension.ops import Op
    from oarlock.static import Program
    from oarlock_hookspecs import Backend, Recipe


@hookimpl
def oarlock_ops() -> list[Op]:
    from oarlock_quant._integer import INTEGER_OPS
    from oarlock_quant._ops import INT8_CONV2D, INT8_LINEAR
    from oarlock_quant._qdq import BIASED_CONV2D, DEQUANTIZE, GEMM, QUANTIZE

    return [INT8_LINEAR, INT8_CONV2D, QUANTIZE, DEQUANTIZE, BIASED_CONV2D, GEMM, *INTEGER_OPS]


@hookimpl
def oarlock_program_pass(program: Program, backend: Backend) -> Program | None:
    """Only the CPU has integer kernels."""
    if backend.name != "numpy" or {"quant.dequantize", "quant.saturate"}.isdisjoint(
        node.op.name for node in program.nodes
    ):
        return None
    from oarlock_quant._qdq_pass import with_integer_products

    return with_integer_products(program)


@hookimpl
def oarlock_recipes() -> dict[str, Recipe]:
    from oarlock_quant._fitting import Int8Recipe

    return {"int8": Int8Recipe("dense"), "2:4-int8": Int8Recipe("2:4"), "paired-int8": Int8Recipe("paired")}
