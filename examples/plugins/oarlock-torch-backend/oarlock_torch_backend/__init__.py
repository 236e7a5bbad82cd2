"""Offers the device "torch".

oarlock imports every installed plugin, and lists their backends, in programs that only use "cpu" too. So the
modules that import PyTorch are left until the backend has work to do.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from oarlock import hookimpl

if TYPE_CHECKING:
    from collections.abc import Mapping

    from numpy.typing import NDArray
    from torch import Tensor

    from oarlock_hookspecs import Backend, Kernel

__all__ = ["TorchBackend"]


class TorchBackend:
    """The `oarlock_hookspecs.Backend` whose arrays are PyTorch tensors on the CPU."""

    name = "torch"
    device = "torch"

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        from oarlock_torch_backend._kernels import KERNELS

        return KERNELS

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        from oarlock_torch_backend._conversion import from_numpy

        return from_numpy(array)

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        from oarlock_torch_backend._conversion import to_numpy

        return to_numpy(array)


@hookimpl
def oarlock_unavailable() -> str | None:
    return None if importlib.util.find_spec("torch") else "PyTorch is not installed; run `pip install torch`"


@hookimpl
def oarlock_backends(device: str | None) -> list[Backend]:
    if device not in (None, TorchBackend.device):
        return []
    problem = oarlock_unavailable()
    if problem and device:
        raise RuntimeError(f"cannot use the device {device!r}: {problem}")
    return [] if problem else [TorchBackend()]
