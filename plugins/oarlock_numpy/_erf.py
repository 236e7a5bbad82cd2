"""The error function, which NumPy lacks: a table of exact values, and Taylor's series from the nearest."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from oarlock_hookspecs import Array, Kernel

_STEPS = 256  # entries for each unit of x
_AT_ONCE = 1 << 14  # on a CPU, so that the many passes over these elements stay in the cache
_LIMIT = 6  # beyond this it is ±1, in float64 too


def erf_kernel(xp: Any) -> Kernel:
    @functools.cache
    def tables(dtype: Any) -> tuple[list[Array], ...]:
        """Of the powers of an offset in entries, the highest first. Negative x count from the end."""
        near = np.r_[0 : _LIMIT * _STEPS + 1, -_LIMIT * _STEPS : 0] / _STEPS
        slope = np.exp(-near * near) * (2 / math.sqrt(math.pi))
        # The n-th derivative of exp(-x²) is (-1)ⁿ H_n(x) exp(-x²), with Hermite's polynomials H_n.
        terms, before, hermite = [np.array([math.erf(one) for one in near])], 0 * near, 1 + 0 * near
        for n in range(3 if dtype.itemsize == 4 else 6):
            terms.append((-1) ** n * hermite * slope / math.factorial(n + 1) / _STEPS ** (n + 1))
            before, hermite = hermite, 2 * near * hermite - 2 * n * before
        numbers = [xp.array(number, dtype) for number in (_STEPS, -_LIMIT * _STEPS, _LIMIT * _STEPS)]
        return numbers, [xp.array(term, dtype) for term in reversed(terms)]

    def erf(x: Array) -> Array:
        (steps, first, last), (highest, *others) = tables(x.dtype)
        position = xp.maximum(xp.minimum(x * steps, last), first)
        entry = xp.rint(xp.fmax(position, first))  # NaN comes through the offset
        offset, entries = position - entry, entry.astype("int64")
        series = highest.take(entries)
        for term in others:
            series = series * offset + term.take(entries)
        return series

    def in_parts(x: Array) -> Array:
        if x.size <= _AT_ONCE:
            return erf(x)
        flat = x.reshape(-1)
        return xp.concatenate([erf(flat[at : at + _AT_ONCE]) for at in range(0, x.size, _AT_ONCE)]).reshape(
            x.shape
        )

    return in_parts if xp.__name__ == "numpy" else erf
