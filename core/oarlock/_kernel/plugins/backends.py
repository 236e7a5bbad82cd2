"""Devices: a backend, with the kernels and the plan compiler that other plugins add to it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import attrs

from oarlock._kernel.plugins.manager import get_plugin_manager, table
from oarlock._kernel.plugins.offers import absent_plugins_hint, merge_offers
from oarlock._kernel.state import process

if TYPE_CHECKING:
    from collections.abc import Hashable

    from oarlock._kernel.shapes import Spec
    from oarlock_hookspecs import Backend, Kernel, PlanCompiler


class Device:
    """The tables that ops on one device run from."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        added = merge_offers("oarlock_kernels", "kernel", backend=backend)
        self.kernels: dict[str, Kernel] = {**backend.kernels, **added}
        self.added = frozenset(added)
        # What eager ops have settled: each call's kernel and result specs, and the plans of large ones.
        self.calls: dict[Hashable, tuple[Kernel | None, Spec | list[Spec]]] = {}
        self.plans: dict[Hashable, Any] = {}

    def forget_calls(self) -> None:
        self.calls.clear()
        self.plans.clear()

    @functools.cached_property
    def compiler(self) -> PlanCompiler | None:
        found: PlanCompiler | None = get_plugin_manager().hook.oarlock_plan_compiler(backend=self.backend)
        return found

    def missing_kernel(self, op_name: str) -> NotImplementedError:
        return NotImplementedError(
            f"the {self.backend.name} backend has no kernel for {op_name!r}; "
            "add one with the oarlock_kernels hook, or give the op a decomposition"
        )


def open_device(name: str) -> Device:
    """The device called `name`, assembled on first use."""
    try:
        device: Device = process.tables["device", name]
    except KeyError:
        device = table(("device", name), lambda: Device(_find_backend(name)))
    return device


def _find_backend(name: str) -> Backend:
    backends: dict[str, Backend] = merge_offers("oarlock_backends", "device", named_by="device")
    if not backends:
        raise RuntimeError(
            "no backend is registered, and oarlock's core computes nothing itself. Enable or install a "
            f"plugin that provides one; `oarlock plugins` lists them.{absent_plugins_hint()}"
        )
    if name not in backends:
        raise ValueError(f"there is no device {name!r}; choose from {list(backends)}.{absent_plugins_hint()}")
    return backends[name]


@attrs.frozen
class Place:
    """Where a tensor lives."""

    device: str

    def __str__(self) -> str:
        return f"Place({self.device})"

    def is_cpu_place(self) -> bool:
        return self.device == "cpu"

    def is_gpu_place(self) -> bool:
        return self.device.startswith("gpu")


class CPUPlace(Place):
    """The host's processor."""

    def __init__(self) -> None:
        super().__init__("cpu")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and other.device == self.device

    __hash__ = Place.__hash__


def device_name(place: Place | str | None) -> str:
    """The name of `place`, or of the current device."""
    if place is None:
        return process.device
    if not isinstance(place, Place | str):
        raise TypeError(f"a place is a Place or a device name such as 'cpu', not {place!r}")
    return place if isinstance(place, str) else place.device


def set_device(device: Place | str) -> Place:
    """Choose where new tensors are made."""
    name = device_name(device)
    open_device(name)
    process.device = name
    return Place(name)


def get_device() -> str:
    """The name of the device where new tensors are made."""
    return process.device


def is_compiled_with_cuda() -> bool:
    """Whether a plugin offers the device "gpu"."""
    return "gpu" in merge_offers("oarlock_backends", "device", named_by="device")


def cpu_places(device_count: int | None = None) -> list[Place]:
    """A list of the one CPU place, whose plans use all cores."""
    if device_count not in (None, 1):
        raise ValueError(f"device_count={device_count!r} is not supported; set OARLOCK_NUM_THREADS instead")
    return [CPUPlace()]
