"""`oarlock compress`, as a user calls it."""

import importlib
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

import oarlock
from helpers import mlp, most_in_a_group, normal
from int8_helpers import relative_error
from oarlock import nn
from oarlock._cli import main
from oarlock.static import InputSpec
from oarlock_onnx._files import KINDS_KEY
from onnx_helpers import exported, feed_for, run_onnxruntime

QUERY = "bert.encoder.layer.0.attention.self.query.weight"


@pytest.fixture(autouse=True)
def _in_a_folder_with_bert(tmp_path, monkeypatch, oarlock_plugins):
    oarlock_plugins.unregister(name="native")
    monkeypatch.chdir(tmp_path)
    shutil.copy(exported("bert-script"), "bert.onnx")
    np.savez("samples.npz", **feed_for("bert", 64))


def run(command, succeeds=True):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return " ".join((result.stdout if succeeds else result.stderr).split())


def data(command):
    return json.loads(run(f"{command} --json"), parse_constant=pytest.fail)


def rows_of(outcome):
    return {row["name"]: row for row in outcome["weights"]}


@pytest.mark.parametrize(
    ("recipe", "pattern"), [("int8", None), ("2:4-int8", "2:4"), ("paired-int8", "paired 2:4")]
)
def test_each_recipe(recipe, pattern):
    np.savez("other.npz", **(feed := feed_for("bert", 20, seed=1)))
    outcome = data(
        f"compress bert.onnx --recipe {recipe} --calibration samples.npz --held-out other.npz "
        "-o small.oarlock --exclude *.pooler"
    )
    rows, model = rows_of(outcome), oarlock.jit.load("small")
    assert (outcome["recipe"], outcome["keep"]) == (recipe, pattern)
    assert (rows[QUERY]["dtype"], rows[QUERY]["pattern"]) == ("int8", pattern)
    assert (rows["classifier.weight"]["dtype"], rows["classifier.weight"]["pattern"]) == ("int8", None)
    assert ("the output layer" in str(rows["classifier.weight"]["note"])) == bool(pattern)
    assert rows["bert.pooler.dense.weight"]["skipped"] == "excluded by '*.pooler'"
    assert model.state_dict()["bert.pooler.dense.weight"].dtype == "float32"
    assert QUERY not in model.state_dict()
    error = relative_error(model(**feed), run_onnxruntime("bert.onnx", feed)[0])
    assert outcome["agreement"][0]["relative_error"] == pytest.approx(error, rel=0.05)
    assert error < (0.5 if pattern else 0.02)
    inspected = rows_of(data("inspect small.oarlock"))[QUERY]
    assert [inspected[key] for key in ("dtype", "pattern", "shape", "kernel")] == [
        rows[QUERY][key] for key in ("dtype", "pattern", "shape", "kernel")
    ]
    same = oarlock.compress("bert.onnx", "samples.npz", recipe=recipe, exclude="*.pooler")
    assert relative_error(same(**feed), model(**feed)) < 1e-6


def test_the_report_and_the_other_commands():
    text = run("compress bert.onnx --recipe paired-int8 --permute -o small.oarlock --report page.html")
    for expected in (
        "Quality not measured",
        "(13 to paired-int8, 1 to int8)",
        "Add --calibration",
        "have no kernel here",
    ):
        assert expected in text
    assert "compressed to paired-int8" in Path("page.html").read_text("utf-8")
    assert "are pruned, and 14 are int8" in run("inspect small.oarlock")
    assert len(data("bench bert.onnx small.oarlock --seconds 0 --batch 1 --size sequence=8")) == 2
    for again in ("prune", "compress --recipe int8"):
        assert "quantized already" in run(f"{again} small.oarlock -o again.oarlock", succeeds=False)


