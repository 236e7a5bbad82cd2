"""Exact int32 sums of levels that use all 8 bits, on both sides, and have zero points.

With A's zero point za and B's zb, a sum is Σab - za Σb - zb Σ(a - za). A panel has Σb, and a row's word in
the table has Σ(a - za).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I8, I16, I32, I64, Expr, first_lanes
from oarlock_native._kernels.chain import truncated
from oarlock_native._kernels.int8_gemm import Arithmetic, multiply
from oarlock_native._kernels.int8_layout import add_dots, word_products
from oarlock_native._kernels.maths import folded

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock_native._codegen.builder import Variable
    from oarlock_native._codegen.expressions import Pointer
    from oarlock_native._codegen.targets import Target
    from oarlock_native._kernels.int8_gemm import Corner, Part
    from oarlock_native._kernels.int8_layout import Int8Layout

STAGE_START = 1 << 16  # in the scratch memory, after the table and AMX's part
_EXACT_STEPS = 256  # so many products of up to 255 × 255 stay below 2^24

Method = Literal["vnni", "maddubs", "signed", "words"]
"""`maddubs` adds pairs of products in 16 bits, and serves only weights of 7 bits. `signed` centres A. `words`
widens both sides to 16 bits."""


def method_for(target: Target, layout: Int8Layout, largest_weight: int) -> Method:
    if layout.dot == "maddubs":
        return "maddubs" if 2 * 255 * largest_weight < 1 << 15 else "words"
    return layout.dot if layout.dot == "vnni" or target.has("dotprod") else "words"


def _even_and_odd(vector: Expr, *, is_signed: bool) -> list[Expr]:
    words = vector.reinterpret(I16)
    if not is_signed:
        return [words & 255, words >> 8]
    return [one.derive(one.code.ashr(*one.matched(8))) for one in (words << 8, words)]


class _Integers(Arithmetic):
    def __init__(self, f: KernelBuilder, layout: Int8Layout, method: Method, has_zeros: bool) -> None:
        super().__init__(f, layout)
        self.method, self.has_zeros = method, has_zeros
        self.zero = f.buffer("zero", I8).load().unsigned(I32)

    def row_word(self, a: Pointer, position: Sequence[Expr]) -> Expr:
        f = self.f
        if not self.has_zeros:
            return f.number(0)
        total, (outers, inners, length) = f.variable(f.vector(0, I32)), f.sizes("runs0 runs1 run_bytes")
        with f.loop(0, outers) as outer, f.loop(0, inners) as inner:
            run = (a + (outer * f.size("run_stride0") + inner * f.size("run_stride1"))).of(I32)
            for word, count in f.vectors(0, length // 4, f.lanes):
                even, odd = _even_and_odd((run + word).load(f.lanes, count), is_signed=False)
                total.set(total.get() + word_products(f.target, even + odd, even.like(1)))
        whole = folded(total.get(), Expr.__add__).lane(0)
        return (whole - (outers * inners * length).convert(I32) * self.zero).convert(I64)

    def first_sums(self, table: Pointer, rows: int, panel: Pointer, left: Expr) -> list[list[Expr]]:
        f, columns = self.f, range(0, self.layout.vectors * self.f.lanes, self.f.lanes)
        offset = -self.zero + 128 * (self.method == "signed")
        totals = [(panel.of(I32) + column).load(f.lanes) * offset for column in columns]
        if not self.has_zeros:
            return [totals] * rows
        zeros = [(f.buffer("zeros", I32) + (left + column)).load(f.lanes) for column in columns]
        across = [(table + (2 * row + 1)).load().convert(I32) for row in range(rows)]
        return [[total - zero * own for total, zero in zip(totals, zeros, strict=True)] for own in across]

    def add_chunk(
        self, tile: list[list[Variable]], starts: list[Pointer], offset: Expr, chunk: Pointer
    ) -> None:
        f, method = self.f, self.method
        weights = [(chunk + n * 4 * f.lanes).load(4 * f.lanes) for n in range(self.layout.vectors)]
        widened = [_even_and_odd(one, is_signed=True) for one in weights if method == "words"]
        for sums, start in zip(tile, starts, strict=True):
            inputs = (start + offset).of(I32).load().splat(f.lanes).reinterpret(I8)
            inputs = inputs + -128 if method == "signed" else inputs
            for n, total in enumerate(sums):
                if method == "words":
                    for pair in zip(_even_and_odd(inputs, is_signed=False), widened[n], strict=True):
                        total.set(total.get() + word_products(f.target, *pair))
                else:  # the unsigned operand of `maddubs` is the last
                    operands = (weights[n], inputs) if method == "maddubs" else (inputs, weights[n])
                    total.set(add_dots(f.target, method, total.get(), *operands))
            offset = f.after([total.get() for total in sums], offset)

    def store(
        self, tile: list[list[Expr]], table: Pointer, part: Part, corner: Corner, block: Corner
    ) -> None:
        f, (top, left), pitch = self.f, corner, self.f.size("pitch")
        stage = (f.scratch.of(I8) + STAGE_START).of(I32) + ((top - block[0]) * pitch + (left - block[1]))
        first = (part.c.of(I32) + (top * part.N + left)).unless(pitch > 0, stage)
        stride, room = (pitch > 0).select(pitch, part.N), part.N - left
        for whole in f.either((pitch > 0) | (room >= self.layout.vectors * f.lanes)):
            for row, sums in enumerate(tile):
                for n, total in enumerate(sums):
                    mask = None if whole else first_lanes(room - n * f.lanes, f.lanes)
                    (first + (stride * row + n * f.lanes)).store_where(total, mask)


@kernel
def integer_gemm(
    f: KernelBuilder, layout: Int8Layout, mr: int, fetches: int, method: Method, has_zeros: bool
) -> None:
    """A is uint8. With a `pitch`, the sums go to the scratch memory for the epilogue, and not to C."""
    multiply(_Integers(f, layout, method, has_zeros), mr, fetches)


@kernel
def pad_levels(f: KernelBuilder, odd_channels: int) -> None:
    """Images with their zero point around them, and after each pixel's channels up to a whole word."""
    height, width, channels, top, left = f.sizes("height width channels top left")
    padded_height, padded_width = f.sizes("padded_height padded_width")
    words, zero = (channels + 3) // 4, f.buffer("zero", I8).load().splat(4 * f.lanes).reinterpret(I32)
    with f.loop(*f.task_range(f.size("images") * padded_height)) as line:
        result, y = f.buffer("result", I32) + line * padded_width * words, line % padded_height - top
        for word, count in f.vectors(0, padded_width * words, f.lanes):
            (result + word).store(zero, count)
        with f.when((y >= 0) & (y < height)):
            source = f.buffer("source", I8) + (line // padded_height * height + y) * width * channels
            if not odd_channels:
                _copy_words(f, source, result + left * words, width * words)
                return
            with f.loop(0, width) as x:
                pixel, home = source + x * channels, result + (left + x) * words
                _copy_words(f, pixel, home, words - 1)
                for n in range(odd_channels):
                    (home.of(I8) + (words * 4 - 4 + n)).store((pixel + (words * 4 - 4 + n)).load())


def _copy_words(f: KernelBuilder, source: Pointer, result: Pointer, words: Expr) -> None:
    for word, count in f.vectors(0, words, f.lanes):
        (result + word).store((source.of(I32) + word).load(f.lanes, count), count)


WHOLE_TILE_ROWS = 4


@kernel
def whole_gemm(f: KernelBuilder) -> None:
    """C = AB in int32 for each of `batch`, where A and B are floats that are whole numbers within ±255."""
    (M, K, N), width = f.sizes("M K N"), 2 * f.lanes
    tiles = (M + (WHOLE_TILE_ROWS - 1)) // WHOLE_TILE_ROWS
    with f.loop(*f.task_range(f.size("batch") * tiles)) as unit:
        item, top = unit // tiles, unit % tiles * WHOLE_TILE_ROWS
        rows = [item * M + (top + n).min(M - 1) for n in range(WHOLE_TILE_ROWS)]  # the last may repeat
        a, b, c = f.buffer("a"), f.buffer("b") + item * K * N, f.buffer("c", I32)
        for column, count in f.vectors(0, N, width):
            nothing = f.vector(0).shuffle([0] * width)
            totals = [f.variable(nothing.reinterpret(I32)) for _ in rows]
            with f.loop(0, K, _EXACT_STEPS) as start:
                sums = [f.variable(nothing) for _ in rows]
                with f.loop(start, (start + _EXACT_STEPS).min(K)) as k:
                    factors = (b + (k * N + column)).load(width, count)
                    for own, row in zip(sums, rows, strict=True):
                        own.set(factors.fma((a + (row * K + k)).load(), own.get()))
                for total, own in zip(totals, sums, strict=True):
                    total.set(total.get() + truncated(own.get()))
            for total, row in zip(totals, rows, strict=True):
                (c + (row * N + column)).store(total.get(), count)
        f.delegate("epilogue", rows[0], rows[-1] + 1, f.number(0), N)
