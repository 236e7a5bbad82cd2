"""Keeping ranks in step, on reduce and final hooks.

Every collective starts with a header (see `_rounds`), in which each rank names the call that it is at. A rank
that is at any call but a training step shadows the gradient all-reduces with zeros for as long as another
still trains, as in torch's `join`, and then takes that one's state. So neither uneven data nor mismatched
calls can deadlock.
"""

from __future__ import annotations

import abc
import functools
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock.autograd import register_backward_final_hook
from oarlock.extension.ops import is_float
from oarlock.extension.programs import is_symbolic
from oarlock.extension.training import is_row_sparse
from oarlock_mpi._buckets import Gradient, Member, find_route, sum_on_devices
from oarlock_mpi._rounds import AFTER_BACKWARD, IN_BACKWARD, Header, Rounds
from oarlock_mpi._waiting import Background

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock_mpi._world import World

_CALLS = ("DataParallel", "join", "barrier", "all_reduce", "all_gather", "broadcast", "exit")
_FIRST_CALL = AFTER_BACKWARD + 1
_BUCKETS = 8  # for a model; the last is summed after the backward pass, so it should be a small part


class Group(abc.ABC):
    """Parameters that all ranks have a copy of."""

    is_paused = False
    least_bucket_bytes: float = 1 << 20
    most_bucket_bytes: float = 25 << 20

    @abc.abstractmethod
    def share(self, root: int) -> None:
        """Give every rank the state that `root` has."""

    def was_pruned(self) -> bool:
        """Since the last `share`; each rank may have chosen other masks."""
        return False


class _Entry(NamedTuple):
    group: Group
    member: Member
    parameter: weakref.ref[Tensor]


