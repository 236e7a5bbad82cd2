"""A step, and what it may ask for while it turns itself into launches."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs

from oarlock_native._lowering.formulas import Formulas, Int, later, prod
from oarlock_native._runtime.memory import CACHE_LINE, round_up

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from oarlock.extension.devices import Group, Storage
    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._codegen.targets import Target

_WORK_IN_A_TASK = 1 << 14  # in cycles, roughly; less than this is not worth handing to another thread
_TASKS_FOR_A_THREAD = 4  # so that a slow or late thread delays the rest by little


class Temporary(NamedTuple):
    """Memory that lasts for one step."""

    offset: Int
    size: Int


@attrs.define
class Lowering:
    """It depends on the weights in `state`, which decide the kernels, and on no size."""

    target: Target
    threads: int
    state: Mapping[Value, Storage]
    only_packed: Collection[Value]  # the weights that no step reads as they are stored
    formulas: Formulas = attrs.field(factory=Formulas)
    temporary_bytes: Int = 0  # of the present step
    work: Int = 0  # likewise, in cycles
    work_in_a_task: int = _WORK_IN_A_TASK

    def shape(self, shape: Shape) -> tuple[Int, ...]:
        return tuple(map(self.formulas.of, shape))

    def bytes_of(self, value: Value) -> Int:
        return prod(self.shape(value.spec.shape)) * value.spec.dtype.itemsize

    def attributes(self, node: Node) -> dict[str, Any]:
        return {
            name: self.shape(item) if isinstance(item, tuple) else self.formulas.of(item)
            for name, item in node.attributes.items()
        }

    def temporary(self, size: Int) -> Temporary:
        offset = self.temporary_bytes
        self.temporary_bytes += later(round_up, size, CACHE_LINE)
        return Temporary(offset, size)

    def tasks(self, work: Int, units: Int) -> Int:
        """Into how many tasks to cut `units` that take about `work` cycles in all. None if there are none."""
        self.work += work
        return later(_tasks, work, units, self.threads, self.work_in_a_task)


def _tasks(work: float, units: int, threads: int, work_in_a_task: int) -> int:
    wanted = min(int(work / work_in_a_task), threads * _TASKS_FOR_A_THREAD) if threads > 1 else 1
    if wanted > threads:
        wanted -= wanted % threads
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

    def weights(self) -> Collection[Value]:
        """The variables whose values decide its kernel, or that it packs once if they are constant."""
        return ()

    @abc.abstractmethod
    def launches(self, lowering: Lowering) -> list[Launch]: ...

    def may_overwrite(self) -> tuple[Value, Value] | None:
        """A result, and an input whose memory it can take if nothing needs that afterwards."""
        return None

    def finishes_rows_of(self, value: Value) -> bool:
        """Whether it can hand on that result row by row, along its last axis."""
        return False

    def launches_then(self, lowering: Lowering, then: Launch | None) -> tuple[list[Launch], Int]:
        """Its launches, and whether they call `then(top, bottom)` for the rows that they finish."""
        return self.launches(lowering), 0
