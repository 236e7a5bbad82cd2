"""What `oarlock.compress` makes of a model's graph."""

import gc
import json
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import oarlock
from helpers import assert_close, mlp, normal, without_plugin
from int8_helpers import int8_nodes, relative_error
from oarlock import nn
from oarlock.extension.devices import host_array
from oarlock.extension.files import translate
from oarlock.incubate import asp
from oarlock.nn import functional as F
from oarlock.static import InputSpec
from oarlock_quant.quantizing import Layers, int8_weights
from onnx_helpers import exported, feed_for

DATA = Path(__file__).parents[2] / "data"


@pytest.fixture(autouse=True)
def _on_numpy(oarlock_plugins):
    oarlock_plugins.unregister(name="native")


class Formula(nn.Layer):
    """`function(x, *weights)`."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.count = function, len(shapes)
        for index, shape in enumerate(shapes):
            setattr(self, f"w{index}", oarlock.create_parameter(shape, "float32"))
            getattr(self, f"w{index}").set_value(normal(*shape, seed=index + 1))

    def forward(self, x):
        return self.function(x, *(getattr(self, f"w{index}") for index in range(self.count)))


def spec_of(x):
    return [InputSpec([None, *x.shape[1:]], x.dtype, "x")]


def checked(layer, x, calibration=None, tolerance=0.03):
    """In int8, once it is known to give what `layer` does."""
    model = oarlock.compress(layer, calibration, recipe="int8", input_spec=spec_of(x))
    result, expected = model(x), layer.eval()(oarlock.to_tensor(x))
    assert result.dtype == expected.dtype
    assert relative_error(result, expected) < tolerance
    return model


def ops(model):
    return Counter(node.op.name for node in model.program().nodes)


def refusals(layer, spec):
    model = translate(layer, spec)
    return list(Layers(model, model.parameters()).rewritten({}).refusals.values())


@pytest.mark.parametrize(
    ("function", "shapes", "products"),
    [
        (lambda x, w: x @ w.T, [(5, 8)], 1),
        (lambda x, w, b: b - x.matmul(w, transpose_y=True) / 3, [(5, 8), (5,)], 1),
        (lambda x, w, b: w @ x + b, [(5, 6), (5, 1)], 1),
        (lambda x, w: w.matmul(x, transpose_x=True, transpose_y=True), [(8, 5)], 1),
        (lambda x, w: x.matmul(w, transpose_x=True), [(6, 5)], 1),
        (lambda x, w: x.astype("float16") @ w.astype("float16"), [(8, 5)], 1),
        (lambda x, w: x @ w[:, :4] * (x @ w[:, 4:]), [(8, 8)], 2),
        (lambda x, u, v: x @ oarlock.concat([u, v], 1), [(8, 3), (8, 2)], 1),
        (lambda x, w: x @ (w / w.norm(2, 0)), [(8, 5)], 1),
        (lambda x, w: x @ w.expand([x.shape[0], 8, 5]), [(8, 5)], 1),
        (lambda x, w: (x @ w).tanh() @ w.T, [(8, 5)], 2),
        (lambda x, w: F.linear(x, w, x.sum([0, 1])[:5]), [(8, 5)], 1),
        (lambda x, w, b: (x.reshape([-1, 8]) @ w).reshape([-1, 6, 5]) + b, [(8, 5), (5,)], 1),
        (lambda x, w, b: x @ w + b, [(8, 6), (6, 1)], 1),
        (lambda x, w, b: (y := x @ w) * (y + b), [(8, 5), (5,)], 1),
    ],
)
def test_a_weight_is_found_however_it_is_read(function, shapes, products):
    for calibration in (None, normal(40, 6, 8)):
        model = checked(Formula(function, *shapes), normal(4, 6, 8), calibration)
        assert (ops(model)["quant.linear"], ops(model)["matmul"]) == (products, 0)
        assert "w0" not in model.state_dict()


def test_the_bias_and_batch_norm_are_folded():
    layer = nn.Sequential(nn.Conv2D(5, 7, 3, 2, 1), nn.BatchNorm2D(7), nn.ReLU(), nn.Conv2D(7, 4, 1))
    for index, tensor in enumerate(layer[1].state_dict().values()):
        tensor.set_value(normal(7, seed=index) if index < 2 else np.exp(normal(7, seed=index)))
    for calibration in (None, normal(8, 5, 6, 6)):
        model = checked(layer, normal(2, 5, 6, 6), calibration)
        assert ops(model) == {"quant.conv2d": 2, "relu": 1}
        assert not model.parameters()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_products_of_one_input_share_it_and_its_smoothing(dtype, tmp_path):
    def function(x, *weights):
        return sum(x.astype(dtype).reshape([-1, 8]) @ one.astype(dtype) for one in weights)

    samples = normal(64, 2, 8) * np.array([30, *[1] * 7], "float32")
    oarlock.jit.save(checked(Formula(function, *[(8, 8)] * 3), samples[:4], samples), tmp_path / "model")
    model = oarlock.jit.load(tmp_path / "model")
    assert len(nodes := int8_nodes(model)) == 3
    assert len({node.inputs[:2] for node in nodes}) == 1
    assert model.state_dict()["w0:smoothing"].numpy().argmin() == 0


def test_a_weight_that_is_used_twice_is_stored_once():
    layer = Formula(lambda x, w: (x @ w).tanh() @ w, (8, 8))
    first, second = int8_nodes(checked(layer, normal(4, 8), normal(64, 8)))
    assert first.inputs[1:] == second.inputs[1:]


def test_a_table_is_int8_by_row_even_when_tied():
    layer = Formula(lambda ids, table: F.embedding(ids, table, padding_idx=3) @ table.T, (1024, 16))
    model = checked(layer, np.arange(12).reshape(2, 6))
    assert not model(np.array([[3] * 6])).numpy().any()
    state = model.state_dict()
    assert (state["w0:rows"].dtype, state["w0:row_scales"].shape) == (oarlock.int8, [1024, 1])
    assert (np.abs(state["w0:rows"].numpy()).max(1) == 127).all()
    assert not model.parameters()
    with pytest.raises(IndexError):
        model(np.array([[1024] * 6]))


@pytest.mark.parametrize(
    ("layer", "spec", "reason"),
    [
        (lambda: nn.Conv2D(8, 8, 3, groups=8), InputSpec([None, 8, 5, 5]), "grouped"),
        (lambda: nn.Conv1D(8, 8, 3), InputSpec([None, 8, None]), "over a sequence"),
        (lambda: nn.Conv2D(1, 8, (3, 16)), InputSpec([None, 1, 20, 16]), "over a sequence"),
        (lambda: nn.Conv2D(1, 8, 3), InputSpec([None, 1, None, 16]), "over a sequence"),
        (lambda: Formula(oarlock.matmul, (2, 8, 4)), InputSpec([2, None, 8]), "a stack of matrices"),
        (lambda: nn.Linear(65540, 1), InputSpec([None, 65540]), "could overflow"),
        (lambda: nn.Embedding(10, 16), InputSpec([None], "int64"), "too small"),
        (
            lambda: Formula(lambda ids, table: table[ids] + table[0], (1024, 16)),
            InputSpec([None], "int64"),
            "reads as floats",
        ),
    ],
)
def test_what_stays_float_has_a_reason(layer, spec, reason):
    (found,) = refusals(layer(), [spec])
    assert reason in found
    with pytest.raises(ValueError, match=f"(?s)nothing was quantized.*{reason}"):
        oarlock.compress(layer(), recipe="int8", input_spec=[spec])


def test_a_pointwise_convolution_over_a_sequence_ignores_padding():
    x, spec = normal(2, 8, 9), [InputSpec([None, 8, None])]
    model = oarlock.compress(nn.Conv1D(8, 4, 1), recipe="int8", input_spec=spec)
    assert ops(model)["add"] == 0
    np.testing.assert_array_equal(model(x).numpy()[:1, :, :4], model(x[:1, :, :4]).numpy())


@pytest.mark.parametrize("name", ["bert-dynamo", "gpt2-script", "resnet-script", "vit-dynamo"])
def test_exported_models(name):
    feed, dense = feed_for(name.partition("-")[0], 40), oarlock.onnx.load(exported(name))
    model = oarlock.compress(exported(name), feed, recipe="int8")
    assert relative_error(model(**feed), dense(**feed)) < 0.03
    assert ops(model)["linear"] == ops(model)["conv2d"] == 0
    assert (model.input_spec, model.output_names) == (dense.input_spec, dense.output_names)


@pytest.mark.parametrize("recipe", ["int8", "2:4-int8", "paired-int8"])
def test_a_model_that_comes_pruned_keeps_its_zeros(recipe):
    layer = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    asp.prune_model(layer)
    x = normal(200, 16) @ normal(16, 16)
    model = oarlock.compress(layer, x, recipe=recipe, input_spec=spec_of(x))
    assert [one.pattern for one in int8_weights(model)] == ["2:4", "2:4"]
    assert relative_error(model(x), layer(oarlock.to_tensor(x))) < 0.02


def test_the_given_model_is_left_alone_and_not_kept():
    layer = translate(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), [InputSpec([None, 8])])
    x = normal(64, 8)
    before, weight = layer(x).numpy(), weakref.ref(host_array(layer.parameters()[0]))
    model = oarlock.compress(layer, [x[:32], x[32:]], recipe="2:4-int8", prune_output_layer=True)
    optimizer = oarlock.optimizer.SGD(1.0, parameters=model.train().parameters())
    model(leaf := oarlock.to_tensor(x, stop_gradient=False))[:, 0].sum().backward()
    optimizer.step()
    assert leaf.grad.numpy().any()
    np.testing.assert_array_equal(layer(x).numpy(), before)
    del layer
    gc.collect()
    assert weight() is None


def test_stated_requirements_outlive_their_node():
    def function(x, w):
        return oarlock.extension.require_shape(x @ w, (3, 4), "it takes three rows") * 2

    model = checked(Formula(function, (8, 4)), normal(3, 8))
    with pytest.raises(ValueError, match="three rows"):
        model(normal(2, 8))


def test_bad_arguments():
    layer, spec = mlp(8, 8, 4), [InputSpec([None, 8])]
    for error, message, arguments in [
        (ValueError, "paired-int8", {"recipe": "int4"}),
        (ValueError, "prunes nothing", {"mask_algo": "wanda"}),
        (ValueError, "wanda needs calibration", {"recipe": "2:4-int8", "mask_algo": "wanda"}),
        (ValueError, "input_spec must list", {"input_spec": None}),
        (ValueError, "matches nothing", {"exclude": "head"}),
        (ValueError, "NaN", {"calibration": normal(64, 8) * np.nan}),
        (ValueError, "too few", {"calibration": normal(3, 8), "recipe": "2:4-int8"}),
        (ValueError, "The model expects", {"calibration": normal(64, 9)}),
        (ValueError, "no batches", {"calibration": []}),
        (ValueError, "give calibration", {"mask_input": "mask"}),
        (TypeError, "exclude takes names", {"exclude": [layer]}),
        (TypeError, "exclude takes names", {"exclude": None}),
        (TypeError, "path, a name, a Layer or a torch module, not int", {"model": 3}),
    ]:
        with pytest.raises(error, match=message) as caught:
            oarlock.compress(**{"model": layer, "recipe": "int8", "input_spec": spec} | arguments)
        assert "pruned" not in str(caught.value)
    with pytest.raises(ValueError, match="quantized already"):
        oarlock.compress(oarlock.compress(layer, recipe="int8", input_spec=spec), recipe="int8")
    with without_plugin("quant"), pytest.raises(ValueError, match="needs the quant plugin"):
        oarlock.compress(layer, recipe="int8", input_spec=spec)
    layer.parameters()[0].set_value(np.full((8, 8), np.inf, "float32"))
    with pytest.raises(ValueError, match="holds NaN or infinity"):
        oarlock.compress(layer, recipe="int8", input_spec=spec)


def test_a_stored_int8_model_still_opens():
    model = oarlock.jit.load(DATA / "model-v2-int8.oarlock")
    recorded = json.loads((DATA / "model-v2-int8.json").read_text())
    assert {(node.op.name, node.attributes["pattern"]) for node in int8_nodes(model)} == {
        (op, pattern) for op in ("quant.linear", "quant.conv2d") for pattern in ("dense", "2:4", "paired")
    }
    assert_close(model(np.array(recorded["input"], "float32")), np.array(recorded["output"]))
