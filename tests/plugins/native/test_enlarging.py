"""Transposed and 1-D convolutions, resizes, joins of images, and the indexing that keeps a plan whole."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import oarlock
from helpers import assert_as_on_numpy, assert_close, computing, kernels, normal, prepare
from oarlock import nn
from oarlock.extension.ops import find_op
from oarlock.incubate import asp
from oarlock.nn import functional as F


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=25)
@given(pairs(1, 9), pairs(1, 4), pairs(1, 3), pairs(1, 2), pairs(-3, 2), pairs(-3, 2), pairs(1, 21))
def test_any_transposed_convolution(size, window, stride, dilation, down, across, channels):
    for axis, cuts in enumerate((down, across)):
        whole = (size[axis] - 1) * stride[axis] + (window[axis] - 1) * dilation[axis] + 1
        assume(whole > sum(max(cut, 0) for cut in cuts))
    options = {"stride": stride, "dilation": dilation, "padding": (*down, *across), "groups": 1}

    def function(x, weight):
        x.stop_gradient = weight.stop_gradient = False
        result = find_op("oarlock.conv2d_transpose")(x, weight, **options)
        return [result, *oarlock.grad(result.square().sum(), [x, weight])]

    plan = assert_as_on_numpy(function, normal(2, channels[0], *size), normal(*channels, *window))
    assert "native dense transposed convolution" in kernels(plan)


@pytest.mark.parametrize(
    ("make", "shape", "kind"),
    [
        (lambda: nn.Conv2DTranspose(8, 6, 4, 2, 1), (2, 8, 5, 7), "transposed convolution"),
        (lambda: nn.Conv2DTranspose(8, 6, 3, 1, 1), (2, 8, 5, 7), "transposed convolution"),
        (lambda: nn.Conv1DTranspose(8, 6, 8, 4, 2), (2, 8, 700), "transposed convolution"),
        (lambda: nn.Conv1D(8, 6, 3, padding=2, dilation=2), (2, 8, 700), "convolution"),
    ],
)
def test_a_pruned_weight_is_sparse_and_the_activation_is_an_epilogue(make, shape, kind):
    layer, x = make(), normal(*shape)
    asp.prune_model(layer)
    plan = assert_as_on_numpy(lambda x: [F.leaky_relu(layer(x))], x)
    assert computing(plan) == [f"native sparse 2:4 {kind}"]
    x[0, 0, 0] = np.inf  # which the sparse kernels leave to the backend
    assert_as_on_numpy(lambda x: [F.leaky_relu(layer(x))], x)


def test_a_sequence_keeps_its_channels_last_between_convolutions():
    first, second = nn.Conv1D(4, 6, 3, padding=1), nn.Conv1DTranspose(6, 5, 4, 2, 1)

    def function(x, mask):
        hidden = first(x) * mask
        return [second(F.interpolate(F.relu(hidden) + hidden, scale_factor=2, mode="linear"))]

    plan = assert_as_on_numpy(function, normal(2, 4, 9), normal(2, 1, 9))
    assert kernels(plan).count("native transposition") == 2


def test_joined_images_are_copied_once():
    grow, convolve = nn.Conv2D(3, 17, 1), nn.Conv2D(20, 4, 3, padding=[1, 2, 0, 1])

    def function(x):
        padded = F.pad(grow(x)[:, :, 1:, 2:], [2, 0, 0, 1], value=3.0)
        return [convolve(oarlock.concat([x, padded], 1))]

    steps = assert_as_on_numpy(function, normal(2, 3, 5, 6)).steps()
    assert "concat" not in {node.op.name for step in steps for node in step.nodes}


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_indexing_flips_and_running_sums_are_compiled(dtype):
    def function(x, rows, columns):
        picked = find_op("gather")(x, rows, columns, axis=1, wraps=True)
        updates = find_op("gather")(x, rows, columns, axis=0, wraps=True) * 2
        scattered = find_op("scatter")(x, updates, rows, columns, axis=0, wraps=True)
        return [picked, scattered, x[::-1, :, 1::2], x.cumsum(1), x.cumsum(2)]

    x, rows, columns = (normal(4, 4, 19) * 9).astype(dtype), np.array([[0], [-1]]), np.array([[3, -4, 3]] * 2)
    assert "numpy" not in kernels(assert_as_on_numpy(function, x, rows, columns))
    plan, feed = prepare(function, x, rows, columns + 1)
    with pytest.raises(IndexError, match="index 4 is out of range"):
        plan(feed)


def test_a_stack_times_one_matrix_is_one_product():
    x, y = normal(2, 3, 5, 7), normal(1, 1, 7, 4)
    plan, feed = prepare(lambda x, y: [x @ y], x, y)
    assert kernels(plan) == ["native stacked product"]
    assert_close(plan(feed)[0], x @ y)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_loaded_model_gets_its_1d_weights_back_from_their_packed_form(is_pruned, dtype, tmp_path):
    model = nn.Sequential(
        nn.Conv1D(4, 8, 3, bias_attr=False), nn.Conv1DTranspose(8, 5, 4, 2, bias_attr=False)
    )
    if is_pruned:
        asp.prune_model(model)
    model.to(dtype=dtype)
    oarlock.jit.save(model, tmp_path / "model", [oarlock.static.InputSpec([None, 4, None], dtype)])
    loaded, x = oarlock.jit.load(tmp_path / "model"), normal(2, 4, 9).astype(dtype)
    assert_close(loaded(x), model(oarlock.to_tensor(x)), 1e-5 if dtype == "float32" else 2e-3)
    for name, weight in loaded.state_dict().items():
        np.testing.assert_array_equal(weight.numpy(), model.state_dict()[name].numpy())