def test_the_report_names_the_native_kernels(oarlock_plugins):
    oarlock_plugins.register(importlib.import_module("oarlock_native._plugin"), "native")
    oarlock.jit.save(mlp(64, 64, 16), "net", [InputSpec([1, 64])])
    rows = data("compress net.oarlock --recipe paired-int8 -o small.oarlock")["weights"]
    assert [row["kernel"].partition(" product")[0] for row in rows] == [
        "native paired int8",
        "native dense int8",
    ]


def test_a_float_copy_that_stays_is_reported():
    class Regularised(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.weight.square().sum() * x.sum()

    oarlock.jit.save(Regularised(8, 4), "net", [InputSpec([1, 8])])
    assert "a float copy stays" in run("compress net.oarlock --recipe int8 -o small.oarlock")


def test_prune_can_pair():
    assert data("prune bert.onnx --paired --calibration samples.npz -o small.oarlock")["keep"] == "paired 2:4"
    kept = oarlock.jit.load("small").state_dict()[QUERY].numpy() != 0
    assert kept.mean() == 0.5
    np.testing.assert_array_equal(kept[:, ::2], kept[:, 1::2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o small.oarlock", "the search needs samples"),
        ("-o small.oarlock --recipe int8 --permute", "leave out --permute"),
        ("-o small.oarlock --recipe int8 --exclude *", "nothing was quantized"),
        ("-o small.onnx --recipe int8", "add --calibration"),
    ],
)
def test_refusals(options, message):
    assert message in run(f"compress bert.onnx {options}", succeeds=False)
    assert not list(Path().glob("small.*"))


@pytest.mark.parametrize(
    ("options", "pattern", "note"),
    [
        ("--recipe paired-int8 -o small.oarlock", None, "too few rows of samples to prune"),
        ("--recipe 2:4-int8 -o small.onnx", None, "too few rows of samples to prune"),
        ("--recipe int8 -o small.onnx", None, "too few rows of samples to calibrate"),
        ("--recipe 2:4-int8 --mask-algo mask_1d -o small.oarlock", "2:4", "too few rows of samples to cal"),
    ],
)
def test_a_layer_with_too_few_rows_does_not_stop_the_others(options, pattern, note):
    pool = nn.AdaptiveAvgPool2D(1)
    layer = nn.Sequential(nn.Conv2D(8, 16, 1), pool, nn.Conv2D(16, 16, 1), nn.Flatten(), nn.Linear(16, 4))
    oarlock.jit.save(layer, "net", [InputSpec([None, 8, 2, 2], "float32", "x")])
    np.save("images.npy", normal(36, 8, 2, 2))
    outcome = data(f"compress net.oarlock --calibration images.npy {options}")
    first, pooled, head = outcome["weights"]
    assert (first["pattern"], first["note"]) == (outcome["keep"], None)
    assert (pooled["dtype"], pooled["pattern"]) == ("int8", pattern)
    assert pooled["note"].startswith(note)
    assert "too few rows" in head["note"]
    assert outcome["agreement"][0]["relative_error"] < (1 if outcome["keep"] else 0.1)


@pytest.mark.parametrize("op", ["DequantizeLinear", "QuantizeLinear", "MatMulInteger"])
def test_another_tools_quantized_model_is_refused_as_such(op):
    body = {
        "DequantizeLinear": "w = DequantizeLinear(levels, scale) y = MatMul(x, w)",
        "QuantizeLinear": "q = QuantizeLinear(real, scale) w = DequantizeLinear(q, scale) y = MatMul(x, w)",
        "MatMulInteger": "q = Cast<to=2>(x) sums = MatMulInteger(q, levels) y = Cast<to=1>(sums)",
    }[op]
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> net (float[1, 2] x) => (float[1, 2] y) '
        "<uint8[2, 2] levels = {1, 2, 3, 4}, float[2, 2] real = {1, 2, 3, 4}, float scale = {0.5}> "
        f"{{ {body} }}"
    )
    onnx.helper.set_model_props(model, {KINDS_KEY: "{}"})  # as if oarlock had exported the original
    onnx.save(model, "theirs.onnx")
    for command in ("prune", "compress --recipe int8"):
        assert "quantized already" in run(f"{command} theirs.onnx -o again.oarlock", succeeds=False)