class Reducer:
    def __init__(self, world: World) -> None:
        self.weight = 1.0  # of this rank's gradients in the mean
        self._world = world
        self._groups: list[Group] = []
        self._entries: list[_Entry] = []
        self._numbers: dict[tuple[int, Group], int] = {}  # of the entries, by a parameter's id
        self._handles: dict[Group, list[Any]] = {}
        self._comm, self._background = world.comm.Dup(), Background()
        self._has_threads = world.mpi.Query_thread() >= world.mpi.THREAD_MULTIPLE
        self._start_afresh()
        self._stale: set[Group] = set()  # those of which some rank has missed a step
        self._leader = 0  # a rank that has missed none
        self._is_broken = False

    def _start_afresh(self) -> None:
        members = [entry.member for entry in self._entries]
        self._rounds = Rounds(self._world.mpi, self._comm, self._background, members)
        self._offered: dict[int, Gradient] = {}
        self._ready: list[int] = []  # the entries whose hooks have fired since the last offer
        self._ready_bytes = 0
        self._is_training = False

    def add(self, group: Group, parameters: Sequence[Tensor]) -> None:
        """Every rank must add the same groups, in the same order."""
        self.rendezvous("DataParallel")
        self.require_same([str(one.spec) for one in parameters], "their models' parameters")
        if not self._has_threads:
            warnings.warn(
                "MPI was started without MPI_THREAD_MULTIPLE, so gradients are summed only after the "
                "backward pass; leave mpi4py's thread_level at its default",
                stacklevel=3,
            )
        total = sum(int(one.size) * one.dtype.itemsize for one in parameters)
        bucket_bytes = min(max(total / _BUCKETS, group.least_bucket_bytes), group.most_bucket_bytes)
        route = find_route(self._world, {one.place.device for one in parameters})
        self._groups.append(group)
        self._handles[group] = handles = []
        for parameter in (one for one in parameters if is_float(one.dtype)):
            frozen, parameter.stop_gradient = parameter.stop_gradient, False  # it may be thawed later
            handles.append(
                parameter.register_reduce_hook(functools.partial(self._reduce, id(parameter), group))
            )
            parameter.stop_gradient = frozen
            member = Member(len(self._entries), parameter.spec, bucket_bytes, route)
            self._entries.append(_Entry(group, member, weakref.ref(parameter)))
        self._renumber()

    def remove(self, group: Group) -> None:
        self.rendezvous("join")
        self._groups.remove(group)
        self._entries = [entry for entry in self._entries if entry.group is not group]
        for handle in self._handles.pop(group):
            handle.remove()
        self._renumber()

    def _renumber(self) -> None:
        self._entries = [
            _Entry(group, Member(at, *member[1:]), parameter)
            for at, (group, member, parameter) in enumerate(self._entries)
        ]
        self._numbers = {(id(one.parameter()), one.group): one.member.number for one in self._entries}
        self._start_afresh()

    def require_same(self, value: object, what: str) -> None:
        values = self._world.comm.allgather(value)
        if (other := next((rank for rank, one in enumerate(values) if one != values[0]), None)) is not None:
            raise ValueError(f"ranks 0 and {other} differ in {what}: {values[0]} and {values[other]}")

    def rendezvous(self, call: str) -> None:
        """Return when every rank is at `call`, all with the same state."""
        if self._is_broken and call == "exit":
            return
        if self._world.has_servers and call != "exit":
            raise RuntimeError(
                f"{call} needs every rank, and the servers are serving; use context.fleet.total among the "
                "workers, or call context.fleet.close() first"
            )
        self._require_in_step()
        self._background.finish()
        number = _FIRST_CALL + _CALLS.index(call)
        while (header := self._rounds.run(number, 0, [False] * len(self._groups))).trains.any():
            if header.is_last:
                self._end_step(header, {})
        self._start_afresh()  # if this is in a hook, the end of the backward pass offers everything again
        if len(set(header.calls)) > 1:
            self._is_broken = True
            if call != "exit":
                places = [f"{rank} at {_CALLS[one - _FIRST_CALL]}" for rank, one in enumerate(header.calls)]
                raise RuntimeError(
                    f"the ranks are at different calls ({', '.join(places)}); all must make each"
                )
        elif call != "exit":
            for group in (group for group in self._groups if group in self._stale):
                group.share(self._leader)
            self._stale.clear()

    def _require_in_step(self) -> None:
        if self._is_broken:
            raise RuntimeError("the ranks are out of step since an earlier error; the job must end")

    def _gradient(self, number: int) -> Tensor | None:
        group, _, reference = self._entries[number]
        grad = None if group.is_paused or (parameter := reference()) is None else parameter.grad
        return None if grad is None or is_symbolic(grad) else grad  # a symbolic one is another Program's

    def _changes(self, numbers: Iterable[int]) -> dict[int, Gradient | None]:
        """Those of these gradients that are not as they were last offered."""
        changes: dict[int, Gradient | None] = {}
        for number in numbers:
            grad, offered = self._gradient(number), self._offered.get(number)
            if grad is None and offered is not None:
                changes[number] = None
                del self._offered[number]
            elif grad is not None and (offered is None or not offered.is_of(grad)):
                changes[number] = self._offered[number] = Gradient.of(grad, self._entries[number].member)
        return changes

    def _reduce(self, key: int, group: Group) -> None:
        if group.is_paused:
            return
        self._require_in_step()
        self._is_training = True
        # Each time, since a backward pass that fails drops its final hooks. The next one continues the step.
        register_backward_final_hook(self._finish)
        member = self._entries[self._numbers[key, group]].member
        self._ready.append(member.number)
        if member.route is None and not is_row_sparse(self._gradient(member.number)):
            self._ready_bytes += member.size * member.spec.dtype.itemsize
        if self._ready_bytes >= member.bucket_bytes and self._has_threads:
            rounds, changes = self._rounds, self._changes(self._ready)
            self._ready, self._ready_bytes = [], 0
            self._background.start(functools.partial(rounds.offer, changes))
            self._background.start(
                functools.partial(rounds.run, IN_BACKWARD, self.weight, [False] * len(self._groups))
            )

    def _finish(self) -> None:
        if not self._is_training:
            return
        # Also those that a later hook has edited, and those that are left from passes under `no_sync`.
        changes = self._changes(range(len(self._entries)))
        self._background.finish()
        self._rounds.offer(changes)
        pruned = [group.was_pruned() for group in self._groups]
        while not (header := self._rounds.run(AFTER_BACKWARD, self.weight, pruned)).is_last:
            pass
        living = ((one.member.number, one.parameter()) for one in self._entries)
        self._end_step(header, {number: one for number, one in living if one is not None})

    def _end_step(self, header: Header, parameters: Mapping[int, Tensor]) -> None:
        """Leave the means in the `.grad` of `parameters`, which a rank that does not train has none of."""
        sums = self._rounds.sums
        self._start_afresh()
        routed = header.dense([one.member for one in self._entries if one.member.route is not None])
        sum_on_devices(routed, parameters, header.share_of(self._world.rank))
        for number in sums.keys() & parameters.keys():
            parameters[number].grad = sums[number].for_parameter(parameters[number])
        self._leader = int(header.trains.argmax())
        if not header.trains.all():
            self._stale.update(
                self._entries[number].group for number in [*sums, *(one.number for one in routed)]
            )
        for index in np.flatnonzero(header.pruned):
            self._groups[index].share(self._leader)
