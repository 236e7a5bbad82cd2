"""Giving every rank one rank's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock import Tensor
from oarlock.extension import eager_mode, plugin_state, plugin_state_restorers
from oarlock_mpi._world import world

if TYPE_CHECKING:
    from numpy.typing import NDArray

Packed = tuple["NDArray[Any]", dict[str, "NDArray[Any]"]]
"""A tensor's values, and what plugins keep for it."""


def packed(tensor: Tensor) -> Packed:
    entries = plugin_state(tensor) if isinstance(tensor, oarlock.Parameter) else {}
    return tensor.numpy(), {name: entry.numpy() for name, entry in entries.items()}


def unpack_into(tensor: Tensor, values: Packed) -> None:
    restorers = plugin_state_restorers(tensor, values[1]) if isinstance(tensor, oarlock.Parameter) else []
    tensor.set_value(values[0])
    for restore in restorers:
        restore()


def from_root(value: Any, root: int) -> Any:
    from mpi4py.util import pkl5  # which sends arrays of any size without copying them

    return pkl5.Intracomm(world().comm).bcast(value, root)


def share_tensors(tensors: Mapping[str, Tensor], root: int) -> None:
    """One at a time, so that the memory needed is that of the largest."""
    is_root = world().rank == root
    with eager_mode():
        for name in from_root(list(tensors), root):
            values = from_root(packed(tensors[name]) if is_root else None, root)
            if not is_root and name in tensors:
                unpack_into(tensors[name], values)
