"""Hosts on one machine: Linux namespaces, each with a veth to a switch that leads nowhere else.

Each has its own network, hostname, IPC and /dev/shm, and its own file system in the folder `private`. A
namespace lives as long as a `cat` in it, which ends with the process that made it.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_AS_OWNER = ("--user", "--preserve-credentials")
_SET_UP = """
    mount -t sysfs none /sys; mount -t tmpfs none /dev/shm; mount -t tmpfs none private
    hostname "$0"; ip link set lo up
"""


class Unavailable(Exception):
    """This machine cannot make such hosts."""


def _run(*command):
    done = subprocess.run(command, env={**os.environ, "PATH": _PATH}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Hosts(contextlib.ExitStack):
    """Made in the working directory, which all of them share."""

    def __init__(self, count):
        super().__init__()
        if missing := [
            one for one in ("ip", "tc", "unshare", "nsenter") if not shutil.which(one, path=_PATH)
        ]:
            raise Unavailable(f"{' and '.join(missing)} cannot be found; install iproute2 and util-linux")
        self.addresses = [f"10.77.0.{host + 1}" for host in range(count)]
        Path("private").mkdir(exist_ok=True)
        try:
            self._connect(count)
        except BaseException:
            self.close()
            raise

    def _connect(self, count):
        self._switch = self._hold(
            ["unshare", "--map-root-user", "--net"], "ip link add name switch type bridge"
        )
        self._at_switch("ip link set switch up")
        entering = [
            "nsenter",
            "-t",
            self._switch,
            *_AS_OWNER,
            "unshare",
            "--net",
            "--mount",
            "--uts",
            "--ipc",
        ]
        self._pids = [self._hold(entering, _SET_UP, f"host{host}") for host in range(count)]
        self.callback(self._kill_processes)
        for host, pid in enumerate(self._pids):
            self._at_switch(f"ip link add name port{host} type veth peer name wire netns {pid}")
            self._at_switch(f"ip link set port{host} master switch up")
            _run(*self.on(host, "ip", "address", "add", f"{self.addresses[host]}/24", "dev", "wire"))
            _run(*self.on(host, "ip", "link", "set", "wire", "up"))

    def _hold(self, command, script, name="sh"):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [*command, "sh", "-ec", f"{script}\necho ready; exec cat", name]
        holder = self.enter_context(subprocess.Popen(command, env={"PATH": _PATH}, text=True, **pipes))
        if not holder.stdout.readline():
            raise Unavailable(f"the kernel refuses the namespaces: {holder.stderr.read().strip()}")
        return str(holder.pid)

    def _at_switch(self, command):
        _run("nsenter", "-t", self._switch, *_AS_OWNER, "--net", *command.split())

    def on(self, host, *command):
        """The command line that runs `command` there."""
        entering = ["nsenter", "-t", self._pids[host], *_AS_OWNER, "--net", "--mount", "--uts", "--ipc"]
        return [*entering, "env", "-C", str(Path.cwd()), f"TMPDIR={Path('private').resolve()}", *command]

    def slow_down(self, megabits):
        """Each host then receives so many in a second, through a queue of 50 ms."""
        burst = max(4000, int(megabits * 500))
        for host in range(len(self._pids)):
            self._at_switch(
                f"tc qdisc replace dev port{host} root tbf rate {megabits}mbit burst {burst} latency 50ms"
            )

    def cut(self, *hosts, is_cut=True):
        """The switch drops all packets between these. Their own links stay up, so nothing tells them."""
        for host in hosts:
            self._at_switch(f"ip link set port{host} type bridge_slave isolated {'on' if is_cut else 'off'}")

    def received_bytes(self, host):
        return int(Path(f"/proc/{self._pids[host]}/net/dev").read_text().partition("wire:")[2].split()[0])

    def shared_memory(self, host):
        return list(Path(f"/proc/{self._pids[host]}/root/dev/shm").iterdir())

    def processes(self):
        """All that run on the hosts. The namespaces are ours, so nobody else's process is in one."""
        networks, found = {Path(f"/proc/{pid}/ns/net").readlink() for pid in self._pids}, []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if entry.name not in self._pids and (entry / "ns/net").readlink() in networks:
                    found.append(int(entry.name))
        return found

    def _kill_processes(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
