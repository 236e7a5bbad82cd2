"""Registers the "cpu" device."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock import hookimpl
from oarlock_numpy._kernels import array_kernels
from oarlock_numpy._small import small_kernels

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_hookspecs import Array, Backend, Kernel

_CANNOT_WARN = {"broadcast_to", "copy", "reshape", "slice", "split", "transpose", "where"}


# NumPy keeps its error state in a context variable. Entering a ready context costs a tenth of `np.errstate`.
_IGNORING_ERRORS = contextvars.Context()
_IGNORING_ERRORS.run(np.seterr, all="ignore")


def _without_fp_warnings(kernel: Kernel) -> Kernel:
    """Overflow and 0/0 give inf and NaN without a warning, as on every other device."""

    def quiet(*arrays: Any, **attributes: Any) -> Any:
        context = _IGNORING_ERRORS.copy()  # only one thread at a time may be inside a context
        return context.run(kernel, *arrays, **attributes) if attributes else context.run(kernel, *arrays)

    return quiet


def _first_occurrences(x: Array) -> Array:
    _, firsts, ranks = np.unique(x, return_index=True, return_inverse=True)
    return firsts.astype("int64", copy=False)[ranks]


class NumpyBackend:
    name = "numpy"
    device = "cpu"
    wrap = staticmethod(_without_fp_warnings)

    def __init__(self) -> None:
        general = array_kernels(np)
        self.bare_kernels = general | small_kernels(general)
        self.kernels = {
            name: kernel if name in _CANNOT_WARN else _without_fp_warnings(kernel)
            for name, kernel in self.bare_kernels.items()
        } | {"first_mentions": _first_occurrences}

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return array

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)


@hookimpl
def oarlock_backends() -> list[Backend]:
    return [NumpyBackend()]
