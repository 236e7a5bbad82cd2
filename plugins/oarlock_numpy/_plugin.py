"""Registers the "cpu" device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock import hookimpl
from oarlock_numpy._kernels import array_kernels

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_hookspecs import Array, Backend

_CANNOT_WARN = {"broadcast_to", "copy", "reshape", "slice", "split", "transpose", "where"}


class NumpyBackend:
    name = "numpy"
    device = "cpu"

    def __init__(self) -> None:
        # Overflow and 0/0 give inf and NaN without a warning, as on every other device.
        self.kernels = {
            name: kernel if name in _CANNOT_WARN else np.errstate(all="ignore")(kernel)
            for name, kernel in array_kernels(np).items()
        }

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return array

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)


@hookimpl
def oarlock_backends() -> list[Backend]:
    return [NumpyBackend()]
