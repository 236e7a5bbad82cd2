"""The benchmark suite's machinery, without peers and without judging any time."""

import functools
import importlib
import math
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import oarlock
from helpers import without_plugin
from runner_helpers import values_in


@pytest.fixture
def bench(monkeypatch):
    """Imports a module of `benchmarks/`, which is not a package."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    yield importlib.import_module
    oarlock.disable_static()


def returning(value):
    """A runner's set-up that another process can unpickle."""
    return functools.partial(functools.partial, float, value)


def test_oarlock_training_runners_agree_and_learn(bench):
    cases = bench("training_cases")
    layers = (cases.Conv(1, 4, 4), "relu", "pool", "flatten", cases.Dense(16, cases.CLASSES))
    for case in (
        cases.Case("CNN", layers, (1, 4, 4), 3, "SGD"),
        cases.Case("Encoder", (cases.Encoder(8, 2, 8),), (3, 8), 2, "Adam"),
    ):
        steps = (entrant.setup(case) for entrant in bench("training").OWN.values())
        first, *others = ([step() for _ in range(3)] for step in steps)
        assert first[0] > first[1] > first[2]
        np.testing.assert_allclose(others, [first] * len(others), rtol=1e-5)


@pytest.mark.slow
def test_the_training_modes_agree_within_their_groups(bench):
    cases, modes = bench("training_cases"), bench("training_modes")
    case, references = cases.Case("Encoder", (cases.Encoder(8, 2, 8),), (6, 8), 4, "Adam"), {}
    for name, entrant in (modes.OWN | modes.DROPOUT).items():
        step = entrant.setup(case)
        losses = np.array([step() for _ in range(3)])
        reference = references.setdefault(entrant.group, (name, losses))
        bench("harness").require_agreement(name, losses, *reference, entrant.tolerance)
    assert len({losses[0] for _, losses in references.values()}) == 4


def test_the_timed_steps_are_traced_unless_they_warm_up(bench, monkeypatch):
    made, to_static = [], oarlock.jit.to_static
    monkeypatch.setattr(oarlock.jit, "to_static", lambda step: made.append(to_static(step)) or made[-1])
    training, cases = bench("training"), bench("training_cases")
    layers = (cases.Encoder(8, 2, 8),)
    for runners in (training.OWN, training.WARMING_UP):
        step = runners[training.TRACED].setup(cases.Case("Encoder", layers, (3, 8), 2, "Adam"))
        step(), step()
    assert [(one.trace_count, one.rerun_reason is None) for one in made] == [(1, True), (0, False)]


def test_saved_linear_layers_agree_with_numpy(bench):
    linear = bench("sparse_linear")
    expected = linear.PEERS["NumPy"].setup(3, 16, 8)()
    for entrant in linear.OWN.values():
        np.testing.assert_allclose(entrant.setup(3, 16, 8)().numpy(), expected, atol=1e-5)


def test_a_peer_that_is_not_installed_is_left_out(bench, capsys):
    harness = bench("harness")
    entrants = {
        "one": harness.Entrant(returning(1)),
        "two": harness.Entrant(returning(2), needs="no_such_peer"),
    }
    with harness.Contest(entrants) as contest:
        assert list(contest.measure(rounds=1)) == ["one"]
    assert "two is left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (returning(2), r"bad is 1.0e\+00 from good"),
        (returning(math.nan), "bad is nan from good"),
        (returning("text"), "(?s)bad raised an error.*ValueError"),
        (functools.partial(os._exit, 3), "bad died with exit code 3"),
    ],
)
def test_a_runner_that_disagrees_raises_or_dies_is_named(bench, setup, message):
    harness = bench("harness")
    entrants = {"good": harness.Entrant(returning(1)), "bad": harness.Entrant(setup)}
    with harness.Contest(entrants) as contest, pytest.raises(harness.BenchmarkError, match=message):
        contest.measure(rounds=1)


def test_the_floor_charges_the_bandwidth_of_the_workloads_size(bench):
    peaks, cost = bench("machine").Peaks(100, {10: 50, 1000: 5}), bench("cost").Cost
    assert [peaks.floor(each) for each in (cost(800, 100), cost(1, 100), cost(1, 1000))] == [8, 2, 200]


