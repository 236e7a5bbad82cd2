"""The hooks through which MPI joins oarlock."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from oarlock import hookimpl

if TYPE_CHECKING:
    from oarlock_runner import Fleet
    from oarlock_startup import StartupBase

INSTALL = "install oarlock's `mpi` extra: pip install 'oarlock[mpi]'"


@hookimpl
def oarlock_unavailable() -> str | None:
    return f"mpi4py cannot be imported; {INSTALL}" if importlib.util.find_spec("mpi4py") is None else None


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.distributed": "oarlock_mpi", "oarlock.DataParallel": "oarlock_mpi:DataParallel"}


@hookimpl
def oarlock_startup_strategies() -> dict[str, type[StartupBase]]:
    from oarlock_mpi._strategies import CollectiveStartup, PSStartup

    return {"collective": CollectiveStartup, "ps": PSStartup}


@hookimpl
def oarlock_fleets() -> dict[str, type[Fleet]]:
    if oarlock_unavailable():
        return {}
    from oarlock_mpi._collective import CollectiveFleet
    from oarlock_mpi._ps.fleet import ServerFleet

    return {"collective": CollectiveFleet, "ps": ServerFleet}
