"""How the int8 kernels hold their operands, and the instructions that multiply them exactly.

The lanes are outputs, and a lane holds four bytes. B is cut into panels of `vectors` vectors, and K into
chunks. A panel starts with the sum of each output's weights. A dense chunk is 4 inputs, in one vector of
weights for each of a panel's. A sparse chunk is 16 inputs, in two steps of 8: first vectors of positions,
with a nibble for each step, and then each step's weights. A byte shuffle of a row's 8 inputs gives every lane
the 4 that it keeps, and one shuffle serves both outputs of a pair.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import attrs

from oarlock_native._codegen.expressions import I8, I16, I32, Expr, call

if TYPE_CHECKING:
    from oarlock_native._codegen.targets import Target

TOP_LEVEL = 254  # a quantized activation is a level from 0 to this

Dot = Literal["vnni", "maddubs", "signed"]
"""VNNI multiplies unsigned levels by signed weights. For the others, levels are centred to ±127. `maddubs`
takes the weights' magnitudes as its unsigned operand and their signs move to A, so its sums never
saturate."""


@attrs.frozen
class RowFormat:
    """A quantized row is a byte for each input, padded to `depth`. `negated` follows every 8 with their
    negations, so that a shuffle can apply a weight's sign."""

    depth: int
    centre: int
    negated: bool

    @property
    def spread(self) -> int:
        return 1 + self.negated


@attrs.frozen
class Int8Layout:
    dot: Dot
    pattern: str  # "dense", "2:4" or "paired"
    vectors: int

    @property
    def is_sparse(self) -> bool:
        return self.pattern != "dense"

    @property
    def steps(self) -> int:
        return 1 + self.is_sparse

    @property
    def position_vectors(self) -> int:
        return {"dense": 0, "2:4": self.vectors, "paired": self.vectors // 2}[self.pattern]

    @property
    def chunk_vectors(self) -> int:
        return self.position_vectors + self.steps * self.vectors

    @property
    def rows(self) -> RowFormat:
        centre = 0 if self.dot == "vnni" else TOP_LEVEL // 2
        return RowFormat(16 if self.is_sparse else 4, centre, self.is_sparse and self.dot == "maddubs")


def _x86(vector: Expr, on_avx2: str, on_avx512: str) -> str:
    is_wide = vector.reinterpret(I8).lanes == 64
    return f"llvm.x86.avx512.{on_avx512}.512" if is_wide else f"llvm.x86.avx2.{on_avx2}"


def shuffled(target: Target, table: Expr, positions: Expr) -> Expr:
    """For each position, that byte of `table`, whose first 16 bytes repeat."""
    kind = table.value.type
    if target.has("avx2") and (table.lanes == 32 or target.has("avx512bw")):
        return call(table.code, _x86(table, "pshuf.b", "pshuf.b"), kind, table.value, positions.value)
    positions &= 15
    if target.has("neon"):
        return call(table.code, "llvm.aarch64.neon.tbl1.v16i8", kind, table.value, positions.value)
    choices = [table.shuffle([index] * kind.count) for index in range(8)]
    for bit in (1, 2, 4):
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [((positions & bit) > 0).select(odd, even) for even, odd in pairs]
    return choices[0]


def with_signs_of(weights: Expr, inputs: Expr) -> Expr:
    if inputs.lanes == 32:
        return call(inputs.code, "llvm.x86.avx2.psign.b", inputs.value.type, inputs.value, weights.value)
    return (weights < 0).select(-inputs, inputs)


def add_dots(target: Target, dot: Dot, sums: Expr, inputs: Expr, weights: Expr) -> Expr:
    """`sums`, plus the products of the four bytes in each lane."""
    code, kind = sums.code, sums.value.type
    if dot == "vnni":
        name, operands = f"llvm.x86.avx512.vpdpbusd.{32 * kind.count}", (inputs, weights)
        return call(code, name, kind, sums.value, *(one.reinterpret(I32).value for one in operands))
    if dot == "maddubs":
        name, words = _x86(sums, "pmadd.ub.sw", "pmaddubs.w"), sums.reinterpret(I16)
        pairs = call(code, name, words.value.type, weights.value, inputs.value)
        return sums + call(code, _x86(sums, "pmadd.wd", "pmaddw.d"), kind, pairs.value, words.like(1).value)
    if target.has("dotprod"):
        return call(code, "llvm.aarch64.neon.sdot.v4i32.v16i8", kind, sums.value, inputs.value, weights.value)
    products = inputs.convert(I16) * weights.convert(I16)
    pairs = _neighbours_added(products)
    return sums + _neighbours_added(pairs.convert(I32))


def word_products(target: Target, first: Expr, second: Expr) -> Expr:
    """The products of 16-bit numbers, with neighbours added into 32 bits."""
    if target.has("avx512bw" if target.lanes == 16 else "avx2"):
        name, kind = _x86(first, "pmadd.wd", "pmaddw.d"), first.reinterpret(I32).value.type
        return call(first.code, name, kind, first.value, second.value)
    return _neighbours_added(first.convert(I32) * second.convert(I32))


def _neighbours_added(vector: Expr) -> Expr:
    count = vector.value.type.count
    return vector.shuffle(range(0, count, 2)) + vector.shuffle(range(1, count, 2))
