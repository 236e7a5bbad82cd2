"""What a step may ask for while it turns itself into launches, for one set of sizes and weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import attrs

from oarlock.extension import resolve
from oarlock_native._memory import CACHE_LINE, round_up

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Mapping

    from numpy.typing import NDArray

    from oarlock.extension import Group, Shape, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._machine import Target

_WORK_IN_A_TASK = 1 << 14  # in cycles, roughly; less than this is not worth handing to another thread
_TASKS_FOR_A_THREAD = 4  # so that a slow or late thread delays the rest by little


class Temporary(NamedTuple):
    """Memory that lasts for one step."""

    offset: int


@attrs.define
class Lowering:
    target: Target
    threads: int
    sizes: Mapping[str, int]
    state: Mapping[Value, Storage]
    mutable: frozenset[Value]
    temporary_bytes: int = 0
    keeps_packings: bool = True

    def shape(self, shape: Shape) -> tuple[int, ...]:
        resolved: tuple[int, ...] = resolve(shape, self.sizes)
        return resolved

    def temporary(self, size: int) -> Temporary:
        offset = self.temporary_bytes
        self.temporary_bytes += round_up(size, CACHE_LINE)
        return Temporary(offset)

    def derived(self, weight: Storage, form: Hashable, build: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """A constant weight in some form, which lasts until its values change."""
        return weight.derived((self.target, form), build) if self.keeps_packings else build()

    def tasks(self, work: float, units: int) -> int:
        """Into how many tasks to cut `units` that take about `work` cycles in all."""
        wanted = (
            min(int(work / _WORK_IN_A_TASK), self.threads * _TASKS_FOR_A_THREAD) if self.threads > 1 else 1
        )
        if wanted > self.threads:
            wanted -= wanted % self.threads
        return min(max(wanted, 1), units)


class Step(Protocol):
    """A group of nodes that the kernels can run. Only a step of one node may decline its inputs."""

    @property
    def group(self) -> Group: ...

    def label(self, state: Mapping[Value, Storage]) -> str:
        """The kernel's name in a printed plan."""

    def launches(self, lowering: Lowering) -> list[Launch]: ...
