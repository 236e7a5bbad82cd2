"""The launchers' connections: each to every other, so that any cut link is noticed at both its ends.

A launcher does nothing else, so its heartbeats go on however long its ranks compute, save or wait.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

if TYPE_CHECKING:
    from oarlock_mpi._hosts.addresses import Host

Message = dict[str, Any]

_PROTOCOL = "oarlock launch 1"
_LONGEST_LINE = 1 << 24
_RETRY_SECONDS = 0.2
_BEATS = 10  # in each timeout
_LONGEST_BEAT = 1  # in seconds


@attrs.define(eq=False)
class Peer:
    host: Host
    processes: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    _heard_at: float = attrs.field(factory=time.monotonic, init=False)

    @property
    def has_fallen_silent(self) -> bool:
        return time.monotonic() - self._heard_at > 2 * _LONGEST_BEAT

    def send(self, **message: object) -> None:
        if not self.writer.is_closing():
            self.writer.write(json.dumps(message).encode() + b"\n")

    async def listen(self, timeout: float, receive: Callable[[Peer, Message], None]) -> None:
        """Until the other end closes."""
        while True:
            try:
                line = await asyncio.wait_for(self.reader.readline(), timeout)
            except TimeoutError:
                raise TimeoutError(
                    f"nothing has come from the host {self.host.name} for {timeout:g} seconds, so it or the "
                    "link to it is down. If the link is only slow, raise --timeout"
                ) from None
            except OSError:
                return
            if not line.endswith(b"\n"):
                return
            self._heard_at = time.monotonic()
            receive(self, json.loads(line))

    async def beat(self, timeout: float) -> None:
        while True:
            self.send()
            await asyncio.sleep(min(timeout / _BEATS, _LONGEST_BEAT))

    async def close(self, seconds: float) -> None:
        """Read to the end first. Closing on unread data resets a connection, which loses messages."""
        with contextlib.suppress(OSError):
            self.writer.write_eof()
            await asyncio.wait_for(self.reader.read(), seconds)
        self.writer.transport.abort()


class Meeting:
    """Each launcher connects to those before it in `hosts`, and listens for those after it."""

    def __init__(self, hosts: Sequence[Host], index: int, processes: int, timeout: float) -> None:
        self._hosts, self._index = hosts, index
        self._job = {"--hosts": ",".join(host.name for host in hosts), "--timeout": timeout}
        self._greeting = {"protocol": _PROTOCOL, "index": index, "processes": processes, "job": self._job}
        self._timeout = timeout
        self.name = self._greeting["name"] = (
            f"oarlock_{os.urandom(8).hex()}"  # the job takes the first host's
        )
        self._outcomes: asyncio.Queue[tuple[int, Peer] | ValueError] = asyncio.Queue()

    async def hold(self, seconds: float, arrived: Callable[[int, Peer], None]) -> None:
        own, missing = self._hosts[self._index], set(range(len(self._hosts))) - {self._index}
        try:
            server = await asyncio.start_server(self._answer, own.address, own.port, limit=_LONGEST_LINE)
        except OSError as error:
            raise OSError(
                f"cannot listen on port {own.port} of {own.address} ({error.strerror}); if another job has "
                "it, choose another --port"
            ) from None
        calls = [asyncio.create_task(self._call(host)) for host in self._hosts[: self._index]]
        try:
            async with asyncio.timeout(seconds):
                while missing:
                    if isinstance(outcome := await self._outcomes.get(), ValueError):
                        raise outcome
                    if outcome[0] not in missing:
                        raise ValueError(f"two launchers say that they are {outcome[1].host.name}; run one")
                    missing.remove(outcome[0])
                    arrived(*outcome)
        except TimeoutError:
            names = " and ".join(self._hosts[index].name for index in sorted(missing))
            raise TimeoutError(
                f"{names} did not join within {seconds:g} seconds; run the same command on every host, "
                "check that no firewall is between them, or raise --start-timeout"
            ) from None
        finally:
            server.close()
            for call in calls:
                call.cancel()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if (writer.get_extra_info("peername") or [None])[0] not in {host.address for host in self._hosts}:
            writer.close()
            return
        with contextlib.suppress(asyncio.CancelledError):  # which asyncio would log
            await self._greet(reader, writer)

    async def _call(self, host: Host) -> None:
        source = (self._hosts[self._index].address, 0)
        while True:
            with contextlib.suppress(OSError):  # it has not started yet
                opening = asyncio.open_connection(
                    host.address, host.port, local_addr=source, limit=_LONGEST_LINE
                )
                if await self._greet(*await asyncio.wait_for(opening, self._timeout)):
                    return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Whether a launcher is at the other end. Anything else, such as a health check, is ignored."""
        theirs = None
        with contextlib.suppress(OSError, ValueError):
            writer.write(json.dumps(self._greeting).encode() + b"\n")
            theirs = json.loads(await asyncio.wait_for(reader.readline(), self._timeout))
        if not isinstance(theirs, dict) or theirs.get("protocol") != _PROTOCOL:
            writer.close()
            return False
        for option, own in self._job.items():
            if (other := theirs["job"][option]) != own:
                where = writer.get_extra_info("peername")[0]
                problem = (
                    f"the launcher on {where} has {option} {other}, and this one {own}; give all the same"
                )
                self._outcomes.put_nowait(ValueError(problem))
                writer.close()
                return True
        if (index := theirs["index"]) == 0:
            self.name = theirs["name"]
        self._outcomes.put_nowait((index, Peer(self._hosts[index], theirs["processes"], reader, writer)))
        return True
