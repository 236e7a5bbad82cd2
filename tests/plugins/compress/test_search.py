"""`oarlock compress` within a budget. Each drift is checked with NumPy, on samples that the job never saw."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import oarlock
from helpers import mlp, normal
from int8_helpers import relative_error
from oarlock import nn
from oarlock._cli import main
from oarlock.extension.files import translate
from oarlock.static import InputSpec
from oarlock_compress._options import Options
from oarlock_compress._quality.judge import Judge
from oarlock_compress._recipes import Calibration, Choices
from oarlock_compress._samples.batching import Batcher
from oarlock_compress._samples.sets import SampleSet
from oarlock_compress._search.harm import measure_harm
from oarlock_compress._search.ladder import Ladder
from oarlock_compress._search.layer_times import measure_times
from oarlock_compress._search.replay import Replay
from oarlock_quant.quantizing import int8_weights
from onnx_helpers import exported, feed_for

SPEC = [InputSpec([None, 32], name="x")]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch, modelled_times):
    monkeypatch.chdir(tmp_path)
    oarlock.seed(0)


def rows(count, seed=1):
    return normal(count, 10, seed=seed) @ normal(10, 32) + normal(count, 32, seed=seed + 1) / 3


def network(*last):
    return translate(nn.Sequential(*mlp(32, 64, 64, 64, 8), *last), SPEC)


def patterns(model):
    return [one.pattern for one in int8_weights(model)]


def command(words, code=0):
    result = CliRunner().invoke(main, words.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_a_wider_budget_buys_more_and_each_holds_on_new_data():
    model, x, pruned, offers = network(), rows(4000, 7), [], []
    for budget in (0.003, 0.14, 0.5):
        small = oarlock.compress(model, rows(1500), budget=budget)
        assert budget / 10 < relative_error(small(x), model(x)) < 1.1 * budget
        assert str(small.report).startswith(f"Within the budget of {budget}")
        offers.append("A wider budget would buy" in " ".join(small.report.notes))
        pruned.append((len(patterns(small)), patterns(small).count("paired")))
    assert (offers[0], offers[-1], pruned[0][0] < 4) == (True, False, True)
    assert pruned[0] < pruned[1] <= pruned[2] == (4, 3)


def test_a_classifier_by_the_command():
    oarlock.jit.save(model := network(nn.Softmax()), "model")
    np.save("x.npy", rows(3000))
    result = command(
        "compress model.oarlock --calibration x.npy --budget 0.12 -o small.oarlock --json --report r.html"
    )
    outcome, x = json.loads(result.stdout, parse_constant=pytest.fail), rows(20000, 7)
    changed = np.mean(oarlock.jit.load("small")(x).numpy().argmax(1) != model(x).numpy().argmax(1))
    assert outcome["drift"]["name"] == "share of changed top choices"
    assert 0.01 < changed < 0.18
    assert outcome["drift"]["value"] <= 0.12
    assert outcome["drift"]["high"] <= 0.18
    assert sum(outcome[f"{one}_samples"] for one in ("calibration", "validation", "held_out")) == 3000
    assert "at most 9:5" in result.stderr
    assert 'alt="Speed against drift"' in Path("r.html").read_text("utf-8")


def test_only_the_held_out_samples_confirm():
    """They differ in kind here, so that what the search expects is wrong."""
    model, other = network(), normal(500, 32, seed=3) * 3
    small = oarlock.compress(model, rows(1000), held_out=other, budget=0.03)
    assert relative_error(small(other), model(other)) == pytest.approx(small.report.drift.value, rel=1e-3)
    assert small.report.drift.value <= 0.03


def test_too_few_samples_say_how_many_more():
    oarlock.jit.save(network(nn.Softmax()), "model")
    np.save("x.npy", rows(150))
    message = " ".join(
        command("compress model.oarlock --calibration x.npy -o small.oarlock", 1).stderr.split()
    )
    assert "105 held-out samples cannot confirm a budget of 0.01" in message
    assert "Give about 545 more held-out samples, or a budget of at least 0.025" in message
    assert not Path("small.oarlock").exists()


def test_nothing_over_budget_or_slower_is_returned(modelled_times):
    with pytest.raises(ValueError, match=r"nothing was written.*budget of 1e-07.*A wider budget would buy"):
        oarlock.compress(network(), rows(300), budget=1e-7)
    with pytest.raises(ValueError, match=r"this recipe is not confirmed.*A budget of 0\.\d+ would admit it"):
        oarlock.compress(network(), rows(300), budget=0.02, recipe="paired-int8")
    modelled_times.update({"int8": 2, "2:4-int8": 2, "paired-int8": 2})
    with pytest.raises(ValueError, match="no compressed form is faster"):
        oarlock.compress(network(), rows(300), budget=0.5)


def test_pruning_that_saves_no_time_is_not_chosen(modelled_times):
    modelled_times.update({"2:4-int8": 0.25, "paired-int8": 0.25})
    assert patterns(oarlock.compress(network(), rows(300), budget=0.5)) == ["dense"] * 4


def test_exclusions_hold():
    small = oarlock.compress(network(), rows(300), budget=0.5, exclude="2")
    assert small.state_dict()["2.weight"].dtype == "float32"


@pytest.mark.parametrize(("activity", "has_pruned"), [("drafting", False), ("recovering", True)])
def test_ctrl_c_gives_the_best_confirmed_model(activity, has_pruned):
    def progress(now, done, total):
        if now == activity and done:
            raise KeyboardInterrupt

    model, x = network(), rows(1000, 7)
    small = oarlock.compress(model, rows(600), budget=0.15, progress=progress)
    assert "interrupted" in small.report.notes[0]
    assert (set(patterns(small)) != {"dense"}) == has_pruned
    assert relative_error(small(x), model(x)) < 0.17


def test_ctrl_c_before_anything_is_confirmed_gives_nothing():
    def progress(now, done, total):
        if now == "confirming":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="nothing is written"):
        oarlock.compress(network(), rows(600), budget=0.15, progress=progress)


def test_samples_that_are_too_easy_are_pointed_out(monkeypatch):
    monkeypatch.setattr("oarlock_compress._compressing.NOVELTY", 1)
    model, x = network(nn.Softmax()), rows(8000)
    second, first = np.sort(np.log(model(x).numpy()))[:, -2:].T
    easy = x[np.argsort(second - first)[:3000]]
    report = oarlock.compress(model, easy, recipe="paired-int8", minutes=60).report
    assert "may have been trained on" in " ".join(report.notes)


@pytest.mark.parametrize("recipe", [None, "paired-int8"])
def test_with_no_time_it_falls_back_on_int8(recipe, recwarn):
    small = oarlock.compress(network(), rows(300), budget=0.5, minutes=1e-4, recipe=recipe)
    assert "paired" not in patterns(small)[1:]
    assert "no time" in " ".join(small.report.notes).lower()


def test_any_callable_is_a_metric():
    def changed_signs(original, compressed):
        return np.sign(original[:, 0]) != np.sign(compressed[:, 0])

    model, x = network(), rows(20000, 7)
    small = oarlock.compress(model, rows(1500), metric=changed_signs, budget=0.03)
    assert small.report.drift.name == "drift by changed_signs"
    assert changed_signs(model(x).numpy(), small(x).numpy()).mean() < 0.045
    with pytest.raises(ValueError, match="cannot confirm"):  # none of a few may change by chance
        oarlock.compress(model, rows(100), metric=changed_signs, budget=0.01)
    with pytest.raises(ValueError, match="must be 0 when nothing has changed"):
        oarlock.compress(model, rows(300), metric=lambda a, b: np.mean(a == b))


def test_a_budget_on_accuracy():
    model, x, new = network(nn.Softmax()), rows(3000), rows(20000, 7)

    def labels(x):
        return (np.log(model(x).numpy()) + normal(len(x), 8) / 2).argmax(1)

    small = oarlock.compress(model, {"x": x, "labels": labels(x)}, metric="accuracy", budget=3)
    before, after = (np.mean(one(new).numpy().argmax(1) == labels(new)) for one in (model, small))
    assert before - after < 0.045
    assert set(patterns(small)) != {"dense"}
    assert "accuracy before" in [one.name for one in small.report.agreement[0].figures]


@pytest.mark.parametrize("name", ["bert-script", "gpt2-dynamo", "resnet-script", "vit-dynamo"])
def test_recovery_helps_and_holds_the_masks(name):
    model, new = oarlock.onnx.load(exported(name)), feed_for(name, 200, seed=1)
    samples = feed_for(name, 150)
    options = {"recipe": "2:4-int8", "mask_algo": "wanda", "metric": "relative-error"}
    real = new["attention_mask"] == 1 if name.startswith("gpt2") else slice(None)
    errors = []
    for minutes in (None, 60):
        small = oarlock.compress(model, samples, minutes=minutes, **options)
        errors.append(relative_error(small(**new).numpy()[real], model(**new).numpy()[real]))
        assert "2:4" in patterns(small)
    assert errors[1] < 0.9 * errors[0]
    assert "cut the divergence" in small.report.notes[0]


def test_recovery_that_does_harm_is_dropped(monkeypatch):
    monkeypatch.setattr("oarlock_compress._search.trainer._RATE", 50.0)
    small = oarlock.compress(network(), rows(300), recipe="2:4-int8", minutes=60)
    assert "was dropped" in small.report.notes[0]
    assert small.report.drift.value < 0.3


def test_an_op_without_a_gradient_rule(oarlock_plugins):
    cube = oarlock.extension.Op("test.cube", lambda x: x)

    class Cubing(nn.Layer):
        def forward(self, x):
            return cube(x)

        @oarlock.hookimpl
        def oarlock_kernels(self):
            return {"test.cube": lambda x: x**3}

    oarlock_plugins.register(last := Cubing())
    small = oarlock.compress(network(last), rows(300), budget=0.9)
    assert set(patterns(small)) != {"dense"}
    assert "no gradient reaches" in " ".join(small.report.notes)


def test_an_output_without_gradients():
    class Deciding(nn.Sequential):
        def forward(self, x):
            return super().forward(x).argmax(1)

    model, x = translate(Deciding(*mlp(32, 64, 64, 64, 8)), SPEC), rows(10000, 7)
    small = oarlock.compress(model, rows(1500), budget=0.1)
    assert np.mean(small(x).numpy() != model(x).numpy()) < 0.15


@pytest.mark.parametrize(
    "spec", [InputSpec([1, 32]), InputSpec([4, 32]), InputSpec([32]), InputSpec([None, 32], "float16")]
)
def test_fixed_batches_whole_calls_and_float16(spec):
    model = translate(mlp(32, 32, 32, 8).to(dtype=spec.dtype), [spec])
    small = oarlock.compress(model, rows(200), budget=0.3)
    assert "paired" in patterns(small)
    assert small.report.drift.value < 0.3


def test_a_plugins_recipe_joins_the_search(oarlock_plugins):
    class Half:
        prunes, dtype = False, "float16"

        def __init__(self, values=None):
            self.values = values

        def fit(self, layer):
            return Half(layer.weight.astype("float16")) if layer.weight.shape[1] > 8 else None

        def weight(self):
            return self.values.astype("float32")

        def record(self, x, bias, variable):
            return x @ variable("values", self.values).astype("float32") + bias

        @oarlock.hookimpl
        def oarlock_recipes(self):
            return {"half": self}

    oarlock_plugins.register(Half())
    found = oarlock.compress(network(), rows(300), budget=0.1).report.weights
    assert [(row.recipe, row.dtype) for row in found] == [("half", "float16")] * 3 + [("int8", "int8")]


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "needs calibration samples", {"calibration": None}),
        (ValueError, "above 0", {"budget": 0}),
        (ValueError, "above 0", {"budget": float("nan")}),
        (ValueError, "above 0", {"minutes": "5"}),
        (ValueError, "choose from.*cosine", {"metric": "f1"}),
        (TypeError, "a name or a callable", {"metric": 3}),
        (ValueError, "how much loss of accuracy", {"metric": "accuracy"}),
        (ValueError, "add an array 'labels'", {"metric": "accuracy", "budget": 1}),
        (ValueError, "no output has a rise in perplexity", {"metric": "perplexity"}),
        (TypeError, "a list of batches", {"calibration": [rows(64)]}),
        *(
            (
                ValueError,
                message,
                {"metric": "accuracy", "budget": 5, "calibration": {"x": rows(300), "labels": labels}},
            )
            for message, labels in [
                ("a class from 0 to 7", np.full(300, 8)),
                ("one for each sample", np.zeros(299)),
                ("a label for each sample, not", np.zeros(150)),
                ("finite numbers", np.array(["cat"] * 300)),
            ]
        ),
    ],
)
def test_bad_arguments(error, message, arguments):
    with pytest.raises(error, match=message):
        oarlock.compress(network(), **{"calibration": rows(300)} | arguments)


def test_the_ladder_is_the_convex_hull_of_every_assignment():
    random, names = np.random.default_rng(0), ["a", "b", "c"]
    times = {
        at: {"float32": 10.0, **dict(zip(names, random.permutation([7.0, 4, 2]), strict=True))}
        for at in range(4)
    }
    harms = {at: dict(zip(names, random.random(3), strict=True)) for at in range(4)}
    ladder = Ladder(times, harms, 40)
    for choice in itertools.product(["float32", *names], repeat=4):
        time = sum(times[at][name] for at, name in enumerate(choice)) / 40
        harm = sum(harms[at].get(name, 0) for at, name in enumerate(choice))
        assert harm >= np.interp(time, ladder.times[::-1], ladder.harms[::-1]) - 1e-9
    for rung, time in enumerate(ladder.times):
        chosen = ladder.recipes(rung)
        assert time == pytest.approx(sum(times[at][chosen.get(at, "float32")] for at in times) / 40)


def drafted(model, samples):
    choices = Choices(model, Options(algorithm="mask_1d"))
    fits = choices.fit(choices.allowed(choices.recipes), Calibration(), lambda *_: None, is_draft=True)
    return choices.layers, fits, Judge(model, Batcher(model, samples, None), samples, None)


@pytest.mark.parametrize("last", [nn.Identity, nn.Softmax, lambda: nn.LayerNorm(8)])
def test_a_layers_harm_is_what_changing_it_alone_does(last):
    model, samples = network(last()), {"x": rows(2048)}
    layers, fits, judge = drafted(model, samples)
    harms = measure_harm(layers, fits, judge, judge.batcher.shuffled(samples, np.random.default_rng(0)))
    for matrix, own in fits.items():
        changed = layers.rewritten({matrix: own["int8"]}).model
        measured = judge.measure(changed, SampleSet(samples), smoothly=True).smooth
        assert harms[matrix]["int8"] == pytest.approx(measured, rel=0.3)


@pytest.mark.parametrize("name", ["bert-dynamo", "gpt2-script", "resnet-script"])
def test_the_profile_finds_every_layer_in_every_recipe(name):
    layers, fits, _ = drafted(oarlock.onnx.load(exported(name)), samples := feed_for(name, 4))
    times, whole = measure_times(layers, fits, [[samples]])
    assert all(one > 0 for own in times.values() for one in own.values())
    assert sum(own["float32"] for own in times.values()) < whole


def test_blocks_end_on_the_residual_stream():
    model = oarlock.onnx.load(exported("bert-script"))
    layers = drafted(model, feed_for("bert", 4))[0]
    replay = Replay(model, layers.sites, model.output_values())
    ends = replay.block_ends({site.epilogue.last for site in layers.sites})
    assert len(ends) == 4
    assert {one.spec.shape for one in ends[:3]} == {layers.sites[0].source.spec.shape}
