"""What attention's strips delegate to: moving one head's matrices, and multiplying them.

In a thread's own memory every matrix is float32, with lines that are padded to whole vectors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import F32, I16
from oarlock_native._kernels.narrow import NARROW, from_bits, to_bits
from oarlock_native._kernels.panels import read_square, transposed

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr, Pointer

TILE_ROWS = 4
_K_IN_A_PASS = 128  # so that a panel of B stays in L1


def _moving(f: KernelBuilder, dtype: str) -> tuple[Pointer, Expr, Pointer, Expr, Expr]:
    """Where some positions of a head are, how many, their copy and its pitch, and a factor."""
    item, head, first, count, copy, pitch, factor = f.caller_args(7)
    start = item * f.size("stride0") + head * f.size("stride1") + first * f.size("stride2")
    whole = f.buffer("whole", I16 if dtype in NARROW else F32)
    return whole + start, count, f.scratch.at(copy), pitch, f.scratch.at(factor).load()


def _widened(stored: Expr, dtype: str) -> Expr:
    return from_bits(stored, dtype) if dtype in NARROW else stored


@kernel
def read_head(f: KernelBuilder, dtype: str) -> None:
    (source, rows, copy, pitch, factor), (depth, stride) = _moving(f, dtype), f.sizes("depth stride2")
    with f.loop(0, rows) as row:
        for column, count in f.vectors(0, depth, f.lanes):
            values = _widened((source + (row * stride + column)).load(f.lanes, count), dtype)
            (copy + (row * pitch + column)).store(values * factor)


@kernel
def read_head_transposed(f: KernelBuilder, dtype: str) -> None:
    (source, rows, copy, pitch, _), (depth, stride) = _moving(f, dtype), f.sizes("depth stride2")
    with f.loop(0, rows, f.lanes) as row, f.loop(0, depth, f.lanes) as column:
        corner = source + (row * stride + column)
        square = read_square(f, lambda n: corner + n * stride, rows - row, depth - column, source.element)
        for n, vector in enumerate(transposed([_widened(one, dtype) for one in square])):
            (copy + ((column + n) * pitch + row)).store(vector)


@kernel
def write_head(f: KernelBuilder, dtype: str, must_be_finite: bool) -> None:
    (target, rows, copy, pitch, factor), (depth, stride) = _moving(f, dtype), f.sizes("depth stride2")
    unusual = f.variable(f.vector(0))
    with f.loop(0, rows) as row:
        for column, count in f.vectors(0, depth, f.lanes):
            values = (copy + (row * pitch + column)).load(f.lanes) * factor
            unusual.set(unusual.get() + values * 0)
            stored = to_bits(values, dtype) if dtype in NARROW else values
            (target + (row * stride + column)).store(stored, count)
    if must_be_finite:
        f.decline_if(unusual.get().compare("!=", 0).any())


@kernel
def multiply_heads(f: KernelBuilder) -> None:
    """C = A B, or with `adds`, C += A B. A has any strides. M is rounded up to a tile, and N to a vector."""
    a, m_stride, k_stride, b, b_pitch, c, c_pitch, M, N, K, adds = f.caller_args(11)
    widest = 4 if f.target.registers >= 32 else 3

    def panel(k0: Expr, left: Expr, vectors: int) -> None:
        starts, k_count = range(0, vectors * f.lanes, f.lanes), (K - k0).min(_K_IN_A_PASS)
        with f.loop(0, M, TILE_ROWS) as top:
            lines = [f.scratch.at(a) + ((top + row) * m_stride + k0 * k_stride) for row in range(TILE_ROWS)]
            tile = [[f.variable(f.vector(0)) for _ in starts] for _ in lines]
            with f.loop(0, k_count) as k:
                loaded = [(f.scratch.at(b) + ((k0 + k) * b_pitch + left + n)).load(f.lanes) for n in starts]
                for line, sums in zip(lines, tile, strict=True):
                    factor = (line + k * k_stride).load()
                    for vector, total in zip(loaded, sums, strict=True):
                        total.set(vector.fma(factor, total.get()))
            for is_added in f.either(adds + k0 > 0):
                for row, sums in enumerate(tile):
                    for n, total in zip(starts, sums, strict=True):
                        home = f.scratch.at(c) + ((top + row) * c_pitch + left + n)
                        home.store(total.get() + home.load(f.lanes) if is_added else total.get())

    with f.loop(0, K, _K_IN_A_PASS) as k0, f.loop(0, N, widest * f.lanes) as left:
        needed = ((N - left + (f.lanes - 1)) // f.lanes).min(widest)
        for vectors in range(1, widest + 1):
            with f.when(needed.compare("==", vectors)):
                panel(k0, left, vectors)
