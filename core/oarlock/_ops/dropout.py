"""Dropout, whose mask is never drawn or stored, but computed wherever it is needed.

Each row and each column draws one 32-bit word, and an element's number is a hash of its two words. That makes
dropout an elementwise op on broadcast operands, which fuses and changes layout like any other. All of it is
integer arithmetic, so every backend gives the same bits.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock._kernel.base.dtypes import int32, int64
from oarlock._kernel.base.randomness import next_seed
from oarlock._kernel.base.shapes import Shape, Spec, as_shape, require_sizes
from oarlock._kernel.ir.op import Op, built_in
from oarlock._ops.creation import to_tensor
from oarlock._ops.elementwise import define, same_type, where

if TYPE_CHECKING:
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor
    from oarlock_hookspecs import Array

_WORD, _HALF_WORD = 2**32, 2**16


def _split_mix(x: int) -> int:
    """SplitMix64's step (Steele, Lea and Flood, 2014)."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def words_key(seed: int) -> tuple[int, int]:
    """The two 32-bit keys of `oarlock.random_words`, for a kernel's 128-bit `seed`."""
    return divmod(_split_mix(_split_mix(seed >> 64) + seed % 2**64), _WORD)


@functools.cache
def _finalizer(xp: Any) -> list[tuple[Any, Any]]:
    """Its shifts and factors. NumPy is twice as quick with arrays for operands as with numbers."""
    number = functools.partial(np.array, dtype="uint32") if xp is np else np.uint32
    return [
        (number(shift), number(factor)) for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
    ]


def random_words(xp: Any, *, shape: tuple[int, ...], seed: int) -> Array:
    """The kernel of `oarlock.random_words`, for a module with NumPy's interface.

    Each key is added to the count, which then goes through MurmurHash3's finalizer. No two words are equal.
    """
    words = xp.arange(math.prod(shape), dtype="uint32")
    *rounds, (last_shift, _) = _finalizer(xp)
    for key in words_key(seed):
        words += np.uint32(key)
        for shift, factor in rounds:
            words ^= words >> shift
            words *= factor
        words ^= words >> last_shift
    return words.view("int32").reshape(shape)


def _draw_on_the_host(*, shape: tuple[int, ...], seed: int | None = None) -> Tensor:
    return to_tensor(random_words(np, shape=shape, seed=next_seed() if seed is None else seed))


RANDOM_WORDS = built_in(
    Op(
        "oarlock.random_words",
        lambda *, shape: Spec(require_sizes(as_shape(shape)), int32),
        traits={"random", "unrolled"},
        decomposition=_draw_on_the_host,
    )
)


def draw_words(shape: Shape) -> tuple[Tensor, Tensor]:
    """The words of the rows and of the columns, for a dropout mask of this shape."""
    return RANDOM_WORDS(shape=(*shape[:-1], 1) if shape else ()), RANDOM_WORDS(shape=shape[-1:])


def _infer_hash(rows: Spec, columns: Spec) -> Spec:
    if rows.dtype != int32:
        raise TypeError(f"random words are int32, not {rows.dtype}; draw them with oarlock.random_words")
    return same_type(rows, columns)


def _decompose_hash(rows: Tensor, columns: Tensor) -> Tensor:
    """In int64, where nothing overflows."""

    def signed(x: Tensor) -> Tensor:
        return (x + _WORD // 2) % _WORD - _WORD // 2

    def quadratic(x: Tensor) -> Tensor:
        return x * (x + x + 1) % _WORD

    x = quadratic(signed(rows.astype(int64) + columns.astype(int64)))
    return signed(quadratic(signed(x % _HALF_WORD * _HALF_WORD + x // _HALF_WORD))).astype(int32)


HASH_WORDS = define("oarlock.hash_words", _infer_hash, decomposition=_decompose_hash)
"""f(swap(f(rows + columns))) modulo 2³², where f(x) = x(2x + 1) is RC6's permutation, and `swap` exchanges a
word's halves. The result is uniform, since each step is one-to-one."""


def least_kept(p: float) -> int:
    """Dropout keeps the elements whose `oarlock.hash_words` is at least this."""
    return min(round(p * _WORD), _WORD - 1) - _WORD // 2


def _infer_dropout(x: Spec, rows: Spec, columns: Spec, *, p: float, scale: float) -> Spec:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout's p must be from 0 to 1, but it is {p}")
    return same_type(x, Spec(_infer_hash(rows, columns).shape, x.dtype))


def _decompose_dropout(x: Tensor, rows: Tensor, columns: Tensor, *, p: float, scale: float) -> Tensor:
    return where(HASH_WORDS(rows, columns) >= least_kept(p), x if scale == 1 else x * scale, 0)


def _dropout_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    return DROPOUT(grad, context.input(1), context.input(2), **context.attributes)


DROPOUT: Op = define(
    "oarlock.dropout",
    _infer_dropout,
    _dropout_gradient,
    None,
    None,
    selects=True,
    decomposition=_decompose_dropout,
)
"""`x * scale`, with zeros for a share `p` of the elements, which the words of `draw_words` choose."""