def test_an_infinite_bias_stays_infinite_in_qdq():
    layer = nn.Linear(8, 3)
    layer.bias.set_value(np.array([1, -np.inf, 0], "float32"))
    oarlock.jit.save(layer, "net", [InputSpec([None, 8], "float32", "x")])
    np.save("rows.npy", x := normal(64, 8))
    run("compress net.oarlock --recipe int8 --calibration rows.npy -o small.onnx")
    result = run_without_saturation("small.onnx", {"x": x[:2]})
    np.testing.assert_allclose(result, layer(oarlock.to_tensor(x[:2])).numpy(), atol=0.1)


def optimised_ops(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load("optimised.onnx").graph.node)


def run_without_saturation(path, feed):
    """Without VNNI, onnxruntime's default kernels saturate on weights of 8 bits."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, feed)[0]


def test_a_qdq_transformer_runs_on_onnxruntimes_int8_kernels():
    np.savez("other.npz", **(feed := feed_for("bert", 20, seed=1)))
    command = (
        "compress bert.onnx --recipe 2:4-int8 --calibration samples.npz --held-out other.npz -o small.onnx"
    )
    outcome = data(command)
    onnx.checker.check_model(written := onnx.load("small.onnx"), full_check=True)
    (values,) = (
        numpy_helper.to_array(one) for one in written.graph.initializer if one.name == f"{QUERY}:values"
    )
    assert (values.dtype, most_in_a_group(values)) == ("int8", 2)
    ops = optimised_ops("small.onnx")
    assert ops["MatMulIntegerToFloat"] + ops["QGemm"] == 14
    error = relative_error(run_without_saturation("small.onnx", feed), run_onnxruntime("bert.onnx", feed)[0])
    assert outcome["agreement"][0]["relative_error"] == pytest.approx(error, rel=0.05)
    assert outcome["latency"] == []
    assert rows_of(data("inspect small.onnx"))[QUERY]["pattern"] == "2:4"
    assert "quantized already" in run("prune small.onnx -o again.onnx", succeeds=False)


def test_a_qdq_product_of_fixed_sizes_does_too():
    layer = nn.Linear(8, 4)
    layer.bias.set_value(normal(4))
    oarlock.jit.save(layer, "net", [InputSpec([2, 3, 8], "float32", "x")])
    np.save("rows.npy", normal(64, 3, 8))
    run("compress net.oarlock --recipe int8 --calibration rows.npy -o small.onnx")
    assert optimised_ops("small.onnx")["QGemm"] == 1
    result = run_without_saturation("small.onnx", {"x": (x := normal(2, 3, 8))})
    assert relative_error(result, layer(oarlock.to_tensor(x))) < 0.03


def test_a_qdq_convolution_does_too_even_with_a_dead_channel():
    layer = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.Conv2D(8, 4, 1))
    layer[1].weight.set_value(np.array([0, 1e-12, *[1] * 6], "float32"))
    layer[1].bias.set_value(np.full(8, 0.5, "float32"))
    oarlock.jit.save(layer, "net", [InputSpec([None, 3, 8, 8], "float32", "x")])
    np.save("images.npy", normal(64, 3, 8, 8))
    text = run("compress net.oarlock --recipe int8 --calibration images.npy -o small.onnx")
    assert "Latency was not measured" in text
    assert optimised_ops("small.onnx")["QLinearConv"] == 2
    result = run_without_saturation("small.onnx", {"x": (x := normal(4, 3, 8, 8))})
    assert relative_error(result, layer.eval()(oarlock.to_tensor(x))) < 0.03
    assert relative_error(result, oarlock.onnx.load("small.onnx")(x)) < 0.002
