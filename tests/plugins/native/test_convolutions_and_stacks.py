"""Convolutions, stacked products and transpositions against NumPy, and the choice of sparse or dense."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock
from helpers import assert_close, computing, kernels, normal, prepare, run_as_plan
from oarlock import nn
from oarlock.incubate import asp


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def convolved(x, weight, stride, padding, dilation):
    x = np.pad(x.astype(float), [(0, 0), (0, 0), padding[:2], padding[2:]])
    reach = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    return np.einsum(
        "bcyxij,ocij->boyx", windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]], weight
    )


@settings(max_examples=120)
@given(
    st.data(),
    st.sampled_from(["dense", "fed", "sparse 2:4", "sparse 1:3"]),
    pairs(1, 4),
    pairs(1, 3),
    pairs(1, 2),
)
def test_a_convolution_of_any_shape(data, kind, window, stride, dilation):
    keep, m = map(int, kind[-3:].split(":")) if "sparse" in kind else (None, 1)
    channels, outputs = m * data.draw(st.integers(1, 10)), data.draw(st.integers(1, 40))
    padding = data.draw(pairs(0, 3)) + data.draw(pairs(0, 3))
    x = normal(data.draw(st.integers(0, 3)), channels, *data.draw(pairs(7, 24)))
    layer = nn.Conv2D(channels, outputs, window, stride, list(padding), dilation, bias_attr=False)
    if keep:
        asp.prune_model(layer, keep=keep, m=m)
    weight = layer.weight.numpy()
    if kind == "fed":
        plan, feed = prepare(
            lambda *operands: nn.functional.conv2d(*operands, None, stride, list(padding), dilation),
            x,
            weight,
        )
    else:
        plan, feed = prepare(layer, x)
    assert computing(plan) == [f"native {kind.replace('fed', 'dense')} convolution"]
    assert_close(plan(feed)[0], convolved(x, weight, stride, padding, dilation))


def test_many_large_images_and_later_weights():
    layer, x = nn.Conv2D(16, 8, 3, padding=1), normal(5, 16, 30, 30)
    plan, feed = prepare(layer, x)
    for _ in range(2):
        assert_close(plan(feed)[0], layer(oarlock.to_tensor(x)))
        asp.prune_model(layer)
    assert "native sparse 2:4 convolution" in kernels(plan)


def test_nan_in_an_image_gives_the_dense_result():
    layer, x = nn.Conv2D(8, 4, 3), normal(2, 8, 6, 6)
    asp.prune_model(layer)
    x[1, 3, 2, 2] = np.nan
    assert_close(run_as_plan(layer, x)[0], layer(oarlock.to_tensor(x)))


@settings(max_examples=80)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=2),
    pairs(0, 70),
    st.integers(0, 300),
    st.booleans(),
    st.booleans(),
)
def test_a_stack_of_products(stack, sizes, depth, flip_x, flip_y):
    x, y = normal(*stack, sizes[0], depth), normal(*stack, depth, sizes[1], seed=1)
    plan, feed = prepare(
        lambda a, b: oarlock.matmul(a, b, flip_x, flip_y), x.mT if flip_x else x, y.mT if flip_y else y
    )
    assert kernels(plan) == ["native stacked product"]
    assert_close(plan(feed)[0], x.astype(float) @ y)


@settings(max_examples=80)
@given(st.data(), st.lists(st.integers(0, 4) | st.integers(1, 35), min_size=1, max_size=4))
def test_any_transposition(data, shape):
    x, order = normal(*shape), data.draw(st.permutations(range(len(shape))))
    plan, feed = prepare(lambda x: x.transpose(order), x)
    assert kernels(plan) == ["native transposition"]
    np.testing.assert_array_equal(plan(feed)[0], x.transpose(order))


@pytest.mark.parametrize(
    ("build", "shape", "kernel"),
    [
        (lambda: nn.Linear(64, 10), (5, 64), "dense product (too narrow for 2:4)"),
        (lambda: nn.Linear(64, 200), (5, 64), "sparse 2:4 product"),
        (lambda: nn.Conv2D(8, 16, 3), (2, 8, 6, 6), "dense convolution (too narrow for 2:4)"),
        (lambda: nn.Conv2D(8, 200, 3), (2, 8, 6, 6), "sparse 2:4 convolution"),
    ],
)
def test_a_narrow_weight_runs_dense_whether_it_is_packed_or_not(build, shape, kernel, monkeypatch, tmp_path):
    monkeypatch.delenv("OARLOCK_ALWAYS_SPARSE")
    layer, x = build(), normal(*shape)
    asp.prune_model(layer)
    oarlock.jit.save(layer, tmp_path / "m", [oarlock.static.InputSpec(shape)])
    (plan, feed), loaded = prepare(layer, x), oarlock.jit.load(tmp_path / "m")
    for result, prepared in ((plan(feed)[0], plan), (loaded(x), loaded.plan())):
        assert_close(result, layer(oarlock.to_tensor(x)))
        assert computing(prepared)[0].endswith(kernel)


@pytest.mark.parametrize("transpose_x", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [((), (3,)), ((1, 1), (2, 3)), ((2, 3, 4), (2, 3, 1)), ((1, 2), (2,)), ((2, 1), (1, 3))],
)
def test_stacks_that_broadcast(left, right, transpose_x):
    x, y = normal(*left, 7, 7), normal(*right, 7, 35)
    plan, feed = prepare(lambda x, y: oarlock.matmul(x, y, transpose_x), x, y)
    assert_close(plan(feed)[0], (x.swapaxes(-1, -2) if transpose_x else x) @ y)
    is_simple = left != (2, 1) and not (transpose_x and right[-1] == 1)
    assert kernels(plan)[0].startswith("native") == is_simple