def test_results_are_kept_printed_and_drawn(bench, tmp_path):
    results = bench("results")
    seconds = {"own": 2e-3, "slow": 8e-3, "fast": 3e-3, "int8": 1e-3}
    race = results.Race(
        "Work", "own", seconds, ["slow", "fast", "absent"], {"own": 5e-4}, also_against="slow"
    )
    measurements = [
        results.Measurement("Import", 0.05, "s", "cached"),
        results.Measurement("Memory", 136, "MB", beside={"peer": 313}),
    ]
    table = results.Table("Title", "A note.", [race], measurements)
    results.save({"all": results.Section("A machine.", [table])}, tmp_path / "results.json")
    section = results.load(tmp_path / "results.json")["all"]

    text = bench("tables").markdown("all", section)
    assert "| 2 ms (4.0× floor) | 8 ms | 3 ms | 1 ms | 500 µs | **1.50×** fast; 4.00× slow |" in text
    assert "| Work | oarlock | peer | Detail |" in text
    assert "| Import | 50 ms | n/a | cached |\n| Memory | 136 MB | 313 MB |  |" in text
    assert bench("tables").page({"all": section}).endswith(text)
    bench("chart").draw(section.tables, tmp_path / "chart.svg")
    assert {"Title", "Work", "1.50×"} <= set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


def test_each_recipe_has_a_speed_against_the_fastest_set_up_of_any_int8_peer(bench, tmp_path):
    results, fastest = bench("results"), bench("int8").fastest_setups
    races = [
        results.Race(
            work, "dense", fastest(seconds), ["one", "two"], {"dense": 1, "paired": 0.5}, others=["paired"]
        )
        for work, seconds in {
            "Short": {"dense": 2, "paired": 1, "one: slow": 9, "one: fast": 4, "two": 5, "float32": 1},
            "Long": {"dense": 4, "paired": 1, "one: slow": 9, "one: fast": 4, "two": 2, "float32": 1},
        }.items()
    ]
    table = results.Table("Model", "A note.", races, averaged=True, group="Group")
    results.save({"int8": results.Section("A machine.", [table])}, tmp_path / "results.json")
    section = results.load(tmp_path / "results.json")["int8"]

    text = bench("tables").markdown("int8", section)
    assert "| 1 s (2.0× floor) | 4 s | 5 s | 1 s | 1 s | **2.00×**, **4.00×** one |" in text
    assert "- `dense`: geometric mean **1.00×**; minimum 0.50×." in text
    assert "- `paired`: geometric mean **2.83×**; minimum 2.00×." in text
    bench("chart").draw(section.tables, tmp_path / "chart.svg")
    labels = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"Group", "Model, dense", "1.00×", "Model, paired", "2.83×"} <= labels


def test_a_reference_may_give_only_some_samples(bench):
    harness = bench("harness")

    def entrant(values, **options):
        return harness.Entrant(functools.partial(functools.partial, np.array, values), **options)

    entrants = {
        "last": entrant([2.0], timed=False),
        "good": entrant([1.0, 2.0], checked=np.s_[-1:]),
        "bad": entrant([2.0, 1.0], checked=np.s_[-1:]),
    }
    with harness.Contest(entrants) as contest, pytest.raises(harness.BenchmarkError, match=r"^bad is"):
        contest.measure(rounds=1)


def test_the_int8_floor_counts_kept_weights_at_the_int8_peak(bench):
    peaks, cost = bench("machine").Peaks(100, {1: 1e9}, 400), bench("cost")
    costs = [cost.product(10, 8, 10, weights) for weights in cost.RECIPES.values()]
    assert [peaks.floor(each, int8=True) for each in costs] == [4, 2, 2]
    assert [each.bytes for each in costs] == [80, 50, 45]


@pytest.mark.parametrize(
    ("name", "millions"),
    [("resnet18", 1814), ("resnet50", 4089), ("vit", 17564), ("mobilenetv2", 301), ("efficientnet_b0", 386)],
)
def test_image_models_cost_their_known_multiply_adds(bench, name, millions):
    cost = getattr(bench("model_costs"), name)((1, 3, 224, 224), bench("cost").FLOAT32)
    assert cost.flops / 2e6 == pytest.approx(millions, abs=1)


def test_the_click_benchmark_reads_for_paddle_what_the_runner_reads(bench, tmp_path):
    models, rows = bench("click_models"), tmp_path / "rows.txt"
    bench("click_rows").write_rows(rows, 100)
    config = models.dnn_config(rows, 0, save_checkpoint_path=tmp_path / "saved")
    with without_plugin("native"):
        (record,) = models.quietly_run(
            config, ["hyper_parameters.optimizer.class=SGD", "hyper_parameters.fc_sizes=[]"]
        )
    ((ids, dense, labels),), values = bench("click_paddle").batches_in(rows), values_in(record["checkpoint"])
    logits = np.hstack([values["embedding"][ids].reshape(100, -1), dense]) @ values["output.w"]
    assert record["loss"] == pytest.approx((np.logaddexp(0, logits) - labels * logits).mean(), abs=1e-6)
