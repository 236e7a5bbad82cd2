"""One host's part of a job: its ranks, and the end of all of them when anything fails anywhere."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

import attrs

from oarlock_mpi._hosts.addresses import Host, interface_of
from oarlock_mpi._hosts.peers import Meeting, Message, Peer
from oarlock_mpi._hosts.pmi import Exchange
from oarlock_mpi._launching import thread_settings
from oarlock_mpi._world import remove_shared_memory, shared_memory_of

_GRACE_SECONDS = 1  # for ranks to end by themselves, and again for the last messages
# It leads the ranks' process group, and kills that when its input closes, however the launcher has ended.
_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0")


@attrs.frozen
class Settings:
    command: Sequence[str]
    hosts: Sequence[Host]
    index: int
    processes: int
    timeout: float
    start_timeout: float


def _environment(settings: Settings) -> dict[str, str]:
    """The user's own settings win."""
    defaults = {**thread_settings(settings.processes), "PYTHONUNBUFFERED": "1"}
    own = settings.hosts[settings.index]
    # UCX would take containers of one machine for one host, and try every interface, such as Docker's.
    # Its own probes would crash a rank after an outage of half a minute.
    ucx = {"UCX_TLS": "self,sm"} if own.is_loopback else {"UCX_TLS": "self,tcp", "UCX_TCP_KEEPIDLE": "inf"}
    if (interface := interface_of(own.address)) is not None:
        defaults |= {"FI_TCP_IFACE": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        ucx |= {} if own.is_loopback else {"UCX_NET_DEVICES": interface}
    if not {"UCX_TLS", "UCX_NET_DEVICES"} & os.environ.keys():
        defaults |= ucx
    return {**defaults, **os.environ}


class Job:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._name = settings, settings.hosts[settings.index].name
        self._peers: dict[int, Peer] = {}
        self._exchange = Exchange(len(settings.hosts), settings.processes, self._publish)
        self._ranks: dict[int, asyncio.subprocess.Process] = {}
        self._guard: asyncio.subprocess.Process | None = None
        self._shared_memory: set[Path] = set()
        self._finished_ranks: list[int] = []
        self._finished_peers: set[Peer] = set()
        self._tasks: list[asyncio.Task[None]] = []
        self._outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    async def run(self) -> str | None:
        """Returns why the job failed, if it did."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                problem = f"the launcher on {self._name} was stopped by {number.name}"
                asyncio.get_running_loop().add_signal_handler(number, self._end, problem)
        self._spawn(self._start())
        try:
            outcome = await self._outcome
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.gather(
                self._end_ranks(), *(one.close(_GRACE_SECONDS) for one in self._peers.values())
            )
        return outcome

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) is not None:
                is_plain = isinstance(error, OSError | ValueError)
                self._end(str(error) if is_plain else repr(error), f"on {self._name}, ")

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(ended)

    def _end(self, problem: str | None, where: str = "") -> None:
        if not self._outcome.done():
            for peer in self._peers.values() if problem else ():
                peer.send(failed=f"{where}{problem}")
            self._outcome.set_result(problem)

    # The other hosts

    def _arrived(self, index: int, peer: Peer) -> None:
        self._peers[index] = peer
        self._spawn(peer.beat(self._settings.timeout))
        self._spawn(self._watch_peer(peer))

    async def _watch_peer(self, peer: Peer) -> None:
        await peer.listen(self._settings.timeout, self._receive)
        if peer not in self._finished_peers:
            self._end(f"the launcher on {peer.host.name} has gone (killed, or ended while the link was down)")

    def _publish(self, values: dict[str, str]) -> None:
        self._note_shared_memory()  # MPI is starting, and a rank that has died no longer shows its files
        for peer in self._peers.values():
            peer.send(barrier=values)

    def _receive(self, peer: Peer, message: Message) -> None:
        if "failed" in message:
            self._end(message["failed"])
        elif "barrier" in message:
            self._exchange.host_arrived(peer, message["barrier"])
        elif "finished" in message:
            self._finished_peers.add(peer)
            self._end_if_finished()

    def _end_if_finished(self) -> None:
        if len(self._finished_ranks) == self._settings.processes and len(self._finished_peers) == len(
            self._peers
        ):
            self._end(None)

    # This host's ranks

    async def _start(self) -> None:
        settings = self._settings
        meeting = Meeting(settings.hosts, settings.index, settings.processes, settings.timeout)
        await meeting.hold(settings.start_timeout, self._arrived)
        counts = [peer.processes for _, peer in sorted(self._peers.items())]
        counts.insert(settings.index, settings.processes)
        self._exchange.begin(meeting.name, counts)
        self._guard = await asyncio.create_subprocess_exec(
            *_GUARD, stdin=asyncio.subprocess.PIPE, process_group=0
        )
        shared = _environment(settings) | {
            "PMI_SIZE": str(sum(counts)),
            "MPI_LOCALNRANKS": str(settings.processes),
        }
        for local in range(settings.processes):
            rank, (ours, theirs) = sum(counts[: settings.index]) + local, socket.socketpair()
            own = {"PMI_RANK": str(rank), "PMI_FD": str(theirs.fileno()), "MPI_LOCALRANKID": str(local)}
            with theirs:
                self._ranks[rank] = await asyncio.create_subprocess_exec(
                    *settings.command,
                    env=shared | own,
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=self._guard.pid,
                )
            self._spawn(self._serve(rank, ours))
            self._spawn(self._watch_rank(rank))

    async def _serve(self, rank: int, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):  # its status will tell
            if problem := await self._exchange.serve(rank, reader, writer):
                self._blame(rank, problem)

    def _blame(self, rank: int, problem: str) -> None:
        """MPI may fail on a cut link before the timeout has passed."""
        silent = [peer.host.name for peer in self._peers.values() if peer.has_fallen_silent]
        cause = f". The link to {' and '.join(silent)} seems to be down" if silent else ""
        self._end(f"rank {rank} on {self._name} {problem}{cause}")

    async def _watch_rank(self, rank: int) -> None:
        status = await self._ranks[rank].wait()
        if status < 0:
            self._blame(rank, f"died of signal {-status} (killed, perhaps for lack of memory, or crashed)")
        elif status:
            self._blame(rank, f"has failed with status {status}")
        elif rank in self._exchange.started:
            self._blame(rank, "has ended without finalising MPI")
        else:
            self._finished_ranks.append(rank)
            if len(self._finished_ranks) == self._settings.processes:
                for peer in self._peers.values():
                    peer.send(finished=True)
            self._end_if_finished()
            while not self._exchange.is_at_barrier:
                await asyncio.sleep(_GRACE_SECONDS / 10)
            self._blame(rank, "has ended without starting MPI, while other ranks wait for it")

    async def _end_ranks(self) -> None:
        if self._guard is None or self._guard.stdin is None:
            return
        running = [rank for rank in self._ranks.values() if rank.returncode is None]
        self._note_shared_memory()
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            os.killpg(self._guard.pid, signal.SIGTERM)
            await asyncio.wait_for(asyncio.gather(*(rank.wait() for rank in running)), _GRACE_SECONDS)
        self._guard.stdin.close()
        await asyncio.gather(self._guard.wait(), *(rank.wait() for rank in running))
        remove_shared_memory(self._shared_memory)

    def _note_shared_memory(self) -> None:
        for rank in self._ranks.values():
            self._shared_memory |= shared_memory_of(rank.pid) if rank.returncode is None else set()


def run_job(settings: Settings) -> None:
    async def run() -> str | None:
        return await Job(settings).run()

    if problem := asyncio.run(run()):
        raise ChildProcessError(f"{problem}.\nThe job has been ended. Finished checkpoints are whole.")
