"""Training in several processes, on MPI. Use it as `oarlock.distributed`; MPI starts on first need."""

from typing import TYPE_CHECKING

from oarlock.extension import lazy_attributes

if TYPE_CHECKING:
    from oarlock_mpi._data_parallel import DataParallel
    from oarlock_mpi._functions import ReduceOp, all_gather, all_reduce, barrier, broadcast
    from oarlock_mpi._strategies import CollectiveStartup, PSStartup
    from oarlock_mpi._world import get_rank, get_world_size, init_parallel_env
else:
    __getattr__, __dir__ = lazy_attributes(
        __name__,
        {
            "_data_parallel": ["DataParallel"],
            "_functions": ["ReduceOp", "all_gather", "all_reduce", "barrier", "broadcast"],
            "_strategies": ["CollectiveStartup", "PSStartup"],
            "_world": ["get_rank", "get_world_size", "init_parallel_env"],
        },
    )

__all__ = [
    "CollectiveStartup",
    "DataParallel",
    "PSStartup",
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "get_rank",
    "get_world_size",
    "init_parallel_env",
]
