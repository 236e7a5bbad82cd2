"""Jobs across hosts, which are network namespaces: over a good link, a slow one and a cut one."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from oarlock.runner import Checkpoint

from runner_helpers import (
    assert_same_values,
    config,
    mpiexec,
    names_in,
    outcome,
    started,
    trainer,
    values_in,
    wait_until,
    write_clicks,
    written,
)
from separate_hosts import Hosts, Unavailable

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TIMEOUT = 3
PATIENCE = TIMEOUT + 12  # the launcher promises 3 more seconds, on a machine that is not running other tests
FLEETS = {  # each with its hosts' numbers of ranks
    "collective": ([1, 1], {"fleet_mode": "collective"}),
    "ps": ([1, 3], {"server_num": 2, "distribute_strategy": "sync"}),
}
# It stops in the middle of the second checkpoint, when the first part has been written, until `go` exists.
PAUSING = """
import pathlib, sys, time
from oarlock.runner import SavedPhase
from oarlock._cli import main

def add(self, *arguments, add=SavedPhase.add, **options):
    add(self, *arguments, **options)
    if pathlib.Path("train/0").exists():
        pathlib.Path("saving").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.05)

SavedPhase.add = add
main()
"""


@pytest.fixture
def hosts(request):
    try:
        made = Hosts(getattr(request, "param", 2))
    except Unavailable as reason:
        pytest.skip(str(reason))
    with made:
        yield made
        wait_until(lambda: not made.processes(), PATIENCE)


def launched(hosts, counts, *command, own=lambda host: []):
    """The launchers. They choose the transport, and `own` gives a host's further arguments."""
    launch = ["env", "-u", "UCX_TLS", "oarlock", "launch", "--hosts", ",".join(hosts.addresses)]
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    return [
        started(
            hosts.on(host, *launch, "--timeout", TIMEOUT, "-n", count, *command, *own(host)), PYTHONPATH=path
        )
        for host, count in enumerate(counts)
    ]


def succeeded(launchers):
    results = [outcome(one) for one in launchers]
    assert [one.returncode for one in results] == [0] * len(results), [one.stderr for one in results]
    return "".join(one.stdout for one in results)


def failed(launchers, seconds=PATIENCE):
    results = [outcome(one, seconds) for one in launchers]
    assert [(one.returncode, "The job has been ended" in one.stderr) for one in results] == [(1, True)] * len(
        results
    )
    return [one.stderr for one in results]


def job(fleet, name="train", epochs=2, **keys):
    runner = {**trainer(name, epochs=epochs), "class": "cluster_train", **FLEETS[fleet][1], **keys}
    return ["run", written(config(runner, batch_size=8))]


def assert_as_on_one_host(fleet, epochs):
    mpiexec(sum(FLEETS[fleet][0]), "oarlock", *job(fleet, "near", epochs))
    assert_same_values(f"train/{epochs - 1}", f"near/{epochs - 1}")


@pytest.mark.parametrize("fleet", FLEETS)
def test_a_slow_link_gives_the_result_of_one_host(fleet, hosts):
    hosts.slow_down(megabits=4)
    succeeded(launched(hosts, FLEETS[fleet][0], "oarlock", *job(fleet)))
    assert_as_on_one_host(fleet, 2)
    weights = sum(array.nbytes for name, array in values_in("train/1").items() if name.endswith(".w"))
    assert min(map(hosts.received_bytes, (0, 1))) > 12 * weights > 0  # of as many steps


def test_scripts_match_one_process(hosts):
    cases = ["unused_parameters_and_uneven_data", "masks_agree", "collectives", "collective_startup"]
    output = succeeded(launched(hosts, [1, 1], sys.executable, HERE / "rank_programs.py", *cases))
    assert output.count("passed") == 2


@pytest.mark.parametrize("hosts", [3], indirect=True)
def test_the_all_reduce_overlaps_the_backward_pass_across_hosts(hosts):
    hosts.slow_down(megabits=200)
    assert (
        succeeded(launched(hosts, [1, 1, 1], sys.executable, HERE / "overlap_programs.py")).count("passed")
        == 3
    )
    assert min(map(hosts.received_bytes, range(3))) > 4 * 512 * 512 * 4  # the large weight of four models


def test_a_host_must_have_its_address_and_one_that_the_others_can_reach(hosts):
    for listed, message in [
        (hosts.addresses[1], "this host does not have the address of"),
        (f"127.0.0.1,{hosts.addresses[1]}", "which no other host can reach"),
    ]:
        result = outcome(started(hosts.on(0, "oarlock", "launch", "--hosts", listed, "true")))
        assert (result.returncode, message in result.stderr) == (1, True)


def test_neither_a_long_transfer_nor_a_busy_rank_is_taken_for_dead(hosts):
    code = f"""if True:
        import ctypes, oarlock, oarlock.distributed as dist
        if dist.get_rank() == 1:
            ctypes.PyDLL(None).sleep({2 * TIMEOUT})  # with the GIL held
        dist.all_reduce(tensor := oarlock.ones([1_500_000]))
        print(tensor.sum().item())
    """
    hosts.slow_down(megabits=8)  # which is full for twice the timeout
    assert succeeded(launched(hosts, [1, 1], sys.executable, "-c", code)) == "3000000.0\n" * 2
    assert min(map(hosts.received_bytes, (0, 1))) > 6_000_000


