"""Summing gradients over the ranks: dense ones in buckets, and row-sparse ones as their rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import oarlock
from oarlock.autograd import RowSparseTensor
from oarlock.extension.devices import host_array, storage_of
from oarlock.extension.ops import Spec, converting_inputs
from oarlock.extension.programs import eager_mode
from oarlock.extension.training import is_row_sparse

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock_hookspecs import Collective
    from oarlock_mpi._world import World


class Route(NamedTuple):
    """A plugin's way to sum gradients on a device."""

    device: str
    collective: Collective


def find_route(world: World, devices: Collection[str]) -> Route | None:
    """Every rank must ask. There is one only if each has its parameters on one device, of the same kind."""
    everyones = tuple(world.comm.allgather(tuple(sorted(devices))))
    kinds = {tuple(device.partition(":")[0] for device in own) for own in everyones}
    if len(kinds) > 1 or len(devices) != 1:
        return None
    if everyones not in world.routes:
        (device,), hook = devices, oarlock.get_plugin_manager().hook.oarlock_collective
        collective = hook(device=device, rank=world.rank, all_gather=world.comm.allgather)
        world.routes[everyones] = None if collective is None else Route(device, collective)
    return world.routes[everyones]


class Member(NamedTuple):
    """What every rank knows of a parameter."""

    number: int
    spec: Spec
    bucket_bytes: float
    route: Route | None  # `None` for MPI, on the host

    @property
    def shape(self) -> list[int]:
        return list(map(int, self.spec.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sum_dtype(self) -> str:
        return "float64" if self.spec.dtype.itemsize == 8 else "float32"


class Gradient(NamedTuple):
    """A gradient as another thread can read it."""

    ids: NDArray[Any] | None  # of a row-sparse one's rows
    values: NDArray[Any] | None  # `None` for one that stays on its device
    source: object = None  # what an edit of the tensor would replace

    @classmethod
    def of(cls, grad: Tensor, member: Member) -> Gradient:
        if is_row_sparse(grad):
            return cls(grad.indices().numpy(), grad.values().numpy(), _source(grad))
        return cls(None, None if member.route else host_array(grad), _source(grad))

    def is_of(self, grad: Tensor) -> bool:
        return self.source is _source(grad)

    def for_parameter(self, parameter: Tensor) -> Tensor:
        values = oarlock.to_tensor(self.values, parameter.dtype, parameter.place)
        if self.ids is None:
            return values
        return RowSparseTensor(oarlock.to_tensor(self.ids, place=parameter.place), values, parameter.shape)


def _source(grad: Tensor) -> object:
    """An edit makes a row-sparse tensor dense, and never overwrites an array that has been shared."""
    return grad if is_row_sparse(grad) else storage_of(grad).share()


def _buckets(members: Sequence[Member]) -> Iterator[list[Member]]:
    for kind in dict.fromkeys((one.sum_dtype, one.route) for one in members):
        bucket, filled = [], 0
        for member in (one for one in members if (one.sum_dtype, one.route) == kind):
            bucket.append(member)
            filled += member.size * member.spec.dtype.itemsize
            if filled >= member.bucket_bytes:
                yield bucket
                bucket, filled = [], 0
        if bucket:
            yield bucket


def _parts(flat: Any, bucket: Sequence[Member]) -> Iterator[tuple[Member, Any]]:
    stop = 0
    for member in bucket:
        stop += member.size
        yield member, flat[stop - member.size : stop].reshape(member.shape)


class Summing(NamedTuple):
    """Sums of each rank's gradients times its `share`. One that a rank lacks counts as zeros."""

    mpi: Any
    comm: Any
    wait: Callable[[Any], object]
    own: Mapping[int, Gradient]
    share: float

    def dense(self, members: Sequence[Member]) -> dict[int, Gradient]:
        sums, started = {}, []
        for bucket in _buckets(members):
            flat = np.empty(sum(member.size for member in bucket), bucket[0].sum_dtype)
            for member, part in _parts(flat, bucket):
                self._fill(part, self.own.get(member.number))
                sums[member.number] = Gradient(None, part)
            started.append(self.comm.Iallreduce(self.mpi.IN_PLACE, flat))
        for request in started:
            self.wait(request)
        return sums

    def _fill(self, part: NDArray[Any], grad: Gradient | None) -> None:
        if grad is None or grad.values is None:
            part[...] = 0
        elif grad.ids is None:
            np.multiply(grad.values, self.share, out=part, dtype=part.dtype)
        else:  # it is dense on another rank
            part[...] = 0
            np.add.at(part, grad.ids, grad.values.astype(part.dtype) * self.share)

    def rows(self, member: Member) -> Gradient:
        comm, grad, row_shape = self.comm, self.own.get(member.number), member.shape[1:]
        ids, values = np.zeros(0, "int64"), np.zeros(0, member.sum_dtype)
        if grad is not None and grad.values is not None:
            ids = np.ascontiguousarray(grad.ids, "int64")
            values = grad.values.astype(member.sum_dtype, order="C") * self.share
        counts, own = np.empty(comm.size, "int64"), np.array([len(ids)], "int64")
        self.wait(comm.Iallgather(own, counts))
        all_ids = np.empty(counts.sum(), "int64")
        all_values = np.empty([counts.sum(), *row_shape], values.dtype)
        self.wait(comm.Iallgatherv(ids, (all_ids, counts)))
        self.wait(comm.Iallgatherv(values, (all_values, counts * math.prod(row_shape))))
        return Gradient(all_ids, all_values)


def sum_on_devices(members: Sequence[Member], parameters: Mapping[int, Tensor], share: float) -> None:
    """The same for members that have a route. It leaves the sums in the `.grad` of `parameters`."""
    for bucket in _buckets(members):
        route = bucket[0].route
        assert route is not None
        with eager_mode(), oarlock.no_grad(), converting_inputs(None):
            own = [_flat_gradient(one, parameters.get(one.number), route.device) for one in bucket]
            for member, part in _parts(route.collective.sum(oarlock.concat(own) * share), bucket):
                if (parameter := parameters.get(member.number)) is not None:
                    parameter.grad = part.to(parameter.place, parameter.dtype).detach()


def _flat_gradient(member: Member, parameter: Tensor | None, device: str) -> Tensor:
    if parameter is None or (grad := parameter.grad) is None:
        return oarlock.to_tensor(0, member.sum_dtype, device).broadcast_to([member.size])
    dense = grad.to_dense() if is_row_sparse(grad) else grad
    return dense.to(device, member.sum_dtype).reshape([member.size])
