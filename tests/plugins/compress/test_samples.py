"""Samples as people make them are taken, and those that say too little are refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import oarlock
from helpers import assert_close, mlp, normal
from oarlock._cli import main
from oarlock.incubate import asp
from oarlock.static import InputSpec
from onnx_helpers import run_onnxruntime, write_graph

X = normal(60, 4) @ normal(4, 8, seed=1)
W = normal(8, 8, seed=2)
PRUNE = "prune model.onnx --prune-output-layer -o pruned.onnx --json --calibration"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("float[n, 8] x", "y = MatMul(x, w)")


def write(inputs, body, outputs="float[n, 8] y", **arrays):
    write_graph("model.onnx", f"g ({inputs}) => ({outputs}) {{ {body} }}", w=W, **arrays)


def command(words, code=0):
    result = CliRunner().invoke(main, words.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def prune(*unnamed, **arrays):
    """The outcome, the warnings and the pruned weight."""
    np.savez("samples.npz", *unnamed, **arrays)
    result = command(f"{PRUNE} samples.npz")
    weight = oarlock.onnx.load("pruned.onnx").state_dict()["w"].numpy()
    return json.loads(result.stdout), result.stderr, weight


def refusal(*unnamed, options="", **arrays):
    np.savez("samples.npz", *unnamed, **arrays)
    message = " ".join(command(f"{PRUNE} samples.npz {options}", 1).stderr.split())
    assert not Path("pruned.onnx").exists()
    return message


def assert_fits(weight):
    """The samples have rank 4, so that only a weight that was fitted to them gives their results."""
    assert asp.calculate_density(weight) == 0.5
    assert np.linalg.norm(X @ (weight - W)) < 0.15 * np.linalg.norm(X @ W)


def with_element(value):
    changed = X.astype("float64")
    changed[7, 2] = value
    return changed


DEGENERATE = [
    (X[:1].repeat(60, 0), "all alike"),
    (X[:1] + 1e-5 * normal(60, 8), "all alike"),
    (np.zeros_like(X), "only zeros"),
    (np.tile(X[:5], (12, 1)), "only 5 of the 60 differ"),
    (np.concatenate([X[:1].repeat(200, 0), X]), "mostly duplicates"),
    (X[:6], "too few"),
    (with_element(np.nan), "NaN or infinity in 1 samples, of which the first is number 7"),
    (with_element(-np.inf), "NaN or infinity"),
    (with_element(1e300), "holds 1e.300, which would become inf"),
    (np.array([X[0], X[1, :5]], object), "pad them to one length"),
    (X.astype("complex64"), "not real numbers"),
]


@pytest.mark.parametrize(("x", "cause"), DEGENERATE)
def test_the_command_and_the_function_refuse_alike(x, cause):
    with pytest.raises(ValueError, match=cause):
        raise ValueError(refusal(x=x))
    model = mlp(8, 8)
    with pytest.raises(ValueError, match=cause):
        asp.prune_model(model, mask_algo="sparsegpt", calibration=x)
    assert model[0].weight.numpy().all()


def test_a_reused_buffer_is_seen_across_batches():
    with pytest.raises(ValueError, match="all alike"):
        asp.prune_model(mlp(8, 8), mask_algo="wanda", calibration=[X[:1]] * 60)
    with pytest.raises(ValueError, match="only 8 of the 160 differ"):
        asp.prune_model(mlp(8, 8), mask_algo="wanda", calibration=[X[:8]] * 20)


def test_samples_that_differ_only_in_their_padding_are_duplicates():
    write("float[n, s, 8] x, int64[n, s] mask", "y = MatMul(x, w)", "float[n, s, 8] y")
    x, mask = normal(60, 5, 8), np.tile(np.arange(5) < 3, (60, 1))
    x[:, :3] = x[0, :3]
    assert "only 1 of the 60 differ" in refusal(x=x, mask=mask)


def test_no_held_out_sample_repeats_another():
    once, *_ = prune(x=X)
    twice, warned, _ = prune(x=np.concatenate([X, X[:50]]))
    assert "50 samples in samples.npz repeat others" in warned
    assert (twice["calibration_samples"], twice["agreement"]) == (44, once["agreement"])


@pytest.mark.parametrize(
    ("held_out", "cause"),
    [(X, "repeat these or calibration samples"), (X[:3] + 1, "too few to judge"), (X * 0 + 1, "all alike")],
)
def test_held_out_samples_must_be_fit_to_judge_by(held_out, cause):
    np.savez("other.npz", x=held_out)
    assert cause in refusal(x=X, options="--held-out other.npz")


def test_a_few_long_samples_are_enough():
    write("float[n, s, 8] x", "y = MatMul(x, w)", "float[n, s, 8] y")
    outcome, _, weight = prune(x=normal(4, 256, 4) @ normal(4, 8, seed=1))
    assert outcome["held_out_samples"] == 2
    assert_fits(weight)


def test_constant_inputs_beside_the_data_and_any_dtype_that_converts():
    body = "t = Cast<to=1>(types) m = Cast<to=1>(mask) a = Add(x, t) b = Mul(a, m) y = MatMul(b, w)"
    write("float[n, 8] x, int64[n, 1] types, int64[n, 1] mask", body)
    *_, weight = prune(x=X.astype(">f8"), types=np.zeros((60, 1), "int32"), mask=np.ones((60, 1), bool))
    assert_fits(weight)


@pytest.mark.parametrize(
    ("onnx_type", "value", "dtype"),
    [
        ("int64", 1.5, "float64"),
        ("int32", 2**31, "int64"),
        ("int64", 2**63, "uint64"),
        ("uint8", -1, "int8"),
        ("bool", 2, "int64"),
        ("float", 2**24 + 1, "int64"),
        ("float16", 70000, "float32"),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused_by_name(onnx_type, value, dtype):
    write(f"{onnx_type}[n, 8] x", "c = Cast<to=1>(x) y = MatMul(c, w)")
    x = (X > 0).astype(dtype)
    x[3, 3] = value
    assert f"'x' in samples.npz holds {x[3, 3]}, which would become" in refusal(x=x)


@pytest.mark.parametrize(
    ("unnamed", "arrays", "named"),
    [
        ((), {"x": X, "y": np.arange(60), "texts": np.array(["a", None], object)}, "['y', 'texts']"),
        ((X,), {}, ""),
        ((np.arange(60), X), {}, "['arr_0']"),
        ((), {"features": X, "labels": np.arange(60)}, "['labels']"),
        ((), {"x": X[:, None]}, ""),
    ],
)
def test_extra_and_unnamed_arrays(unnamed, arrays, named):
    *_, warned, weight = prune(*unnamed, **arrays)
    assert (f"{named} in samples.npz are left out" in warned) == bool(named)
    assert_fits(weight)


def test_an_array_is_never_guessed_and_loose_samples_get_advice():
    assert "lacks ['x']" in refusal(a=X, b=X + 1)
    assert "pad them" in refusal(*(X[0, :length] for length in range(1, 8)))


def test_an_npy_file():
    np.save("x.npy", X.astype("float64"))
    command(f"{PRUNE} x.npy")
    assert_fits(run_onnxruntime("pruned.onnx", {"x": np.eye(8, dtype="float32")})[0])
    assert "x [8, 8]" in command("bench model.onnx --seconds 0 --samples x.npy").stdout


def test_an_empty_cache():
    body = "p = MatMul(x, w) present = Concat<axis=2>(past, p) y = ReduceMean<keepdims=0>(present, axes)"
    inputs, outputs = (
        "float[n, 3, s, 8] x, float[n, 3, p, 8] past",
        "float[n, 8] y, float[n, 3, t, 8] present",
    )
    write(inputs, body, outputs, axes=np.array([1, 2]))
    *_, weight = prune(x=np.tile(X[:, None, None], (1, 3, 2, 1)), past=np.zeros((60, 3, 0, 8)))
    assert_fits(weight)
    command("bench model.onnx --seconds 0 --samples samples.npz")


@pytest.mark.parametrize(
    ("inputs", "body", "arrays"),
    [
        ("float[1, 8] x", "y = MatMul(x, w)", {}),
        ("float[n, 8] x", "r = Reshape(x, s) y = MatMul(r, w)", {"s": np.array([1, 8])}),
        ("float[n, 8] x", "r = Reshape(x, s) y = MatMul(r, w)", {"s": np.array([1, -1])}),
        ("float[n, 8] x", "r = ReduceMean(x, s) y = MatMul(r, w)", {"s": np.array([0])}),
        ("float[8] x", "r = Unsqueeze(x, s) y = MatMul(r, w)", {"s": np.array([0])}),
    ],
)
def test_a_model_that_only_runs_at_batch_one(inputs, body, arrays):
    write(inputs, body, "float[1, 8] y", **arrays)
    outcome, _, weight = prune(x=X)
    assert_fits(weight)
    assert (outcome["calibration_samples"], len(outcome["agreement"][0]["sample_errors"])) == (44, 16)
    command("bench model.onnx --seconds 0 --samples samples.npz")


def test_the_summary_names_the_method_that_each_weight_got():
    write("float[n, 8] x", "p = MatMul(x, w) z = Sub(p, p) q = MatMul(z, v) y = Add(p, q)", v=W + 1)
    outcome, *_ = prune(x=X)
    assert {row["name"]: row["mask_algo"] for row in outcome["weights"]} == {"w": "sparsegpt", "v": "mask_1d"}
    assert "With mask_1d: v." in command(f"{PRUNE} samples.npz".replace("--json", "")).stdout


@pytest.mark.parametrize("kind", ["Layer", "loaded", "loaded at batch 1", "Program"])
def test_the_function_converts_and_leaves_labels_out(kind):
    def build():
        return oarlock.nn.Linear(8, 8, oarlock.nn.initializer.Assign(W))

    asp.prune_model(expected := build(), mask_algo="sparsegpt", calibration=X)
    model, batch = build(), (X.astype("float64"), np.arange(60))
    if kind == "Program":
        with oarlock.static.program_guard(
            model := oarlock.static.Program(), start := oarlock.static.Program()
        ):
            build()(oarlock.static.data("x", [None, 8]))
        oarlock.static.Executor().run(start)
        batch = dict(zip(("x", "labels"), batch, strict=True))
    elif kind != "Layer":
        oarlock.jit.save(model, "model", [InputSpec([1 if "1" in kind else None, 8])])
        model = oarlock.jit.load("model")
    with pytest.warns(UserWarning, match=r"leaves out \['(labels|input_1)'\]"):
        asp.prune_model(model, mask_algo="sparsegpt", calibration=[batch])
    weight, _ = model.all_parameters() if kind == "Program" else model.parameters()
    assert_close(weight, expected.weight, 1e-3)
