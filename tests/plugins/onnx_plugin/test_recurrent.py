"""RNN, GRU and LSTM, against onnxruntime and finite differences."""

import numpy as np
import onnx
import pytest
from oarlock.onnx import UnsupportedModelError

import oarlock
from helpers import assert_close, finite_differences, kernels, leaf, normal, without_plugin
from oarlock import nn
from oarlock.static import InputSpec
from onnx_helpers import run_onnxruntime
from op_cases import direction
from recurrent_cases import feed_of, write_layer

BOTH = {"direction": "bidirectional"}
FORMS = {
    "rnn": ("RNN", {"optional": ""}),
    "rnn-everything": (
        "RNN",
        {"optional": "B lengths h", "clip": 0.7, "activations": ["Relu", "Tanh"], **BOTH},
    ),
    "gru": ("GRU", {"linear_before_reset": 1, "direction": "reverse"}),
    "gru-everything": ("GRU", {"optional": "B lengths h", "linear_before_reset": 1, "clip": 0.9, **BOTH}),
    "gru-reset-first": ("GRU", {"optional": "B lengths h", **BOTH}),
    "lstm": ("LSTM", {}),
    "lstm-everything": ("LSTM", {"optional": "B lengths h c P", "clip": 0.8, **BOTH}),
    "lstm-coupled": ("LSTM", {"optional": "B c P", "input_forget": 1}),
    "lstm-activations": (
        "LSTM",
        {
            "activations": ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "Elu", "Affine"],
            "activation_alpha": [0.3, 1.2, 0.8, 0.5],
            "activation_beta": [0.4, 0.7, 0.1],
            **BOTH,
        },
    ),
    "gru-activations": (
        "GRU",
        {
            "activations": ["Sigmoid", "LeakyRelu", "ThresholdedRelu", "Softplus"],
            "activation_alpha": [0.2, 0.4],
            **BOTH,
        },
    ),
}
QUICK = ("gru-reset-first", "lstm-everything")
each_form = pytest.mark.parametrize("form", FORMS)
some_forms = pytest.mark.parametrize(
    "form", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in FORMS]
)


def written(tmp_path, form, **more):
    op, options = FORMS[form]
    return write_layer(tmp_path / "layer.onnx", op, **options | more)


def assert_all_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, tolerance)


@each_form
def test_the_reference_agrees_with_onnxruntime(form, tmp_path):
    with without_plugin("native"):
        model = oarlock.onnx.load(path := written(tmp_path, form))
        assert_all_close(model(**(feed := feed_of(model, 4, 3))), run_onnxruntime(path, feed))


@some_forms
def test_one_native_call_serves_every_length_and_batch(form, tmp_path):
    model = oarlock.onnx.load(path := written(tmp_path, form, hidden=70))
    for length, batch in [(1, 1), (9, 1), (6, 130)]:
        assert_all_close(model(**(feed := feed_of(model, length, batch))), run_onnxruntime(path, feed), 3e-5)
    assert all(kernel.startswith("native") for kernel in kernels(model.plan()))
    assert "native dense recurrence" in kernels(model.plan())


def test_the_batch_may_come_first(tmp_path, engine):
    model = oarlock.onnx.load(written(tmp_path, "lstm-everything", layout=1))
    feed = feed_of(model, 4, 3)
    swapped = {name: one.swapaxes(0, 1) if one.ndim > 1 else one for name, one in feed.items()}
    y, *states = run_onnxruntime(written(tmp_path, "lstm-everything"), swapped)
    assert_all_close(model(**feed), [y.transpose(2, 0, 1, 3), *(one.swapaxes(0, 1) for one in states)])


@pytest.mark.parametrize(("length", "batch"), [(0, 2), (3, 0)])
def test_nothing_to_do(length, batch, tmp_path, engine):
    model = oarlock.onnx.load(written(tmp_path, "lstm", optional="h"))
    y, h, c = model(**(feed := feed_of(model, length, batch)))
    assert (y.shape, c.shape) == ([length, 1, batch, 5], [1, batch, 5])
    np.testing.assert_array_equal(h, feed["h"])


def results_and_gradients(model, feed):
    inputs = {name: one if name == "lengths" else leaf(one) for name, one in feed.items()}
    result = oarlock.concat([one.flatten() for one in model.train()(**inputs)])
    wanted = [*(one for name, one in inputs.items() if name != "lengths"), *model.parameters()]
    return [result, *oarlock.grad(result, wanted, oarlock.to_tensor(direction(result.shape), result.dtype))]


