"""softmax(scale * QKᵀ + masks) V in one pass over the keys, with no matrix of scores in memory.

The lanes are queries, so the softmax needs no sum across lanes, and K and V are read where they lie. Keys
come in blocks, and each block rescales the totals so far (Milakov and Gimelshein, "Online normalizer
calculation for softmax", 2018). The query heads that share a key head are rows of one problem.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

from oarlock_native._codegen.builder import KernelBuilder, Variable, kernel
from oarlock_native._codegen.expressions import I32, I64
from oarlock_native._kernels.maths import exp_of_negative
from oarlock_native._kernels.panels import read_square, transposed, write_square, zero_if_finite

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock_native._codegen.expressions import Expr, Pointer

WIDEST_HEAD, MOST_MASKS, _KEYS = 256, 2, 128  # so that a block fits the scratch memory

MaskKind = Literal["add", "keep", "fill"]
"""It is added to the scores, or where it is zero or not zero, a number replaces them."""


class AttentionForm(NamedTuple):
    divides: tuple[bool, ...]  # for each factor of the scores
    masks: tuple[MaskKind, ...]
    causal: bool
    replaces_nan: bool  # among the weights, as of a query that sees no key, with `for_nan`


def scale_of(f: KernelBuilder, form: AttentionForm) -> Expr:
    scale = f.vector(1) * f.buffer("scale").load()
    for index, divides in enumerate(form.divides):
        factor = f.buffer(f"factor{index}").load()
        scale = scale / factor if divides else scale * factor
    return scale


@kernel
def attention(f: KernelBuilder, form: AttentionForm) -> None:
    """An operand has a stride for its items, heads and positions. A unit is a block of one group's rows.

    `by_rows` takes a block through all groups, which then share its masks. Otherwise a group's keys stay
    cached.
    """
    groups, queries, members = f.sizes("groups queries members")
    f.decline_if(f.size("keys") < 1)
    vectors = 2 if f.target.registers >= 32 else 3  # in a block; those left over are blocks of one
    width, by_rows = vectors * f.lanes, f.size("by_rows") > 0
    needed = (members * queries + (f.lanes - 1)) // f.lanes
    wide = needed // vectors
    blocks = wide + needed % vectors
    scale = scale_of(f, form)
    first, end = f.task_range(f.size("items") * blocks * groups)
    with f.loop(first, end) as unit:
        item, within = unit // (groups * blocks), unit % (groups * blocks)
        number = by_rows.select(within // groups, within % blocks)
        group = by_rows.select(within % groups, within // blocks)
        top = number.min(wide) * width + (number - wide).max(0) * f.lanes
        is_new = unit.compare("==", first) | group.compare("==", 0) | (f.size("by_rows") < 1)
        for is_wide in f.either(number < wide):
            _Block(f, form, vectors if is_wide else 1, item, group, top).write(scale, is_new)


class _Block:
    """In the scratch memory, all is transposed: a line for each feature or key, with a lane for each row."""

    def __init__(
        self, f: KernelBuilder, form: AttentionForm, vectors: int, item: Expr, group: Expr, top: Expr
    ) -> None:
        self.f, self.form, self.item, self.group, self.top = f, form, item, group, top
        self.width, self.starts = vectors * f.lanes, range(0, vectors * f.lanes, f.lanes)
        self.tile = 8 if 8 * vectors <= f.target.registers // 2 else 4
        self.rows = (f.size("members") * f.size("queries") - top).min(self.width)
        self.tables = ["q", "result", *(f"mask{number}" for number in range(len(form.masks)))]
        self.positions = f.scratch.of(I32)
        self.offsets = (f.scratch + self.width).of(I64)
        self.scores, *self.masks = (
            f.scratch + (16 + n * _KEYS) * self.width for n in range(1 + len(form.masks))
        )
        self.queries = self.scores + (1 + len(form.masks)) * _KEYS * self.width
        self.totals = self.queries + ((f.size("depth") + 15) & -16) * self.width

    def write(self, scale: Expr, is_new: Expr) -> None:
        f, keys = self.f, self.f.size("keys")
        with f.when(is_new):
            self._locate_rows()
        self._read(self.queries, "q", f.number(0), f.size("depth"), lambda one: one * scale)
        largest, total = ([f.variable(f.vector(start)) for _ in self.starts] for start in (-math.inf, 0))
        if self.form.causal:  # the last rows see every key, so that a NaN among those is noticed
            last = self.top % f.size("queries") + self.rows
            keys = (last < f.size("queries")).select(last.min(keys), keys)
        with f.loop(0, keys, _KEYS) as first:
            count = (keys - first).min(_KEYS)
            for number, region in enumerate(self.masks):
                with f.when(is_new | (keys > _KEYS) | (f.size(f"mask{number}_stride1") > 0)):
                    self._read(region, f"mask{number}", first, count, lambda one: one)
            before = [one.get() for one in largest]
            self._score(first, count, largest)
            shifts = [one.get().compare("==", -math.inf).select(0, one.get()) for one in largest]
            corrections = [exp_of_negative(old - shift) for old, shift in zip(before, shifts, strict=True)]
            self._exponentiate(count, shifts, corrections, total)
            self._mix(first, count, corrections)
        self._store([one.get() for one in total])

    def _head(self, name: str, head: Expr) -> Pointer:
        f = self.f
        return f.buffer(name) + (self.item * f.size(f"{name}_stride0") + head * f.size(f"{name}_stride1"))

    def _locate_rows(self) -> None:
        """Each row's position, and its offset in each of `tables`. Rows past the end repeat the last."""
        f, queries = self.f, self.f.size("queries")
        member, position = f.variable(self.top // queries), f.variable(self.top % queries)
        with f.loop(0, self.width) as row:
            (self.positions + row).store(position.get().convert(I32))
            for number, name in enumerate(self.tables):
                offset = member.get() * f.size(f"{name}_stride1") + position.get() * f.size(f"{name}_stride2")
                (self.offsets + (row + number * self.width)).store(offset)
            following = position.get() + (row + 1 < self.rows).convert(I64)
            member.set(member.get() + (following >= queries).convert(I64))
            position.set((following >= queries).select(0, following))

    def _lines(self, name: str, row: Expr, column: Expr) -> Callable[[Expr], Pointer]:
        start = self._head(name, self.group * self.f.size("members")) + column
        offsets = self.offsets + (row + self.tables.index(name) * self.width)
        return lambda n: start + (offsets + n).load()

    def _read(
        self, region: Pointer, name: str, first: Expr, count: Expr, scaled: Callable[[Expr], Expr]
    ) -> None:
        f = self.f
        with f.loop(0, self.width, f.lanes) as row, f.loop(0, count, f.lanes) as column:
            square = read_square(f, self._lines(name, row, first + column), f.number(f.lanes), count - column)
            for n, vector in enumerate(transposed(square)):
                (region + ((column + n) * self.width + row)).store(scaled(vector))

    def _multiply_add(self, tile: list[list[Variable]], line: Pointer, factors: list[Pointer]) -> None:
        vectors = [(line + start).load(self.f.lanes) for start in self.starts]
        for sums, factor in zip(tile, factors, strict=True):
            for total, vector in zip(sums, vectors, strict=True):
                total.set(vector.fma(factor.load(), total.get()))

    def _score(self, first: Expr, count: Expr, largest: list[Variable]) -> None:
        f, head = self.f, self._head("k", self.group)
        with f.loop(0, count, self.tile) as key:
            own = [(key + n).min(count - 1) for n in range(self.tile)]  # the last tile repeats a key
            lines = [head + (first + one) * f.size("k_stride2") for one in own]
            tile = [[f.variable(f.vector(0)) for _ in self.starts] for _ in own]
            with f.loop(0, f.size("depth")) as feature:
                self._multiply_add(
                    tile, self.queries + feature * self.width, [line + feature for line in lines]
                )
            for one, sums in zip(own, tile, strict=True):
                for start, total, most in zip(self.starts, sums, largest, strict=True):
                    scores = self._masked(total.get(), one * self.width + start)
                    if self.form.causal:
                        is_seen = (self.positions + start).load(f.lanes) >= (first + one).convert(I32)
                        scores = is_seen.select(scores, -math.inf)
                    (self.scores + (one * self.width + start)).store(scores)
                    most.set(most.get().max(scores))

    def _masked(self, scores: Expr, place: Expr) -> Expr:
        for number, kind in enumerate(self.form.masks):
            mask = (self.masks[number] + place).load(self.f.lanes)
            if kind == "add":
                scores += mask
            else:
                is_replaced = mask.compare("==" if kind == "keep" else "!=", 0)
                scores = is_replaced.select(self.f.buffer(f"fill{number}").load(), scores)
        return scores

    def _exponentiate(
        self, count: Expr, shifts: list[Expr], corrections: list[Expr], total: list[Variable]
    ) -> None:
        f = self.f
        sums = [f.variable(f.vector(0)) for _ in self.starts]
        with f.loop(0, count) as key:
            for start, shift, own in zip(self.starts, shifts, sums, strict=True):
                place = self.scores + (key * self.width + start)
                place.store(weights := exp_of_negative(place.load(f.lanes) - shift))
                own.set(own.get() + weights)
        for so_far, correction, own in zip(total, corrections, sums, strict=True):
            so_far.set(so_far.get().fma(correction, own.get()))

    def _mix(self, first: Expr, count: Expr, corrections: list[Expr]) -> None:
        f, (depth, stride) = self.f, self.f.sizes("value_depth v_stride2")
        head = self._head("v", self.group) + first * stride
        for feature, rest in f.vectors(0, depth, self.tile):
            own = [f.number(n) if rest is None else f.number(n).min(rest - 1) for n in range(self.tile)]
            tile = [[f.variable(f.vector(0)) for _ in self.starts] for _ in own]
            with f.loop(0, count) as key:
                line = head + (key * stride + feature)
                self._multiply_add(tile, self.scores + key * self.width, [line + one for one in own])
            for is_first in f.either(first < 1):
                for n, sums in enumerate(tile):
                    for start, total, correction in zip(self.starts, sums, corrections, strict=True):
                        home = self.totals + ((feature + n) * self.width + start)
                        home.store(
                            total.get() if is_first else home.load(f.lanes).fma(correction, total.get())
                        )

    def _store(self, totals: list[Expr]) -> None:
        """The reference decides on what is not finite: it skips no key, and it divides before it sums."""
        f, depth = self.f, self.f.size("value_depth")
        for start, total in zip(self.starts, totals, strict=True):
            inverse = total.like(1) / total
            if self.form.replaces_nan:
                inverse = (total.compare("==", 0) & f.buffer("for_nan").load().compare("==", 0)).select(
                    0, inverse
                )
            (self.scores + start).store(inverse)
        unusual = f.variable(f.vector(0))
        with f.loop(0, self.width, f.lanes) as row, f.loop(0, depth, f.lanes) as column:
            lines = [self.totals + ((column + n).min(depth - 1) * self.width + row) for n in range(f.lanes)]
            square = [line.load(f.lanes) * (self.scores + row).load(f.lanes) for line in lines]
            unusual.set(unusual.get() + zero_if_finite(square))
            write_square(
                f, transposed(square), self._lines("result", row, column), self.rows - row, depth - column
            )
        f.decline_if(unusual.get().compare("!=", 0).any())
