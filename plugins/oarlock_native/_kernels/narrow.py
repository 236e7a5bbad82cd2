"""float16 and bfloat16, which are bits in memory and float32 in registers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir

from oarlock_native._codegen.expressions import F32, I16, I32

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr
    from oarlock_native._codegen.targets import Target

NARROW = ("float16", "bfloat16")
_HALF = ir.HalfType()


def can_convert(target: Target, dtype: str) -> bool:
    """Without an instruction for float16, LLVM would call a library that the process may lack."""
    return dtype != "float16" or target.has("f16c") or target.is_arm


def from_bits(bits: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return (bits.unsigned(I32) << 16).reinterpret(F32)
    return bits.derive(bits.code.fpext(bits.reinterpret(_HALF).value, bits.shaped(F32)))


def rounded(x: Expr, dtype: str) -> Expr:
    """To the nearest number of that dtype, and a half to the even neighbour."""
    if dtype == "float16":
        return from_bits(to_bits(x, dtype), dtype)
    return (_carried(x) & -(1 << 16)).reinterpret(F32)


def to_bits(x: Expr, dtype: str, *, is_rounded: bool = False) -> Expr:
    if dtype == "float16":
        return x.derive(x.code.fptrunc(x.value, x.shaped(_HALF))).reinterpret(I16)
    return ((x.reinterpret(I32) if is_rounded else _carried(x)) >> 16).convert(I16)


def _carried(x: Expr) -> Expr:
    """Words whose upper halves are the nearest bfloat16."""
    bits = x.reinterpret(I32)
    return x.compare("!=", x).select(bits | 1 << 22, bits + (bits >> 16 & 1) + 0x7FFF)


def element_of(dtype: str) -> ir.Type:
    """What a float of that dtype is in memory."""
    return I16 if dtype in NARROW else F32


def widened(stored: Expr, dtype: str) -> Expr:
    return from_bits(stored, dtype) if dtype in NARROW else stored


def as_stored(x: Expr, dtype: str) -> Expr:
    """Of numbers that this dtype has exactly."""
    return to_bits(x, dtype, is_rounded=True) if dtype in NARROW else x
