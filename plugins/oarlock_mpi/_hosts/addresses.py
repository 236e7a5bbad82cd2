"""The hosts of a job, and which of them this is."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import re
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

_SIOCGIFADDR = 0x8915  # Linux's request for an interface's address


class Host(NamedTuple):
    name: str
    address: str
    port: int

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address).is_loopback


def parse_hosts(text: str, port: int) -> list[Host]:
    """`text` has `NAME` or `NAME:PORT` for each, with commas between."""
    hosts = []
    for name in map(str.strip, text.split(",")):
        match = re.fullmatch(r"([\w.-]+)(?::([0-9]{1,5}))?", name)
        if match is None or not 0 < int(match[2] or port) < 1 << 16:
            raise ValueError(f"{name!r} in --hosts is no name or IPv4 address, with or without a :PORT")
        try:
            address = socket.gethostbyname(match[1])
        except (OSError, UnicodeError) as error:
            raise OSError(
                f"the host {match[1]} has no address here ({error}); give its IPv4 address"
            ) from None
        if ipaddress.ip_address(address).is_unspecified:
            raise ValueError(f"{name} is not the address of one host; give that by which the others reach it")
        hosts.append(Host(name, address, int(match[2] or port)))
    if len({host[1:] for host in hosts}) < len(hosts):
        raise ValueError("--hosts names a host twice; name it once, and give its ranks with --processes")
    local = [host for host in hosts if host.is_loopback]
    if local and len(local) < len(hosts):
        raise ValueError(
            f"{local[0].name} is {local[0].address} here, which no other host can reach; give its address "
            "on the network"
        )
    return hosts


def own_index(hosts: Sequence[Host], given: int | None) -> int:
    if given is not None and given >= len(hosts):
        raise ValueError(f"--index is {given}, but the hosts are numbered from 0 to {len(hosts) - 1}")
    asked = range(len(hosts)) if given is None else [given]
    own = [index for index in asked if _is_local(hosts[index].address)]
    if not own:
        names = " or ".join(hosts[index].name for index in asked)
        raise ValueError(
            f"this host does not have the address of {names}; run the command on each of --hosts"
        )
    if len(own) > 1:
        raise ValueError(
            f"this host is both {hosts[own[0]].name} and {hosts[own[1]].name}; choose with --index"
        )
    return own[0]


def _is_local(address: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
    return True


def interface_of(address: str) -> str | None:
    """The network interface whose main address this is."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has none, or this is not Linux
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
