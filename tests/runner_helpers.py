"""Small data, configs and jobs for the tests of the runner and of MPI."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from oarlock.runner import Checkpoint, Phase

from helpers import assert_close

SCRIPTS = Path(sys.executable).parent
# NumPy's kernels start sooner, and MPI keeps off the network.
ENVIRONMENT = {"OARLOCK_DISABLE": "native", "UCX_TLS": "self,sm", "OPENBLAS_NUM_THREADS": "1"}
IDS = 50


def clicks(count, seed=0):
    """Labels, two slots of ids and two dense values. The label follows the first id and the first value."""
    random = np.random.default_rng(seed)
    ids, dense = random.integers(1, IDS, (count, 2)), random.standard_normal((count, 2)).round(3)
    return (ids[:, 0] % 2 * 2 - 1 + dense[:, 0] > 0).astype(int), ids, dense


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def write_clicks(path, count, seed=0):
    rows = zip(*clicks(count, seed), strict=True)
    Path(path).write_text("".join(f"click:{y} user:{u} item:{i} x:{a} x:{b}\n" for y, (u, i), (a, b) in rows))


PRUNING = {"excluded_layers": ["wide"]}  # whose two inputs make no group


def trainer(name="train", **keys):
    return {"name": name, "class": "train", "epochs": 2, "save_checkpoint_path": name, **keys}


def evaluator(of="train", **keys):
    return {"name": f"test_{of}", "class": "infer", "init_model_path": of, **keys}


def config(*runners, model="deepfm", batch_size=16, optimizer="Adam", rate=0.02):
    """For `clicks.txt` in the working directory."""
    slots = {"sparse_slots": "click user item", "dense_slots": "x:2"}
    return {
        "mode": [runner["name"] for runner in runners],
        "runner": list(runners),
        "dataset": [{"name": "clicks", "data_path": "clicks.txt", "batch_size": batch_size, **slots}],
        "phase": [{"name": "main", "model": model, "dataset_name": "clicks"}],
        "hyper_parameters": {
            "optimizer": {"class": optimizer, "learning_rate": rate},
            "sparse_feature_number": IDS,
            "sparse_feature_dim": 3,
            "fc_sizes": [8, 4],
        },
    }


def written(settings, path="config.yaml"):
    Path(path).write_text(yaml.safe_dump(settings))
    return str(path)


def values_in(checkpoint, phase="main"):
    saved = Checkpoint(checkpoint).phase_for(Phase(phase))
    return {name: saved.read(name) for name in saved.variables}


def assert_same_values(actual, expected, tolerance=0, phase="main"):
    """Of two checkpoints, the optimizer's state included."""
    actual, expected = (  # a server has no mask for a weight that is not pruned
        {
            n: array
            for n, array in values_in(path, phase).items()
            if not (n.endswith("asp_mask") and array.all())
        }
        for path in (actual, expected)
    )
    assert sorted(actual) == sorted(expected), actual.keys() ^ expected.keys()
    for name, array in expected.items():
        assert_close(actual[name].astype("float64"), array, tolerance)


def started(command, **environment):
    path = os.pathsep.join([str(SCRIPTS), os.environ["PATH"]])
    return subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, **ENVIRONMENT, "PATH": path, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def outcome(process, seconds=120):
    try:
        output, errors = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def finished(command, *, check=True, **environment):
    result = outcome(started(command, **environment))
    assert not check or result.returncode == 0, result.stderr
    return result


def mpiexec(ranks, *command, **options):
    return finished(["mpiexec.gforker", "-n", ranks, *command], **options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found
