"""Attention and its gradients, for a strip of queries at a time, with the keys in the lanes.

A strip has the scores of all keys, so each softmax is the plain one, and the backward pass needs nothing from
the forward one. Operands are copied as float32 into the thread's part of `memory`, whatever their dtype and
head size. That part grows with the keys alone.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I32, Expr, first_lanes, lane_numbers
from oarlock_native._kernels.attention import AttentionForm, scale_of
from oarlock_native._kernels.maths import exp_of_negative, folded
from oarlock_native._kernels.random_words import hash_words

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock_native._codegen.expressions import Pointer

STRIP = 64


@kernel
def attention_in_strips(f: KernelBuilder, form: AttentionForm, drops: bool) -> None:
    """A unit is a strip. A thread keeps a group's keys and values for as long as its strips need them."""
    groups, members, queries, keys, _, value_depth = _sizes(f)
    work, strips = _Work(f, form, drops), (queries + (STRIP - 1)) // STRIP
    first, end = f.task_range(f.size("items") * groups * members * strips)
    with f.loop(first, end) as unit:
        head, top = unit // strips % (groups * members), unit % strips * STRIP
        item, group = unit // (groups * members * strips), head // members
        with f.when(unit.compare("==", first) | (unit % (members * strips) < 1)):
            work.move("k_columns", item, group, f.number(0), keys)
            work.move("v", item, group, f.number(0), keys)
        rows, seen = work.score(item, head, top)
        with f.loop(0, rows) as row:
            _Row(work, item, head, top, row, seen).weigh()
        work.multiply("result", "scores", "v", rows, value_depth, seen)
        work.move("result", item, head, top, rows)


def gradient_zeros(form: AttentionForm) -> list[str]:
    """The arguments with what each `where` of a gradient that was spelled out puts in."""
    of_masks = [f"zero{number}" for number, kind in enumerate(form.masks) if kind != "add"]
    return of_masks + ["zero_for_nan"] * form.replaces_nan


@kernel
def attention_gradients(f: KernelBuilder, form: AttentionForm, drops: bool) -> None:
    """A unit is a group, since all of its strips add to the gradients of its keys and values."""
    groups, members, queries, keys, depth, value_depth = _sizes(f)
    f.decline_if((queries < 1) | (members < 1))
    for name in gradient_zeros(form):
        f.decline_if(f.buffer(name).load().compare("!=", 0))
    work, strips = _Work(f, form, drops), (queries + (STRIP - 1)) // STRIP
    with f.loop(*f.task_range(f.size("items") * groups)) as unit:
        item, group = unit // groups, unit % groups
        for name in ("k_columns", "k", "v_columns"):
            work.move(name, item, group, f.number(0), keys)
        with f.loop(0, members * strips) as done:
            # The last strip first, since it sees every key, and so starts every sum.
            head, top = group * members + done // strips, (strips - 1 - done % strips) * STRIP
            rows, seen = work.score(item, head, top)
            work.move("grad", item, head, top, rows)
            work.multiply("score_grads", "grad", "v_columns", rows, seen, value_depth)
            with f.loop(0, rows) as row:
                _Row(work, item, head, top, row, seen).differentiate()
            work.multiply("v_grad", "scores", "grad", seen, value_depth, rows, onto=done)
            work.multiply("k_grad", "score_grads", "q", seen, depth, rows, onto=done)
            work.multiply("q_grad", "score_grads", "k", rows, depth, seen)
            work.move("q_grad", item, head, top, rows)
        for name in ("k_grad", "v_grad"):
            work.move(name, item, group, f.number(0), keys)


def _sizes(f: KernelBuilder) -> list[Expr]:
    sizes = f.sizes("groups members queries keys depth value_depth")
    f.decline_if(sizes[3].min(sizes[4]).min(sizes[5]) < 1)
    return sizes


class _Work:
    """A thread's matrices. Each has the arguments `NAME_start` and `NAME_pitch`, and most a `NAME` launch."""

    def __init__(self, f: KernelBuilder, form: AttentionForm, drops: bool) -> None:
        self.f, self.form, self.drops = f, form, drops
        self._memory = f.buffer("memory") + f.thread() * f.size("thread_floats")
        self._factors = f.stack_memory(2)
        self._factors.store(f.vector(1).lane(0))
        (self._factors + 1).store(scale_of(f, form).lane(0))

    def matrix(self, name: str) -> tuple[Pointer, Expr]:
        return self._memory + self.f.size(f"{name}_start"), self.f.size(f"{name}_pitch")

    def move(self, name: str, item: Expr, head: Expr, first: Expr, count: Expr) -> None:
        (copy, pitch), factor = self.matrix(name), self._factors + int(name in ("q", "q_grad"))
        self.f.delegate(name, item, head, first, count, copy.address(), pitch, factor.address())

    def multiply(self, c: str, a: str, b: str, m: Expr, n: Expr, k: Expr, onto: Expr | None = None) -> None:
        """C = A B. With `onto` it is Aᵀ B, which is added to C unless that number is 0."""
        (left, pitch), (right, b_pitch), (result, c_pitch) = map(self.matrix, (a, b, c))
        zero, one = self.f.number(0), self.f.number(1)
        strides, adds = ((pitch, one), zero) if onto is None else ((one, pitch), onto)
        operands = (left.address(), *strides, right.address(), b_pitch, result.address(), c_pitch)
        self.f.delegate("multiply", *operands, m, n, k, adds)

    def score(self, item: Expr, head: Expr, top: Expr) -> tuple[Expr, Expr]:
        """Computes a strip's scores, and returns how many rows it has and how many keys those can see."""
        queries, seen = self.f.sizes("queries keys")
        rows = (queries - top).min(STRIP)
        if self.form.causal:  # the last strip takes every key, so that a NaN among those is noticed
            seen = (top + STRIP < queries).select(seen.min(top + STRIP), seen)
        self.move("q", item, head, top, rows)
        self.multiply("scores", "q", "k_columns", rows, seen, self.f.size("depth"))
        return rows, seen


