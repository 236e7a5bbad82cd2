"""The error function, which NumPy lacks: a table of exact values, and Taylor's series from the nearest."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock_hookspecs import Array, Kernel

_STEPS = 256  # entries for each unit of x
_AT_ONCE = 1 << 14  # on a CPU, so that the many passes over these elements stay in the cache
_LIMIT = 6  # beyond this it is ±1, in float64 too


def erf_kernel(xp: Any) -> Kernel:
    @functools.cache
    def table(dtype: Any) -> Array:
        return xp.array([math.erf(n / _STEPS) for n in range(-_LIMIT * _STEPS, _LIMIT * _STEPS + 1)], dtype)

    def erf(x: Array) -> Array:
        x = xp.clip(x, -_LIMIT, _LIMIT)
        entry = xp.rint(x * _STEPS)
        near = entry * (1 / _STEPS)
        offset = x - near
        # The n-th derivative of exp(-x²) is ±H_n(x) exp(-x²), with Hermite's polynomials H_n.
        hermite = [1, 2 * near]
        for n in range(1, 2 if x.dtype.itemsize == 4 else 5):
            hermite.append(2 * near * hermite[n] - 2 * n * hermite[n - 1])
        series = hermite[-1]
        for n in reversed(range(len(hermite) - 1)):
            series = hermite[n] - series * offset * (1 / (n + 2))
        positions = xp.fmax(entry + _LIMIT * _STEPS, 0).astype("int32")  # NaN comes through the series
        return (
            table(x.dtype).take(positions) + xp.exp(-near * near) * (2 / math.sqrt(math.pi)) * offset * series
        )

    def in_parts(x: Array) -> Array:
        if x.size <= _AT_ONCE:
            return erf(x)
        flat = x.reshape(-1)
        return xp.concatenate([erf(flat[at : at + _AT_ONCE]) for at in range(0, x.size, _AT_ONCE)]).reshape(
            x.shape
        )

    return in_parts if xp.__name__ == "numpy" else erf
