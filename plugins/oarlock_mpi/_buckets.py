"""One step's all-reduce: dense gradients in buckets, and row-sparse ones as their rows."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import oarlock
from oarlock.autograd import RowSparseTensor
from oarlock.extension import Spec, is_row_sparse
from oarlock_mpi._waiting import finish

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock_mpi._world import World


class Member(NamedTuple):
    """A parameter that has a gradient on some rank."""

    key: int
    spec: Spec
    bucket_bytes: float
    parameter: Tensor | None  # `None` on a rank that only keeps the others company

    @property
    def size(self) -> int:
        return math.prod(map(int, self.spec.shape))

    @property
    def summed_as(self) -> str:
        return "float64" if self.spec.dtype.itemsize == 8 else "float32"

    @property
    def grad(self) -> Tensor | None:
        return None if self.parameter is None else self.parameter.grad


class Reduction:
    """Every rank starts the same buckets in the same order, whatever order its hooks fire in."""

    def __init__(self, world: World, dense: Sequence[Member], sparse: Sequence[Member], share: float) -> None:
        self._world, self._sparse, self._share = world, sparse, share
        self._waiting: deque[list[Member]] = deque()
        self._started: list[tuple[list[Member], NDArray[Any], Any]] = []
        self.ready: set[int] = set()
        filled = 0
        for member in reversed(dense):  # as a backward pass reaches them
            last = self._waiting[-1][0] if self._waiting else None
            if last is None or last.summed_as != member.summed_as or filled >= member.bucket_bytes:
                self._waiting.append([])
                filled = 0
            self._waiting[-1].append(member)
            filled += member.size * member.spec.dtype.itemsize

    def note_ready(self, key: int) -> None:
        self.ready.add(key)
        while self._waiting and all(member.key in self.ready for member in self._waiting[0]):
            self._start(self._waiting.popleft())

    def _start(self, bucket: list[Member]) -> None:
        flat, start = np.zeros(sum(member.size for member in bucket), bucket[0].summed_as), 0
        for member in bucket:
            if (grad := member.grad) is not None:
                flat[start : start + member.size] = grad.numpy().ravel()
            start += member.size
        flat *= self._share
        self._started.append((bucket, flat, self._world.comm.Iallreduce(self._world.mpi.IN_PLACE, flat)))

    def finish(self) -> None:
        """Start what waits for parameters that this rank did not use, and leave the means in `.grad`."""
        while self._waiting:
            self._start(self._waiting.popleft())
        for member in self._sparse:
            self._gather_rows(member)
        for bucket, flat, request in self._started:
            finish(request)
            parts = np.split(flat, np.cumsum([member.size for member in bucket]))
            for member, part in zip(bucket, parts, strict=False):
                if (parameter := member.parameter) is not None:
                    parameter.grad = oarlock.to_tensor(part.reshape(parameter.shape), parameter.dtype)

    def _gather_rows(self, member: Member) -> None:
        comm, grad, row_shape = self._world.comm, member.grad, list(map(int, member.spec.shape[1:]))
        ids, values = np.zeros(0, "int64"), np.zeros(0, member.summed_as)
        if is_row_sparse(grad):
            ids, values = grad.indices().numpy(), grad.values().numpy().astype(member.summed_as) * self._share
        elif grad is not None:  # a later reduce hook has made it dense
            ids, values = np.arange(len(grad)), grad.numpy().astype(member.summed_as) * self._share
        counts, own = np.empty(comm.size, "int64"), np.array([len(ids)], "int64")
        finish(comm.Iallgather(own, counts))
        all_ids, all_values = (
            np.empty(counts.sum(), "int64"),
            np.empty([counts.sum(), *row_shape], values.dtype),
        )
        finish(comm.Iallgatherv(ids, (all_ids, counts)))
        finish(comm.Iallgatherv(values, (all_values, counts * math.prod(row_shape))))
        if (parameter := member.parameter) is not None:
            rows = oarlock.to_tensor(all_values, parameter.dtype)
            parameter.grad = RowSparseTensor(oarlock.to_tensor(all_ids), rows, parameter.shape)
