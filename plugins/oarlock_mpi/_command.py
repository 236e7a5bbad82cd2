"""`oarlock launch`."""

from __future__ import annotations

import math
import shutil
import sys

import click

from oarlock.commands import plain_errors
from oarlock_mpi._missing import missing_package

_SECONDS = click.FloatRange(0, math.inf, min_open=True, max_open=True)


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option(
    "--hosts", required=True, metavar="A,B,...", help="Their names or addresses, in the ranks' order."
)
@click.option(
    "-n", "--processes", type=click.IntRange(1), default=1, help="The number of ranks on this host."
)
@click.option("--port", type=click.IntRange(1, 65535), default=29750, help="Where the launchers meet.")
@click.option(
    "--index", type=click.IntRange(0), help="This host's place in --hosts, if it has several there."
)
@click.option("--timeout", type=_SECONDS, default=60, help="Seconds of silence from a host that end the job.")
@click.option("--start-timeout", type=_SECONDS, default=300, help="Seconds to wait for the other launchers.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def launch(
    hosts: str,
    processes: int,
    port: int,
    index: int | None,
    timeout: float,
    start_timeout: float,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND as one job on several hosts. Give the same command on each."""
    with plain_errors():
        if sys.platform == "win32":
            raise OSError("oarlock launch does not run on Windows; use your MPI's mpiexec")
        if reason := missing_package():
            raise ImportError(reason)
        if shutil.which(command[0]) is None:
            raise FileNotFoundError(
                f"there is no program {command[0]}; start a script as `python {command[0]}`"
            )
        from oarlock_mpi._hosts.addresses import own_index, parse_hosts
        from oarlock_mpi._hosts.job import Settings, run_job

        listed = parse_hosts(hosts, port)
        run_job(Settings(command, listed, own_index(listed, index), processes, timeout, start_timeout))
