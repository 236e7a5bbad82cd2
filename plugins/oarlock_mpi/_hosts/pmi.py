"""The launcher's side of PMI-1, through which MPICH's ranks learn one another's addresses.

A request is a line of `key=value` words. Ranks put values, meet at a barrier, and then get those of the rest.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence


class Exchange:
    """The values that the job's ranks have put, and the barriers among them."""

    def __init__(self, hosts: int, own_ranks: int, publish: Callable[[dict[str, str]], None]) -> None:
        self.values: dict[str, str] = {}
        self.started: set[int] = set()  # the ranks that have started MPI, and not finalised it
        self._size, self._hosts, self._own_ranks, self._publish = 0, hosts, own_ranks, publish
        self._name = ""
        self._new: dict[str, str] = {}
        self._waiting: list[asyncio.StreamWriter] = []
        self._reached: defaultdict[object, int] = defaultdict(int)  # by host: how many barriers
        self._passed = 0

    def begin(self, name: str, counts: Sequence[int]) -> None:
        """`counts` has each host's number of ranks. MPICH names its shared memory after `name`."""
        self._name, self._size = name, sum(counts)
        blocks: list[list[int]] = []  # each has its first host, its number of hosts, and their ranks each
        for host, count in enumerate(counts):
            if blocks and blocks[-1][2] == count:
                blocks[-1][1] += 1
            else:
                blocks.append([host, 1, count])
        self.values["PMI_process_mapping"] = (
            f"(vector,{','.join('({},{},{})'.format(*one) for one in blocks)})"
        )

    @property
    def is_at_barrier(self) -> bool:
        return bool(self._waiting) or any(count > self._passed for count in self._reached.values())

    def host_arrived(self, host: object, values: Mapping[str, str]) -> None:
        self.values.update(values)
        self._reached[host] += 1
        if sum(count > self._passed for count in self._reached.values()) == self._hosts:
            self._passed += 1
            while self._waiting:
                self._waiting.pop().write(b"cmd=barrier_out\n")

    async def serve(
        self, rank: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> str | None:
        """Answer a rank until it closes its end. Returns what went wrong, if anything."""
        while line := (await reader.readline()).decode():
            words = dict(word.partition("=")[::2] for word in line.split())
            if words.get("cmd") == "abort":
                return "has failed"
            if words.get("cmd") == "barrier_in":
                self._waiting.append(writer)
                if len(self._waiting) == self._own_ranks:
                    new, self._new = self._new, {}
                    self._publish(new)
                    self.host_arrived(None, new)
            elif (answer := self._answer(rank, words)) is not None:
                writer.write(f"cmd={answer}\n".encode())
            else:
                return f"asks for {line.strip()!r}, which this launcher lacks; use your MPI's own mpiexec"
        return None

    def _answer(self, rank: int, words: Mapping[str, str]) -> str | None:
        match words.get("cmd"):
            case "init" if words.get("pmi_version") == "1":
                self.started.add(rank)
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case "get_maxes":
                return "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"
            case "get_appnum":
                return "appnum rc=0 appnum=0"
            case "get_universe_size":
                return f"universe_size rc=0 size={self._size}"
            case "get_my_kvsname":
                return f"my_kvsname rc=0 kvsname={self._name}"
            case "put":
                self._new[words["key"]] = self.values[words["key"]] = words["value"]
                return "put_result rc=0"
            case "get":
                value = self.values.get(words["key"])
                return (
                    "get_result rc=1 msg=unknown_key" if value is None else f"get_result rc=0 value={value}"
                )
            case "finalize":
                self.started.discard(rank)
                return "finalize_ack rc=0"
        return None
