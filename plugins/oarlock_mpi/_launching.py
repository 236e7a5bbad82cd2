"""Starting ranks on this machine, and seeing that they all end.

The launcher and its ranks talk through a private folder. Each holds a lock on a file of its own there for as
long as it lives, so either side learns of the other's death, however sudden. `mpiexec.gforker` cannot be left
to that: it reports success for a rank that was killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from oarlock.extension.devices import thread_count
from oarlock_mpi._missing import INSTALL

Result = TypeVar("Result")

_RANK = "oarlock_mpi._rank"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3
# Shared memory only. Otherwise MPI listens on every network interface, whatever launched it.
_NO_NETWORK = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
# NCCL takes loopback only as a last resort, and these settings would give it other addresses.
_NO_NETWORK |= {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
_NCCL_ADDRESSES = ("NCCL_COMM_ID", "NCCL_RAS_ADDR")


def _launcher() -> str:
    folders = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent), os.environ.get("PATH", "")]
    if (found := shutil.which("mpiexec.gforker", path=os.pathsep.join(folders))) is None:
        raise FileNotFoundError(f"local_cluster_train needs MPICH's mpiexec.gforker; {INSTALL}")
    return found


def thread_settings(workers: int) -> dict[str, str]:
    """The workers share the cores."""
    names = ("OARLOCK_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return dict.fromkeys(names, str(max(thread_count() // workers, 1)))


def _environment(workers: int) -> dict[str, str]:
    """A server works while the workers wait for it, and so needs no core of its own."""
    inherited = {name: value for name, value in os.environ.items() if name not in _NCCL_ADDRESSES}
    return {**inherited, **_NO_NETWORK, **thread_settings(workers), "PYTHONUNBUFFERED": "1"}


def launch(work: Callable[[], Result], workers: int, servers: int) -> Result:
    if "PMI_RANK" in os.environ or "PMIX_RANK" in os.environ:
        raise ValueError("local_cluster_train starts its own ranks; under a launcher, use cluster_train")
    names = [f"worker {n}" for n in range(workers)] + [f"server {n}" for n in range(servers)]
    with contextlib.ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix="oarlock-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(temporary))
        lock = stack.enter_context((folder / "work").open("wb"))
        fcntl.flock(lock, fcntl.LOCK_EX)
        pickle.dump((sys.path, pickle.dumps(work), workers), lock)
        lock.flush()
        command = [_launcher(), "-n", str(len(names)), sys.executable, "-P", "-m", _RANK, str(folder)]
        # In a session of its own, so that Ctrl-C reaches only this process, and one signal the rest.
        job = subprocess.Popen(
            command, env=_environment(workers), stdin=subprocess.DEVNULL, start_new_session=True
        )
        try:
            problem = _watch(job, folder, names)
        finally:
            (folder / "ending").touch()
            fcntl.flock(lock, fcntl.LOCK_UN)
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(_GRACE_SECONDS)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
                job.wait()
        if problem:
            raise ChildProcessError(
                f"{problem}\nThe job has been ended. Finished checkpoints are whole, and running again "
                "resumes."
            )
        result: Result = pickle.loads((folder / "0.result").read_bytes())
        return result


def _watch(job: subprocess.Popen[bytes], folder: Path, names: Sequence[str]) -> str | None:
    """Wait until all ranks have finished, or say which one has not."""
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(_POLL_SECONDS)
        ended = [rank for rank in range(len(names)) if job.returncode is not None or _has_ended(folder, rank)]
        unfinished = [rank for rank in ended if not (folder / f"{rank}.result").exists()]
        for rank in unfinished:
            if (error := folder / f"{rank}.error").exists():
                return f"{names[rank]} failed: {error.read_text('utf-8')}"
        if dead := [names[rank] for rank in unfinished if not (folder / f"{rank}.stopped").exists()]:
            who = " and ".join(dead) if len(dead) < len(names) else "the ranks"
            return f"{who} died (killed, perhaps for lack of memory, or crashed)"
        if job.returncode is not None:
            return f"{names[unfinished[0]]} was interrupted" if unfinished else None


def _has_ended(folder: Path, rank: int) -> bool:
    try:
        with (folder / f"{rank}.lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, BlockingIOError):  # it is starting, or running
        return False
    return True
