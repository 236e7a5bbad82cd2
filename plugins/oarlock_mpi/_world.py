"""This process's place in an MPI job. Without a launcher it is alone, and MPI is never started."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock_mpi._missing import INSTALL

if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import TracebackType

    from oarlock_mpi._buckets import Route
    from oarlock_mpi._reducer import Reducer

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_STEP_ID")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class World:
    def __init__(self) -> None:
        self.rank, self.size, self.has_failed = 0, 1, False
        self.has_servers = False  # which answer this worker's requests, and nothing else
        self.mpi: Any = None
        self.comm: Any = None
        self.reducer: Reducer | None = None
        self.routes: dict[object, Route | None] = {}  # by every rank's devices
        announced = next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)
        if announced != 1 and any(name in os.environ for name in _RANK_VARIABLES):
            self._join(announced)

    def _join(self, announced: int | None) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ImportError(
                f"this process is part of an MPI job, but MPI does not load ({error}); {INSTALL}"
            ) from None
        from oarlock_mpi._reducer import Reducer

        self.mpi, self.comm = MPI, MPI.COMM_WORLD.Dup()  # apart from the script's own messages
        self.rank, self.size = self.comm.rank, self.comm.size
        if announced not in (None, self.size):
            raise OSError(
                f"the launcher started {announced} processes, but MPI sees {self.size}, so each would train "
                "alone; use the mpiexec of the MPI that mpi4py loads, or srun --mpi=pmi2"
            )
        self.reducer, show = Reducer(self), sys.excepthook

        def show_and_fail(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            self.fail()
            show(kind, error, trace)

        sys.excepthook = show_and_fail
        atexit.register(self._leave, os.getpid())

    def fail(self) -> None:
        """End the whole job when this process ends. Otherwise it would wait for ranks that wait for it."""
        self.has_failed = True

    def _leave(self, pid: int) -> None:
        if os.getpid() != pid or self.mpi.Is_finalized() or self.reducer is None:
            return
        if not self.has_failed:
            self.reducer.rendezvous("exit")
            return
        print(f"Rank {self.rank} has failed, so the job ends.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        remove_shared_memory()
        self.mpi.COMM_WORLD.Abort(1)


def shared_memory_of(pid: int | str) -> set[Path]:
    """MPICH removes these files only when it is finalised."""
    with contextlib.suppress(OSError):
        mapped = Path(f"/proc/{pid}/maps").read_text()
        return set(map(Path, re.findall(r"/dev/shm/mpich_shm_\w+$", mapped, re.MULTILINE)))
    return set()


def remove_shared_memory(paths: Iterable[Path] | None = None) -> None:
    """For a job that ends abruptly; by default, this process's."""
    for path in shared_memory_of("self") if paths is None else paths:
        with contextlib.suppress(OSError):
            path.unlink()


@functools.cache
def world() -> World:
    return World()


def init_parallel_env() -> None:
    """Join the job that `mpiexec` or `srun` started, if there is one. Whatever needs that does it too."""
    world()


def get_rank() -> int:
    """This process's number, from 0."""
    return world().rank


def get_world_size() -> int:
    """How many processes the job has; 1 without a launcher."""
    return world().size
