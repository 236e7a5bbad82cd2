"""Dropout and its random words."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from oarlock.extension.devices import least_kept, random_words

if TYPE_CHECKING:
    from oarlock_hookspecs import Array, Kernel


def _hash_words(rows: Array, columns: Array) -> Array:
    x = rows.view("uint32") + columns.view("uint32")
    x *= x + x + 1
    x = x << 16 | x >> 16
    x *= x + x + 1
    return x.view("int32")


def _dropout(x: Array, rows: Array, columns: Array, *, p: float, scale: float) -> Array:
    """Masks the bits, as the gradient of ReLU does."""
    scaled, kept = x if scale == 1 else x * scale, _hash_words(rows, columns) >= least_kept(p)
    return (scaled.view(f"i{x.dtype.itemsize}") * kept).view(x.dtype)


def dropout_kernels(xp: Any) -> dict[str, Kernel]:
    return {
        "oarlock.random_words": functools.partial(random_words, xp),
        "oarlock.hash_words": _hash_words,
        "oarlock.dropout": _dropout,
    }