def _across(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    return folded(x, combine).shuffle([0] * x.value.type.count)


class _Row:
    """One query's scores, which become its weights in place."""

    def __init__(self, work: _Work, item: Expr, head: Expr, top: Expr, row: Expr, seen: Expr) -> None:
        self.f, self.work, self.row, self.seen = work.f, work, row, seen
        self.place, self.scores = (item, head, top + row), self._line("scores")
        self.masks = [self._own(f"mask{number}") for number in range(len(work.form.masks))]
        self.fills = {
            number: self.f.buffer(f"fill{number}").load()
            for number, kind in enumerate(work.form.masks)
            if kind != "add"
        }
        if work.drops:
            self.word, self.words = self._own("rows").of(I32).load(), self.f.buffer("columns", I32)
            self.least, self.upscale = self.f.size("least_kept").convert(I32), self.f.buffer("upscale").load()

    def _line(self, name: str) -> Pointer:
        start, pitch = self.work.matrix(name)
        return start + self.row * pitch

    def _own(self, name: str) -> Pointer:
        terms = [index * self.f.size(f"{name}_stride{axis}") for axis, index in enumerate(self.place)]
        return self.f.buffer(name) + (terms[0] + terms[1] + terms[2])

    def _dropped(self, values: Expr, key: Expr, count: Expr | None) -> Expr:
        if not self.work.drops:
            return values
        hashes = hash_words((self.words + key).load(self.f.lanes, count), self.word)
        return (hashes >= self.least).select(values * self.upscale, 0)

    def _is_filled(self, number: int, key: Expr, count: Expr | None) -> Expr:
        mask = (self.masks[number] + key).load(self.f.lanes, count)
        return mask.compare("==" if self.work.form.masks[number] == "keep" else "!=", 0)

    def _largest(self) -> Expr:
        """Of the scores, which it masks first."""
        f, form = self.f, self.work.form
        most = f.variable(f.vector(-math.inf))
        for key, count in f.vectors(0, self.seen, f.lanes):
            scores = (self.scores + key).load(f.lanes)
            for number, mask in enumerate(self.masks):
                if number in self.fills:
                    scores = self._is_filled(number, key, count).select(self.fills[number], scores)
                else:
                    scores += (mask + key).load(f.lanes, count)
            if form.causal:
                is_seen = lane_numbers(f.code, I32, f.lanes) <= (self.place[2] - key).convert(I32)
                scores = is_seen.select(scores, -math.inf)
            if count is not None:
                scores = first_lanes(count, f.lanes).select(scores, -math.inf)
            if self.masks or form.causal or count is not None:
                (self.scores + key).store(scores)
            most.set(most.get().max(scores))
        return _across(most.get(), Expr.max)

    def _exponentiate(self, also: Callable[[Expr, Expr, Expr | None], None] | None = None) -> Expr:
        """Returns what the powers must be multiplied by. `also` sees each vector of them."""
        f, largest, total = self.f, self._largest(), self.f.variable(self.f.vector(0))
        for key, count in f.vectors(0, self.seen, f.lanes):
            (self.scores + key).store(powers := exp_of_negative((self.scores + key).load(f.lanes) - largest))
            total.set(total.get() + powers)
            if also:
                also(powers, key, count)
        return f.vector(1) / _across(total.get(), operator.add)

    def weigh(self) -> None:
        f, inverse = self.f, self._exponentiate()
        for key, count in f.vectors(0, self.seen, f.lanes):
            (self.scores + key).store(self._dropped((self.scores + key).load(f.lanes) * inverse, key, count))

    def differentiate(self) -> None:
        """Also turns the weights' gradients into the scores': weight * (gradient - their weighted mean)."""
        f, grads, total = self.f, self._line("score_grads"), self.f.variable(self.f.vector(0))

        def add_up(powers: Expr, key: Expr, count: Expr | None) -> None:
            own = self._dropped((grads + key).load(f.lanes), key, count)
            if self.work.drops:
                (grads + key).store(own)
            total.set(powers.fma(own, total.get()))

        inverse = self._exponentiate(add_up)
        mean = _across(total.get(), operator.add) * inverse
        for key, count in f.vectors(0, self.seen, f.lanes):
            weights = (self.scores + key).load(f.lanes) * inverse
            own = weights * ((grads + key).load(f.lanes) - mean)
            for number in self.fills:
                own = self._is_filled(number, key, count).select(0, own)
            (grads + key).store(own)
            (self.scores + key).store(self._dropped(weights, key, count))
