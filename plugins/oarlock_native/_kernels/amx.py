"""AMX's instructions. Its eight tile registers have 16 rows of 64 bytes each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir

from oarlock_native._codegen.expressions import I8, I16, Expr, call

if TYPE_CHECKING:
    from oarlock_native._codegen.builder import KernelBuilder
    from oarlock_native._codegen.expressions import Pointer

TILE_ROWS, LINE = 16, 64


def do(f: KernelBuilder, name: str, *operands: ir.Value | int) -> None:
    """An int names a tile register."""
    values = (I8(one) if isinstance(one, int) else one for one in operands)
    call(f.code, f"llvm.x86.{name}", ir.VoidType(), *values)


def configure(f: KernelBuilder, spare_line: Pointer) -> None:
    """Palette 1, with eight whole tiles."""
    shapes = [1, *[0] * 7, *[LINE] * 8, *[0] * 8, *[TILE_ROWS * 0x101] * 4, *[0] * 4]
    spare_line.store(Expr(f.code, ir.Constant(ir.VectorType(I16, len(shapes)), shapes)))
    do(f, "ldtilecfg", spare_line.value)


def release(f: KernelBuilder) -> None:
    """Tiles in use make every context switch slower."""
    do(f, "tilerelease")
