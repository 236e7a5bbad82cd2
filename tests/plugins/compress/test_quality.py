"""What an output is taken to be, and the report's figures against NumPy, SciPy and scikit-learn."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats
from sklearn.neighbors import NearestNeighbors

import oarlock
from helpers import mlp, normal
from oarlock import nn
from oarlock._cli import main
from oarlock.nn import functional as F
from oarlock.static import InputSpec
from oarlock_compress._quality import intervals
from onnx_helpers import exported, feed_for, run_onnxruntime, write_graph

TEXT = [InputSpec(["b", "s", 16], name="x"), InputSpec(["b", "s"], "int64", "mask")]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oarlock.seed(0)


class Ending(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.body, self.norm, self.function = mlp(16, 32, 16), nn.LayerNorm(16), function

    def forward(self, x, mask):
        return self.function(self, self.body(x), mask.astype("float32").unsqueeze(2))


def texts(count, seed=0):
    lengths = np.random.default_rng(seed).integers(2, 8, (count, 1))
    return {"x": normal(count, 7, 16, seed=seed), "mask": (np.arange(7) < lengths).astype("int64")}


def data(words):
    result = CliRunner().invoke(main, [*words.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def pruned(function, samples, options=""):
    oarlock.jit.save(Ending(function), "model", TEXT)
    np.savez("samples.npz", **samples)
    return data(f"prune model.oarlock --held-out samples.npz -o small.oarlock {options}")


def figures(outcome):
    return {one["name"]: one for one in outcome["agreement"][0]["figures"]}


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda self, h, mask: self.norm(h), ["embedding"]),
        (lambda self, h, mask: (self.norm(h) * mask).sum(1) / mask.sum(1), ["embedding"]),
        (lambda self, h, mask: F.normalize(h[:, 0]), ["embedding"]),
        (lambda self, h, mask: F.softmax(h), ["choices"]),
        (lambda self, h, mask: F.log_softmax(h[:, 0]), ["choices"]),
        (lambda self, h, mask: h.argmax(-1), ["choices"]),
        (lambda self, h, mask: 30 * h[:, 0], ["values"]),
        (lambda self, h, mask: h[:, 0, :1], ["values"]),
        (lambda self, h, mask: (F.sigmoid(h), self.norm(h)), ["values", "embedding"]),
    ],
)
def test_the_kind_of_each_output(function, kinds):
    assert [one["kind"] for one in pruned(function, texts(40))["agreement"]] == kinds


def test_a_trained_classifier_is_known_by_its_logits():
    model, x = mlp(16, 32, 3), oarlock.to_tensor(normal(256, 16))
    optimizer = oarlock.optimizer.Adam(0.02, parameters=model.parameters())
    for _ in range(40):
        F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.step()
        optimizer.clear_grad()
    small = oarlock.compress(model, x, recipe="int8", budget=0.2, input_spec=[InputSpec([None, 16])])
    assert small.report.agreement[0].kind == "choices"


def test_an_embeddings_figures():
    outcome = pruned(lambda self, h, mask: self.norm(h), samples := texts(100))
    before, after = (
        F.normalize(
            (
                oarlock.jit.load(name)(**samples) * oarlock.to_tensor(samples["mask"][..., None], "float32")
            ).sum(1)
        ).numpy()
        for name in ("model", "small")
    )
    cosines, found = (before * after).sum(1), figures(outcome)
    near = [
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(one).kneighbors()[1] for one in (before, after)
    ]
    overlap = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(*near, strict=True)])
    assert found["worst cosine"]["value"] == pytest.approx(cosines.min(), 1e-4)
    assert found["top-10 neighbour overlap"]["value"] == pytest.approx(overlap)
    interval = stats.t.interval(0.95, 99, cosines.mean(), stats.sem(cosines))
    assert [found["mean cosine"][end] for end in ("low", "high")] == pytest.approx(
        interval, abs=float(stats.sem(cosines)) / 2
    )
    assert outcome["agreement"][0]["same_top_choice"] is None
    assert outcome["verdict"].startswith("A drop-in replacement: small.oarlock is")
    assert cosines.mean() > 0.99
    rough = pruned(lambda self, h, mask: self.norm(h), samples, "--keep 1:8")
    assert rough["verdict"].startswith("Not a drop-in replacement")
    assert all(
        one["samples"] == 100 and (one["bound"] or one["low"] <= one["high"]) for one in found.values()
    )


def test_spearman_over_pairs():
    samples, labels = texts(120), np.random.default_rng(0).integers(5, size=60)
    outcome = pruned(
        lambda self, h, mask: self.norm(h[:, 0]), samples | {"labels": labels}, "--metric spearman"
    )
    vectors = [F.normalize(oarlock.jit.load(name)(**samples)).numpy() for name in ("model", "small")]
    before, after = (
        100 * stats.spearmanr((one[::2] * one[1::2]).sum(1), labels).statistic for one in vectors
    )
    assert (outcome["drift"]["value"], outcome["drift"]["samples"]) == (
        pytest.approx(before - after, abs=1e-6),
        60,
    )


def test_a_taggers_accuracy_leaves_out_padding_and_unlabelled_pieces():
    samples, labels = texts(60), np.random.default_rng(0).integers(16, size=(60, 7))
    labels[:, 1] = -100
    outcome = pruned(lambda self, h, mask: F.softmax(h), samples | {"labels": labels}, "--metric accuracy")
    counted = (samples["mask"] == 1) & (labels >= 0)
    choices = [oarlock.jit.load(name)(**samples).numpy().argmax(2) for name in ("model", "small")]
    assert figures(outcome)["accuracy after"]["value"] == pytest.approx(
        (choices[1] == labels)[counted].mean()
    )
    assert outcome["agreement"][0]["same_top_choice"] == pytest.approx(
        np.equal(*choices)[samples["mask"] == 1].mean()
    )


def test_a_language_models_perplexity():
    np.savez("samples.npz", **(feed := feed_for("gpt2", 40)))
    outcome = data(f"prune {exported('gpt2-script')} --held-out samples.npz -o small.onnx")

    def perplexity(path):
        logits = run_onnxruntime(path, feed)[0][:, :-1].astype("float64")
        losses = (
            np.log(np.exp(logits).sum(2))
            - np.take_along_axis(logits, feed["input_ids"][:, 1:, None], 2)[..., 0]
        )
        return np.exp(losses[feed["attention_mask"][:, 1:] == 1].mean())

    before, after = perplexity(exported("gpt2-script")), perplexity("small.onnx")
    assert outcome["drift"]["name"] == "rise in perplexity"
    assert outcome["drift"]["value"] == pytest.approx(after / before - 1, abs=1e-5)
    assert figures(outcome)["perplexity before"]["value"] == pytest.approx(before, 1e-5)


def test_full_agreement_on_a_few_samples_claims_little():
    outcome = pruned(
        lambda self, h, mask: F.softmax(h[:, 0] + 100 * (oarlock.arange(16) == 0).astype("float32")),
        texts(16),
    )
    assert outcome["verdict"].startswith("Too few samples to call it a drop-in replacement")
    assert "0.00% (95% interval 0.00% to 19.36%, on 16 held-out samples)" in outcome["verdict"]


@pytest.mark.parametrize(("events", "count"), [(0, 12), (3, 500), (40, 41)])
def test_the_interval_of_a_share_is_wilsons(events, count):
    expected = stats.binomtest(events, count).proportion_ci(method="wilson")
    assert intervals.of_share(np.arange(count) < events, np.ones(count)) == pytest.approx(expected, abs=1e-4)


def test_choices_that_change_together_count_as_one():
    alone = intervals.of_share(np.arange(50) < 10, np.ones(50))
    assert intervals.of_share(20 * (np.arange(50) < 10), np.full(50, 20)) == pytest.approx(alone)


@pytest.mark.parametrize("count", [2, 3, 4, 8, 100])
def test_students_t(count):
    assert intervals.student(count) == pytest.approx(stats.t.ppf(0.975, count - 1), rel=0.02)


@pytest.mark.parametrize("name", ["bert-script", "resnet-script"])
def test_latency_is_on_the_samples_shapes_and_beside_onnxruntime(name, monkeypatch):
    monkeypatch.setattr("oarlock_compress._timing._CALLS", (8, 8))
    np.savez("samples.npz", **feed_for(name, 40))
    shutil.copy(exported(name), "model.onnx")
    Path("model-inferred.onnx").write_text("a name that onnxruntime uses for a file of its own")
    outcome = data("compress model.onnx --recipe int8 --held-out samples.npz -o small.oarlock")
    assert len(list(Path().iterdir())) == 4
    single, batched = outcome["latency"]
    assert (single["shapes"] > 1) == name.startswith("bert")
    assert {shape[0] for shape in batched["inputs"].values()} == {8}
    assert [one["runner"] for one in single["timings"]] == [
        "before",
        "after",
        "onnxruntime float32",
        "onnxruntime int8",
    ]
    assert all(0 < one["median"] <= one["percentile_99"] for one in single["timings"])


@pytest.mark.parametrize(("options", "sizes"), [("", (1, 128, 129)), ("--size s=4 --size t=20", (4, 16, 20))])
def test_bench_steps_a_decoder(options, sizes):
    text = """g (int64[n, s] ids, float[n, t] mask, float[n, 1, p, 8] past)
        => (float[n, 1, 8] y, float[n, 1, q, 8] now) {
        rows = Gather(table, ids)
        new = Unsqueeze(rows, one)
        now = Concat<axis=2>(past, new)
        flat = Squeeze(now, one)
        wide = Unsqueeze(mask, one)
        y = MatMul(wide, flat)
    }"""
    write_graph("decoder.onnx", text, table=normal(12, 8), one=np.array([1]))
    inputs = data(f"bench decoder.onnx --seconds 0 {options}")[0]["inputs"]
    assert (inputs["ids"][1], inputs["past"][2], inputs["mask"][1]) == sizes
