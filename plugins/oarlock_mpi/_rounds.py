"""One step's all-reduce, in rounds that can begin before the backward pass has ended.

A round starts with a small all-reduce, the header. In it each rank names the call that it is at, and the
gradients that it has offered so far. The ranks then sum those that no rank has yet to offer. A rank offers
gradients by the bucket, in the order of its hooks, so what a round sums never depends on timing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_mpi._buckets import Gradient, Member, Summing

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_mpi._waiting import Background

IN_BACKWARD, AFTER_BACKWARD = 0, 1  # any other number is a call at which the rank does not train
_DENSE, _SPARSE, _NEW, _AWAITED = 1, 2, 4, 8


class Header(NamedTuple):
    """The bitwise or of what the ranks say."""

    weights: NDArray[Any]  # by rank
    calls: NDArray[Any]  # by rank
    pruned: NDArray[Any]  # by group
    flags: NDArray[Any]  # by member

    @property
    def trains(self) -> NDArray[Any]:
        return self.calls <= AFTER_BACKWARD

    @property
    def is_last(self) -> bool:
        return IN_BACKWARD not in self.calls

    def share_of(self, rank: int) -> float:
        return float(self.weights[rank] / self.weights.sum())

    def dense(self, members: Sequence[Member]) -> list[Member]:
        """Those with a dense gradient on some rank."""
        return [one for one in members if self.flags[one.number] & _DENSE]


class Rounds:
    def __init__(self, mpi: Any, comm: Any, background: Background, members: Sequence[Member]) -> None:
        self.sums: dict[int, Gradient] = {}  # by member, but for dense ones that have a route
        self._mpi, self._comm, self._background, self._members = mpi, comm, background, members
        self._own: dict[int, Gradient] = {}
        self._flags = np.full(len(members), _AWAITED, "uint8")
        self._unsummed = np.zeros(len(members), bool)
        self._weights = b""

    def offer(self, gradients: Mapping[int, Gradient | None]) -> None:
        """One that is offered again is summed again."""
        for number, grad in gradients.items():
            if grad is None:
                del self._own[number]
                self._flags[number] = _NEW
            else:
                self._own[number] = grad
                self._flags[number] = _NEW | (_DENSE if grad.ids is None else _SPARSE)

    def run(self, call: int, weight: float, pruned: Sequence[bool]) -> Header:
        """One round. A rank that does not train adds zeros."""
        trains = call <= AFTER_BACKWARD
        if call == AFTER_BACKWARD:
            self._flags &= 0xFF ^ _AWAITED
        header = self._exchange(call, weight if trains else 0, pruned, trains)
        if not header.trains.any():
            return header
        self._flags &= 0xFF ^ _NEW
        self._unsummed |= (header.flags & _NEW) != 0
        if self._weights not in (b"", header.weights.tobytes()):  # a rank has joined the step, or left it
            self._unsummed[:] = True
        self._weights = header.weights.tobytes()
        due = np.flatnonzero(self._unsummed & ((header.flags & _AWAITED) == 0)).tolist()
        self._unsummed[due] = False
        for number in due:
            self.sums.pop(number, None)

        members, own = [self._members[number] for number in due], self._own if trains else {}
        summing = Summing(self._mpi, self._comm, self._background.wait, own, header.share_of(self._comm.rank))
        self.sums |= summing.dense([one for one in header.dense(members) if one.route is None])
        for member in members:
            if header.flags[member.number] & (_DENSE | _SPARSE) == _SPARSE:
                self.sums[member.number] = summing.rows(member)
        return header

    def _exchange(self, call: int, weight: float, pruned: Sequence[bool], trains: bool) -> Header:
        rank, size = self._comm.rank, self._comm.size
        stops = np.cumsum([8 * size, size, len(pruned), len(self._members)])
        flat = np.zeros(stops[-1], "uint8")
        weights, *rest = np.split(flat, stops[:-1])
        header = Header(weights.view("float64"), *rest)
        header.weights[rank], header.calls[rank], header.pruned[:] = weight, call, pruned
        if trains:
            header.flags[:] = self._flags
        self._background.wait(self._comm.Iallreduce(self._mpi.IN_PLACE, flat, self._mpi.BOR), for_long=True)
        return header
