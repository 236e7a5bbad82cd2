import numpy as np
import pytest
from oarlock.runner import Checkpoint

import oarlock
from oarlock.testing import assert_close, assert_sparse
from oarlock_average_checkpoints import AverageStartup
from oarlock_pytest.suites import StartupStrategySuite


class TestAverage(StartupStrategySuite):
    strategy = "average"


def heads_in(context):
    checkpoints = Checkpoint.all_in(context.init_model_path)
    return [checkpoint.phase_for(context.phases[0]).read("head.w") for checkpoint in checkpoints]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_it_starts_from_the_mean(startup_context, count):
    startup_context.env["hyper_parameters"] = {"average_last": count}
    AverageStartup(startup_context).startup(startup_context)
    head = startup_context.phases[0].variables()["head.w"]
    assert_close(head, np.mean(heads_in(startup_context)[-count:], axis=0))


def test_a_model_that_was_pruned_on_the_way_stays_pruned(startup_context):
    (phase,) = startup_context.phases
    oarlock.startup.SingleStartup(startup_context).startup(startup_context)
    oarlock.incubate.asp.set_excluded_layers(["head"], phase.main_program)
    oarlock.incubate.asp.prune_model(phase.main_program)
    startup_context.save(startup_context.init_model_path / "3")
    AverageStartup(startup_context).startup(startup_context)
    assert_sparse(phase.variables()["body.w"].numpy())


def test_a_bad_count_is_refused(startup_context):
    startup_context.env["hyper_parameters"] = {"average_last": 0}
    with pytest.raises(ValueError, match="average_last must be 1 or more"):
        AverageStartup(startup_context).startup(startup_context)


@pytest.mark.usefixtures("oarlock_plugins")
def test_a_config_evaluates_the_mean(tmp_path):
    (tmp_path / "clicks.txt").write_text("".join(f"click:{n % 2} user:{n % 6}\n" for n in range(60)))
    folder = str(tmp_path / "checkpoints")

    def last_loss(mode, count):
        config = {
            "mode": mode,
            "dataset": [
                {
                    "name": "clicks",
                    "data_path": str(tmp_path / "clicks.txt"),
                    "batch_size": 20,
                    "sparse_slots": "click user",
                }
            ],
            "hyper_parameters": {"sparse_feature_number": 100, "average_last": count},
            "phase": [{"name": "main", "model": "dnn", "dataset_name": "clicks"}],
            "runner": [
                {"name": "train", "class": "train", "epochs": 3, "save_checkpoint_path": folder},
                {"name": "test", "class": "infer", "startup": "average", "init_model_path": folder},
            ],
        }
        return oarlock.runner.run(config)[-1]["loss"]

    assert last_loss(["train", "test"], 3) > last_loss(["test"], 1)