@each_form
def test_gradients_along_a_random_direction(form, tmp_path):
    model = oarlock.onnx.load(written(tmp_path, form, dtype="float64"))
    feed, parameters = feed_of(model, 3, 3), model.parameters()
    assert {one.name for one in parameters} == {
        one.name for one in onnx.load(tmp_path / "layer.onnx").graph.initializer
    }
    names = [name for name in feed if name != "lengths"]
    starts = [*map(feed.get, names), *(one.numpy() for one in parameters)]
    ways = [normal(*one.shape, seed=9) for one in starts]

    def moved(amounts):
        arrays = [start + amount * way for start, amount, way in zip(starts, amounts, ways, strict=True)]
        for parameter, array in zip(parameters, arrays[len(names) :], strict=True):
            parameter.set_value(array)
        return np.concatenate(
            [one.numpy().ravel() for one in model.eval()(**feed | dict(zip(names, arrays, strict=False)))]
        )

    _, *gradients = results_and_gradients(model, feed)
    slopes = [(gradient.numpy() * way).sum() for gradient, way in zip(gradients, ways, strict=True)]
    np.testing.assert_allclose(slopes, finite_differences(moved, [np.zeros(len(ways))], 0, direction), 1e-5)


@pytest.mark.slow
@each_form
def test_native_gradients_agree_with_the_reference(form, tmp_path):
    model = oarlock.onnx.load(written(tmp_path, form, hidden=70))
    with without_plugin("native"):
        expected = results_and_gradients(model, feed := feed_of(model, 7, 9))
    assert_all_close(results_and_gradients(model, feed), expected, 1e-4)


@each_form
def test_files_keep_the_layer(form, tmp_path):
    with without_plugin("native"):
        model = oarlock.onnx.load(written(tmp_path, form))
        expected = model(**(feed := feed_of(model, 4, 3)))
        oarlock.jit.save(model, tmp_path / "saved")
        oarlock.onnx.export(model, tmp_path / "again")
        assert_all_close(oarlock.jit.load(tmp_path / "saved")(**feed), expected)
        assert_all_close(run_onnxruntime(tmp_path / "again.onnx", feed), expected)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.SimpleRNN(3, 5, 2, activation="relu"),
        lambda: nn.GRU(3, 5, direction="bidirect"),
        lambda: nn.LSTM(3, 5, direction="bidirect"),
        lambda: nn.LSTM(3, 5, direction="bidirect", proj_size=2),
    ],
)
@pytest.mark.parametrize("has_lengths", [False, True])
def test_layers_are_exported(layer, has_lengths, tmp_path, oarlock_plugins):
    class Model(nn.Sequential):
        def forward(self, x, h, *lengths):
            is_lstm = isinstance(self[0], nn.LSTM)
            y, states = self[0](x, (h[..., : self[0].proj_size or 5], h * 2) if is_lstm else h, *lengths)
            return y, *(states if is_lstm else [states])

    oarlock_plugins.unregister(name="native")
    model, feed = Model(layer()), {"x": normal(3, 4, 3), "h": normal(2, 3, 5), "lengths": np.int64([4, 0, 2])}
    shapes = {"x": ["batch", "length", 3], "h": [2, "batch", 5], "lengths": ["batch"]}
    feed = dict(list(feed.items())[: 2 + has_lengths])
    oarlock.onnx.export(
        model, tmp_path / "layer", [InputSpec(shapes[name], one.dtype, name) for name, one in feed.items()]
    )
    expected, again = (
        model(*map(oarlock.to_tensor, feed.values())),
        oarlock.onnx.load(tmp_path / "layer.onnx"),
    )
    assert_all_close(run_onnxruntime(tmp_path / "layer.onnx", feed), expected)
    assert_all_close(again(**feed), expected)
    assert len(again.parameters()) == len(model.parameters())
    products = [node for node in onnx.load(tmp_path / "layer.onnx").graph.node if node.op_type == "MatMul"]
    assert bool(products) == bool(model[0].proj_size)


def test_an_edited_weight_is_folded_again(tmp_path):
    model = oarlock.onnx.load(path := written(tmp_path, "gru-reset-first", hidden=70))
    model(**(feed := feed_of(model, 9, 1)))
    edited = onnx.load(path)
    for tensor in edited.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(values := -onnx.numpy_helper.to_array(tensor), tensor.name)
        )
        model.state_dict()[tensor.name].set_value(values)
    onnx.save(edited, path)
    assert_all_close(model(**feed), run_onnxruntime(path, feed))
    assert kernels(model.plan())[0] == "native folded weights"


@pytest.mark.parametrize("lengths", [[5, 1], [-1, 1]])
def test_a_length_outside_the_sequence_is_an_error(lengths, tmp_path, engine):
    model = oarlock.onnx.load(written(tmp_path, "rnn", optional="lengths"))
    with pytest.raises(ValueError, match="sequence_lens must be from 0 to the length"):
        model(normal(4, 2, 3), np.int32(lengths))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activations": ["Gelu"]}, UnsupportedModelError, "RNN with the activation Gelu"),
        ({"direction": "sideways"}, UnsupportedModelError, "RNN with the direction 'sideways'"),
        ({"activations": ["ScaledTanh"]}, ValueError, "ScaledTanh needs its activation_alpha"),
        ({"activations": ["Tanh"], **BOTH}, ValueError, "takes 1 of the activations"),
    ],
)
def test_what_is_refused_is_named(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        oarlock.onnx.load(written(tmp_path, "rnn", **options))
