"""What happens when a fast path fails its check."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


class FallbackWarning(RuntimeWarning):
    """Compiled plans, graphs, sparse products or NCCL do not work here, so a slower path is taken."""


class Fallback:
    """One part of the plugin, which is given up for good at its first failure."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self.is_taken = False

    def take(self, reason: Exception | str) -> None:
        if isinstance(reason, MemoryError | FallbackWarning):  # which say nothing about this part
            raise reason
        if not self.is_taken:
            self.is_taken = True
            warnings.warn(f"{self._consequence}: {described(reason)}", FallbackWarning, stacklevel=2)


def described(reason: Exception | str) -> str:
    return str(reason) if isinstance(reason, str | CheckFailed) else f"{type(reason).__name__}: {reason}"


class CheckFailed(Exception):
    """A fast path gave other numbers than the plain one."""


def require_close(actual: NDArray[Any], expected: NDArray[Any], what: str, tolerance: float = 0.02) -> None:
    """By default loose enough for TF32 and bfloat16. What a wrong layout or launch does is far larger."""
    actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
    scale, error = np.abs(expected).max(), np.abs(actual - expected).max()
    if not error <= tolerance * scale:
        raise CheckFailed(
            f"{what} differs from the plain path's by {error:.3g}, in values of up to {scale:.3g}"
        )
