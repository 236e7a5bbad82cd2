"""Devices: a backend, with the kernels and the plan compiler that other plugins add to it."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING

import attrs
import numpy as np

from oarlock._kernel.base.lru import LRU
from oarlock._kernel.base.state import current_device, overriding, process, thread
from oarlock._kernel.plugins.manager import get_plugin_manager, table
from oarlock._kernel.plugins.offers import absent_plugins_hint, offers

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable
    from contextlib import AbstractContextManager

    from oarlock._kernel.ir.graph import Call
    from oarlock._kernel.ir.op import Op
    from oarlock_hookspecs import Backend, Kernel, PlanCompiler

BUILT_IN: dict[str, Op] = {}
"""oarlock's own ops by name. Each is added where it is defined."""


class _Kernels(dict[str, "Kernel"]):
    backend: str

    def __missing__(self, op_name: str) -> Kernel:
        raise NotImplementedError(
            f"the {self.backend} backend has no kernel for {op_name!r}; "
            "add one with the oarlock_kernels hook, or give the op a decomposition"
        )


class Device:
    """The tables that ops on one device run from."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        added = offers("oarlock_kernels", backend=backend)
        self.kernels = _Kernels({"oarlock.sizes": self._sizes, **backend.kernels, **added})
        self.kernels.backend = backend.name
        self.added = frozenset(added)
        if unknown := self.added.difference(backend.kernels):
            _warn_of_misspelt(unknown, backend)
        self.calls: LRU[Hashable, Call] = LRU(4096)  # the eager ones that have been checked

    def _sizes(self, counts: object) -> list[object]:
        """They are read on the host whatever the device, so no backend needs a kernel for them."""
        empties = (np.empty((max(count, 0), 0), bool) for count in self.backend.to_numpy(counts))
        return list(map(self.backend.from_numpy, empties))

    @functools.cached_property
    def compiler(self) -> PlanCompiler | None:
        found: PlanCompiler | None = get_plugin_manager().hook.oarlock_plan_compiler(backend=self.backend)
        return found


def _warn_of_misspelt(names: Iterable[str], backend: Backend) -> None:
    """An op need not be declared to have a kernel, so only a near miss is suspect."""
    import difflib

    for name in sorted(set(names) - BUILT_IN.keys() - offers("oarlock_ops").keys()):
        for meant in difflib.get_close_matches(name, BUILT_IN, n=1, cutoff=0.85):
            warnings.warn(
                f"a plugin gives {backend.name} a kernel for {name!r}, which is no op; call it {meant!r}, or "
                "declare the op with oarlock_ops",
                RuntimeWarning,
                stacklevel=2,
            )


def open_device(name: str) -> Device:
    """The device called `name`, assembled on first use."""
    try:
        device: Device = process.tables["device", name]
    except KeyError:
        device = table(("device", name), lambda: _assemble(name))
    return device


def _assemble(name: str) -> Device:
    offered = _backends(name)
    if name in offered:
        process.has_other_devices |= name != "cpu"
        return Device(offered[name])
    for backend in offered.values():
        if name in getattr(backend, "aliases", ()):
            return open_device(backend.device)
    hint = absent_plugins_hint("oarlock_backends")
    if not (names := list(_backends(None))):
        raise RuntimeError(
            "no backend is registered, and oarlock's core computes nothing itself. Enable or install a "
            f"plugin that provides one; `oarlock plugins` lists them.{hint}"
        )
    raise ValueError(f"there is no device {name!r}; choose from {names}.{hint}")


def _backends(wanted: str | None) -> dict[str, Backend]:
    return offers("oarlock_backends", device=wanted)


def mixed_devices(what: str, first: str, second: str) -> ValueError:
    return ValueError(
        f"{what} got tensors on {first} and {second}; put them on one device with .to(). New ones are made "
        f"on {current_device()}, which set_device changes"
    )


@attrs.frozen(eq=False)
class Place:
    """Where a tensor lives."""

    device: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and other.device == self.device

    def __hash__(self) -> int:
        return hash(self.device)

    def __str__(self) -> str:
        return f"Place({self.device})"

    def is_cpu_place(self) -> bool:
        return self.device == "cpu"

    def is_gpu_place(self) -> bool:
        return self.device.startswith("gpu")

    def gpu_device_id(self) -> int:
        if not self.is_gpu_place():
            raise ValueError(f"{self} is not a GPU")
        return int(device_name(self).partition(":")[2] or 0)


def device_name(place: Place | str | None) -> str:
    """The one name that `place`, or the current device, goes by."""
    if place is None:
        return current_device()
    if not isinstance(place, Place | str):
        raise TypeError(f"a place is a Place or a device name such as 'cpu', not {place!r}")
    return open_device(place if isinstance(place, str) else place.device).backend.device


def set_device(device: Place | str) -> Place:
    """Choose where new tensors are made."""
    name = device_name(device)
    (process if thread.device is None else thread).device = name  # inside `device_guard`, until that ends
    return Place(name)


def get_device() -> str:
    """The name of the device where new tensors are made."""
    return current_device()


def device_guard(device: Place | str) -> AbstractContextManager[None]:
    """Make this thread's new tensors on `device`, for a block."""
    return overriding(thread, device=device_name(device))


def get_available_device() -> list[str]:
    """The names of all devices that can be used here."""
    return list(_backends(None))


def synchronize(device: Place | str | None = None) -> None:
    """Wait until a device has done the work that was queued. Only timing needs this."""
    if wait := getattr(open_device(device_name(device)).backend, "synchronize", None):
        wait()
