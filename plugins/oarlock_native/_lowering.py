"""What a step may ask for while it turns itself into launches, for one set of sizes and weights."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import attrs

from oarlock.extension import resolve
from oarlock_native._memory import CACHE_LINE, round_up

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension import Group, Node, Shape, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._machine import Target

_WORK_IN_A_TASK = 1 << 14  # in cycles, roughly; less than this is not worth handing to another thread
_TASKS_FOR_A_THREAD = 4  # so that a slow or late thread delays the rest by little


class Temporary(NamedTuple):
    """Memory that lasts for one step."""

    offset: int
    size: int


@attrs.define
class Lowering:
    target: Target
    threads: int
    sizes: Mapping[str, int]
    state: Mapping[Value, Storage]
    temporary_bytes: int = 0
    work: float = 0  # of all the tasks so far
    is_trial: bool = False  # the launches will only be timed, so their buffers need no values

    def shape(self, shape: Shape) -> tuple[int, ...]:
        resolved: tuple[int, ...] = resolve(shape, self.sizes)
        return resolved

    def temporary(self, size: int) -> Temporary:
        offset = self.temporary_bytes
        self.temporary_bytes += round_up(size, CACHE_LINE)
        return Temporary(offset, size)

    def tasks(self, work: float, units: int) -> int:
        """Into how many tasks to cut `units` that take about `work` cycles in all."""
        self.work += work
        wanted = (
            min(int(work / _WORK_IN_A_TASK), self.threads * _TASKS_FOR_A_THREAD) if self.threads > 1 else 1
        )
        if wanted > self.threads:
            wanted -= wanted % self.threads
        return min(max(wanted, 1), units)


class Step(abc.ABC):
    """A group of nodes that the kernels can run. One that assigns declines only what is an error."""

    kind: ClassVar[str]

    def __init__(self, group: Group, mutable: frozenset[Value]) -> None:
        self.group, self.node, self.mutable = group, group.nodes[0], mutable

    @staticmethod
    @abc.abstractmethod
    def supports(node: Node) -> bool: ...

    def label(self, state: Mapping[Value, Storage]) -> str:
        """The kernel's name in a printed plan."""
        return self.kind

    @abc.abstractmethod
    def launches(self, lowering: Lowering) -> list[Launch]: ...