def test_a_long_save_and_a_brief_outage_do_no_harm(hosts):
    launchers = launched(hosts, FLEETS["ps"][0], sys.executable, "-c", PAUSING, *job("ps"))
    wait_until(Path("saving").exists)
    time.sleep(2 * TIMEOUT)
    hosts.cut(0, 1)
    Path("go").touch()
    time.sleep(TIMEOUT / 10)
    hosts.cut(0, 1, is_cut=False)
    succeeded(launchers)
    assert_as_on_one_host("ps", 2)


@pytest.mark.parametrize("fleet", FLEETS)
@pytest.mark.parametrize("when", ["training", "saving"])
def test_a_cut_link_ends_the_job_which_then_resumes(fleet, when, hosts):
    counts, program = FLEETS[fleet][0], [sys.executable, "-c", PAUSING] if when == "saving" else ["oarlock"]
    launchers = launched(hosts, counts, *program, *job(fleet, epochs=100_000))
    wait_until(Path("saving" if when == "saving" else "train/0").exists)
    hosts.cut(0, 1)
    for errors, other in zip(failed(launchers), reversed(hosts.addresses), strict=True):
        assert f"nothing has come from the host {other} for {TIMEOUT} seconds" in errors
        assert "Traceback" not in errors
    assert hosts.processes() == hosts.shared_memory(0) == hosts.shared_memory(1) == []

    done = len(Checkpoint.all_in("train"))
    assert when != "saving" or [name[:11] for name in names_in("train")] == [".unfinished", "0"]
    hosts.cut(0, 1, is_cut=False)
    output = succeeded(launched(hosts, counts, "oarlock", *job(fleet, epochs=done + 1)))
    assert f"resuming after epoch {done - 1}" in output
    assert names_in("train") == sorted(map(str, range(done + 1)))
    assert_as_on_one_host(fleet, done + 1)


@pytest.mark.parametrize("hosts", [3], indirect=True)
def test_a_cut_between_two_hosts_ends_the_third_too(hosts):
    launchers = launched(hosts, [1, 1, 1], "oarlock", *job("collective", epochs=100_000))
    wait_until(Path("train/0").exists)
    hosts.cut(1, 2)
    assert all("nothing has come from the host" in errors for errors in failed(launchers))


def test_idle_connections_outlive_an_outage_that_is_shorter_than_the_timeout(hosts):
    code = """if True:
        import os, pathlib, time, oarlock.distributed as dist
        dist.barrier()
        pathlib.Path(f"ready{dist.get_rank()}").touch()
        while not os.path.exists("go"):
            time.sleep(0.1)
        dist.barrier()
    """
    launchers = launched(hosts, [1, 1], "--timeout", 120, sys.executable, "-c", code)
    wait_until(lambda: Path("ready0").exists() and Path("ready1").exists())
    hosts.cut(0, 1)
    time.sleep(35)  # for which UCX's default probes would give a connection up
    hosts.cut(0, 1, is_cut=False)
    Path("go").touch()
    succeeded(launchers)


def test_a_killed_rank_leaves_no_shared_memory(hosts):
    code = "import os, oarlock.distributed as dist; dist.barrier(); os.kill(os.getpid(), 9)"
    assert all(
        "died of signal 9" in one for one in failed(launched(hosts, [2, 1], sys.executable, "-c", code), 60)
    )
    assert hosts.shared_memory(0) == hosts.shared_memory(1) == []


def test_a_killed_launcher_takes_its_ranks_along(hosts):
    first, second = launched(hosts, [1, 1], "oarlock", *job("collective", epochs=100_000))
    wait_until(Path("train/0").exists)
    second.send_signal(signal.SIGKILL)
    assert outcome(second, PATIENCE).returncode == -signal.SIGKILL
    assert hosts.addresses[1] in failed([first])[0]


@pytest.mark.parametrize("fleet", FLEETS)
def test_a_folder_that_is_not_shared_is_refused_before_training(fleet, hosts):
    launchers = launched(
        hosts, FLEETS[fleet][0], "oarlock", *job(fleet, save_checkpoint_path="private/train")
    )
    errors = "".join(failed(launchers, 60))
    assert "rank 1 on host1 does not see the folder private/train that rank 0 on host0 saves to" in errors


def test_servers_refuse_to_save_where_the_first_worker_would_not_find_it(hosts):
    program = ["sh", "-c", 'cd private && exec "$@"', "sh", sys.executable, HERE / "rank_programs.py"]
    assert (
        "server 0 does not see the folder" in failed(launched(hosts, [2, 1], *program, "ps_startup"), 60)[1]
    )


def test_hosts_with_different_data_are_refused(hosts):
    write_clicks("other.txt", 100, seed=1)
    option = "dataset.clicks.data_path=other.txt"
    launchers = launched(hosts, [1, 1], "oarlock", *job("collective"), own=lambda host: ["-o", option] * host)
    assert "rank 0 on host0 and rank 1 on host1 differ in the data of main" in "".join(failed(launchers, 60))
