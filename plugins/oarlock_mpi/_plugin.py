"""The hooks through which MPI joins oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock import hookimpl
from oarlock_mpi._missing import missing_package

if TYPE_CHECKING:
    import click

    from oarlock_runner import Fleet
    from oarlock_startup import StartupBase


@hookimpl
def oarlock_unavailable() -> str | None:
    return missing_package()


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.distributed": "oarlock_mpi", "oarlock.DataParallel": "oarlock_mpi:DataParallel"}


@hookimpl
def oarlock_commands() -> list[click.Command]:
    from oarlock_mpi._command import launch

    return [launch]


@hookimpl
def oarlock_startup_strategies() -> dict[str, type[StartupBase]]:
    from oarlock_mpi._strategies import CollectiveStartup, PSStartup

    return {"collective": CollectiveStartup, "ps": PSStartup}


@hookimpl
def oarlock_fleets() -> dict[str, type[Fleet]]:
    if missing_package():
        return {}
    from oarlock_mpi._collective import CollectiveFleet
    from oarlock_mpi._ps.fleet import ServerFleet

    return {"collective": CollectiveFleet, "ps": ServerFleet}
