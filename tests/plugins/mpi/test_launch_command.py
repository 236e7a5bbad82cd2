"""`oarlock launch`, with launchers that are all on loopback. `test_hosts.py` has separate hosts."""

import contextlib
import json
import socket
import sys

import pytest
from click.testing import CliRunner

from oarlock._cli import main
from runner_helpers import outcome, started, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs process groups")


@pytest.fixture
def ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [one.getsockname()[1] for one in (first, second)]


def launcher(ports, index, *arguments):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return started(["oarlock", "launch", "--hosts", hosts, "--index", index, *arguments])


def errors_of(*launchers):
    results = [outcome(one) for one in launchers]
    assert [(one.returncode, "Traceback" in one.stderr) for one in results] == [(1, False)] * len(results)
    return [one.stderr for one in results]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hosts 127.0.0.1, true", "'' in --hosts is no name"),
        ("--hosts 127.0.0.1:70000 true", "is no name or IPv4 address"),
        ("--hosts 0.0.0.0 true", "not the address of one host"),
        ("--hosts 127.0.0.1,127.0.0.1 true", "names a host twice"),
        ("--hosts 127.0.0.1:1,127.0.0.1:2 true", "choose with --index"),
        ("--hosts 127.0.0.1 --index 1 true", "numbered from 0 to 0"),
        ("--hosts 127.0.0.1 --timeout 0 true", "--timeout"),
        ("--hosts 127.0.0.1 train.py", "as `python train.py`"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    result = CliRunner().invoke(main, ["launch", *arguments.split()])
    assert (result.exit_code != 0, message in result.output) == (True, True), result.output


def test_ranks_are_numbered_host_by_host_and_a_stray_connection_is_ignored(ports):
    code = "from mpi4py import MPI; print(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1))"
    first = launcher(ports, 0, "-n", 1, sys.executable, "-c", code)

    def is_greeted():
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", ports[0])) as stray:
            stray.sendall(b"GET / HTTP/1.0\n")
            return json.loads(stray.recv(1000))["index"] == 0

    wait_until(is_greeted)
    with socket.create_connection(("127.0.0.1", ports[0]), source_address=("127.0.0.2", 0)) as unlisted:
        assert unlisted.recv(1000) == b""
    second = launcher(ports, 1, "-n", 2, "sh", "-c", '"$@" | cat', "sh", sys.executable, "-c", code)
    results = [outcome(one) for one in (first, second)]
    assert [(one.returncode, one.stderr) for one in results] == [(0, "")] * 2
    assert [sorted(one.stdout.replace("3", "").split()) for one in results] == [["0"], ["1", "2"]]
    assert "".join(one.stdout for one in results).count("3") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("raise SystemExit(3)", "has failed with status 3"),
        ("import os; os.kill(os.getpid(), 9)", "died of signal 9"),
        ("pass", "has ended without starting MPI"),
        ("from mpi4py import MPI; MPI.COMM_WORLD.Abort(1)", "has failed"),
        ("import os; from mpi4py import MPI; os._exit(0)", "has ended without finalising MPI"),
    ],
)
def test_every_launcher_names_the_rank_that_failed(ending, message, ports):
    waiting = "import time; from mpi4py import MPI; time.sleep(1000)"
    launchers = [launcher(ports, at, sys.executable, "-c", code) for at, code in enumerate([waiting, ending])]
    assert all(f"rank 1 on 127.0.0.1:{ports[1]} {message}" in one for one in errors_of(*launchers))


@pytest.mark.slow
def test_a_launcher_that_is_stopped_ends_ranks_that_ignore_the_signal(ports, tmp_path):
    command = ["sh", "-c", 'trap "" TERM; touch "ready$PMI_RANK"; sleep 1000']
    launchers = [launcher(ports, index, *command) for index in (0, 1)]
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    launchers[0].terminate()
    assert all(
        "was stopped by SIGTERM" in one for one in errors_of(*launchers)
    )  # and no `sleep` has the pipes


@pytest.mark.slow
def test_launchers_that_cannot_meet_say_why(ports):
    assert (
        f"127.0.0.1:{ports[1]} did not join"
        in errors_of(launcher(ports, 0, "--start-timeout", 0.1, "true"))[0]
    )
    unlike = [launcher(ports, index, "--timeout", 5 + index, "true") for index in (0, 1)]
    assert all("has --timeout" in one for one in errors_of(*unlike))
    with socket.create_server(("127.0.0.1", ports[0])):
        assert "choose another --port" in errors_of(launcher(ports, 0, "true"))[0]
