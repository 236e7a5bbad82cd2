"""bfloat16 in pairs: a 32-bit word has two neighbours along K, and one instruction multiplies and adds both.

Words are moved as float32, so the float32 kernels pad, transpose and tile them. These instructions take
subnormal numbers, which are below 1e-38, for zero.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import BF16, F32, I16, Expr, call
from oarlock_native._kernels.narrow import to_bits

if TYPE_CHECKING:
    from oarlock_native._codegen.targets import Target

STRIP = 1024  # elements of an image in a unit of work


def has_dot(target: Target) -> bool:
    return target.has("bf16") if target.is_arm else target.lanes == 16 and target.has("avx512bf16")


def dot(target: Target, first: Expr, second: Expr, total: Expr) -> Expr:
    """`total`, plus in each lane the two products of the words' halves."""
    name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if target.is_arm else "llvm.x86.avx512bf16.dpbf16ps.512"
    halves = (one.reinterpret(BF16).value for one in (first, second))
    return call(total.code, name, total.value.type, total.value, *halves)


def as_halves(target: Target, numbers: Expr) -> Expr:
    """float32, or bits already, as the bits of bfloat16."""
    if numbers.element == I16:
        return numbers
    if target.is_arm or numbers.lanes != 32:
        return to_bits(numbers, "bfloat16")
    high, low = (numbers.shuffle(range(start, start + 16)).value for start in (16, 0))
    name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    return call(numbers.code, name, ir.VectorType(BF16, 32), high, low).reinterpret(I16)


def zipped(low: Expr, high: Expr) -> Expr:
    """A word for each lane of two vectors of halves."""
    lanes = low.lanes or 1
    return low.shuffle([n // 2 + n % 2 * lanes for n in range(2 * lanes)], high).reinterpret(F32)


@kernel
def pair_images(f: KernelBuilder) -> None:
    """Every two `images` of `size` elements become one of words. An odd last one is paired with zeros."""
    (images, size), width = f.sizes("images size"), 2 * f.lanes
    strips = (size + (STRIP - 1)) // STRIP
    with f.loop(*f.task_range((images + 1) // 2 * strips)) as unit:
        pair, start = unit // strips, unit % strips * STRIP
        low, result = f.buffer("source", I16) + pair * 2 * size, f.buffer("result") + pair * size
        has_high = pair * 2 + 1 < images
        high = low + has_high.select(size, 0)
        for at, count in f.vectors(start, (start + STRIP).min(size), width):
            halves = [(one + at).load(width, count) for one in (low, high)]
            (result + at).store(zipped(halves[0], has_high.select(halves[1], 0)), count)
