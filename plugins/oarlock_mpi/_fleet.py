"""What both fleets share: launching, aborting on an error, and the all-reduce among workers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from oarlock_mpi._waiting import poll_until
from oarlock_mpi._world import world
from oarlock_runner import Context, Fleet

if TYPE_CHECKING:
    from numpy.typing import NDArray

Result = TypeVar("Result")


class MpiFleet(Fleet):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.world = world()
        self.rank, self.workers = self.world.rank, self.world.size
        self.among_workers = self.world.comm

    @classmethod
    def launch(cls, work: Callable[[], Result], workers: int, servers: int) -> Result:
        from oarlock_mpi._launching import launch

        return launch(work, workers, servers)

    @classmethod
    @contextlib.contextmanager
    def job(cls) -> Iterator[int]:
        try:
            yield world().rank
        except BaseException:
            world().fail()
            raise

    def require_same_run(self, describe: Callable[[], Mapping[str, object]], folders: Sequence[Path]) -> None:
        if (reducer := self.world.reducer) is None:
            return
        reducer.rendezvous("barrier")
        comm = self.world.comm
        hosts = comm.allgather(self.world.mpi.Get_processor_name())
        neighbours = comm.Split_type(self.world.mpi.COMM_TYPE_SHARED)
        is_one_host = neighbours.size == comm.size
        neighbours.Free()
        if is_one_host:
            return
        names = [f"rank {rank} on {host}" for rank, host in enumerate(hosts)]
        own = {**describe(), "the folders to save to": list(map(str, folders))}
        reducer.rendezvous("barrier")  # which does not spin, since a digest of the data can take long
        first, *others = comm.allgather(own)
        for name, other in zip(names[1:], others, strict=True):
            for key in (key for key in first | other if first.get(key) != other.get(key)):
                raise ValueError(
                    f"{names[0]} and {name} differ in {key}: {first.get(key)} and {other.get(key)}; give "
                    "every host the same config, code and data files"
                )
        for folder in folders:
            marker = folder / comm.bcast(f".unfinished-{os.urandom(6).hex()}")
            if comm.rank == 0:
                marker.mkdir()
            comm.barrier()
            sees = comm.allgather(marker.exists())
            if comm.rank == 0:
                marker.rmdir()
            comm.barrier()
            if not all(sees):
                raise OSError(
                    f"{names[sees.index(False)]} does not see the folder {folder} that {names[0]} saves to; "
                    "choose one on a file system that all hosts share, such as NFS"
                )

    def total(self, values: NDArray[Any]) -> NDArray[Any]:
        sums = np.array(values)
        if self.workers > 1:
            poll_until(self.among_workers.Iallreduce(self.world.mpi.IN_PLACE, sums).Test)
        return sums

    def barrier(self) -> None:
        self.total(np.zeros(1))
