"""Plain scripts under `mpiexec`. `rank_programs.py` has them, with their own checks."""

import os
import sys
from pathlib import Path

import pytest

import oarlock
from helpers import python
from runner_helpers import mpiexec

HERE = Path(__file__).parent


def ranks_running(count, *cases, check=True, script="rank_programs.py", **environment):
    program = [sys.executable, "-W", "error::UserWarning", HERE / script, *cases]
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    return mpiexec(count, *program, check=check, PYTHONPATH=path, **environment)


def test_data_parallel_and_the_collective_strategy_match_one_process():
    cases = ["unused_parameters_and_uneven_data", "no_sync_and_row_sparse_gradients", "masks_agree"]
    result = ranks_running(2, *cases, "collectives", "collective_startup", "different_calls")
    assert sorted(result.stdout.splitlines()).count("0 passed") == result.stdout.count("1 passed") == 1


@pytest.mark.parametrize(("count", "disabled"), [(2, "native"), pytest.param(3, "", marks=pytest.mark.slow)])
def test_the_all_reduce_overlaps_the_backward_pass_and_stays_right(count, disabled):
    result = ranks_running(
        count, script="overlap_programs.py", OARLOCK_DISABLE=disabled, OARLOCK_NUM_THREADS="1"
    )
    assert result.stdout.count("passed") == count


def test_the_ps_strategy_matches_one_process():
    assert ranks_running(3, "ps_startup").stdout.count("passed") == 3


@pytest.mark.parametrize(("count", "case"), [(2, "a_rank_raises"), (3, "a_worker_exits")])
def test_a_rank_that_gives_up_ends_the_job(count, case):
    result = ranks_running(count, case, check=False)
    assert (result.returncode != 0, "bad data" in result.stderr) == (True, True)


def test_without_a_launcher_mpi_is_never_started():
    code = """
        import sys, oarlock
        model = oarlock.DataParallel(oarlock.nn.Linear(1, 1))
        model(oarlock.ones([1, 1])).backward()
        oarlock.distributed.barrier()
        print(model.parameters()[0].grad.item(), list(model.state_dict()), "mpi4py.MPI" in sys.modules)
    """
    assert python(code).stdout == "1.0 ['weight', 'bias'] False\n"
    context = oarlock.runner.Context([])
    with pytest.raises(ValueError, match="ps needs a server, a worker"):
        oarlock.distributed.PSStartup(context).startup(context)
