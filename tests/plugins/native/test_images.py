"""Convolutions' gradients, pooling and the layouts around them, against NumPy's kernels."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as o
from helpers import assert_as_on_numpy, assert_close, computing, kernels, normal
from oarlock import nn
from oarlock.incubate import asp
from oarlock.nn import functional as F


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def with_gradients(function):
    def differentiated(*inputs):
        for one in inputs:
            one.stop_gradient = False
        result = function(*inputs)
        return [result, *o.grad(result, inputs, o.tanh(result.detach()))]

    return differentiated


@settings(max_examples=150)
@given(
    st.integers(0, 9),
    pairs(1, 40),
    pairs(10, 13),
    pairs(1, 4),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 4),
    pairs(0, 4),
    st.booleans(),
)
def test_the_gradients_of_any_convolution(
    images, channels, size, window, stride, dilation, down, across, depthwise
):
    shape, groups = ((channels[0], 1), channels[0]) if depthwise else (channels[::-1], 1)
    x, weight = normal(images, channels[0], *size), normal(*shape, *window, seed=1) / 4
    convolve = with_gradients(lambda x, w: F.conv2d(x, w, None, stride, [*down, *across], dilation, groups))
    assert "numpy" not in kernels(assert_as_on_numpy(convolve, x, weight))


def test_an_infinite_weight_reaches_only_the_pixels_that_it_read():
    weight = np.ones((1, 1, 3, 3), "float32")
    weight[0, 0, 0, 0] = np.inf
    assert_as_on_numpy(with_gradients(F.conv2d), np.ones((1, 1, 4, 4), "float32"), weight)


def test_a_stride_longer_than_the_image():
    convolve = with_gradients(lambda x, weight: F.conv2d(x, weight, stride=7, padding=1))
    assert "numpy" not in kernels(assert_as_on_numpy(convolve, normal(2, 3, 2, 4), normal(5, 3, 3, 3)))


def test_a_depthwise_layer_takes_its_bias_and_activation_along():
    layer = nn.Conv2D(19, 19, 3, padding=1, groups=19)
    plan = assert_as_on_numpy(lambda x: F.relu(layer(x)), normal(3, 19, 7, 5))
    (step,) = (step for step in plan.steps() if step.kernel == "native depthwise convolution")
    assert [node.op.name for node in step.nodes] == ["conv2d", "add", "relu"]


@settings(max_examples=60)
@given(
    st.integers(0, 3), st.integers(1, 40), pairs(4, 11), pairs(2, 4), pairs(1, 3), pairs(0, 1), st.booleans()
)
def test_any_max_pooling_with_ties_and_special_values(images, channels, size, window, stride, padding, ceil):
    x = np.round(normal(images, channels, *size))
    x[:, 0, :3, :3], x[:, -1, -1, 1], x[:, -1, 2, -1] = -np.inf, np.nan, np.inf
    pool = with_gradients(lambda x: F.max_pool2d(x, window, stride, list(padding), ceil_mode=ceil))
    assert computing(assert_as_on_numpy(pool, x)).count("native pooling") == 2


def test_a_residual_network_changes_layout_only_at_its_ends():
    first, second = nn.Conv2D(3, 8, 3, padding=1), nn.Conv2D(8, 8, 3, padding=1)
    norm = nn.BatchNorm2D(8)
    norm.eval()

    def network(x):
        x = F.max_pool2d(F.relu(first(x)), 2)
        return F.relu(norm(second(x)) + x).mean([2, 3])

    plan = assert_as_on_numpy(network, normal(2, 3, 8, 8))
    assert kernels(plan).count("native transposition") == 1
    fused = [[node.op.name for node in step.nodes] for step in plan.steps() if "convolution" in step.kernel]
    assert [(names[0], names[-1]) for names in fused] == [("conv2d", "relu")] * 2


def test_images_that_come_with_channels_last_are_never_transposed():
    layer = nn.Conv2D(3, 8, 3, data_format="NHWC")
    plan = assert_as_on_numpy(lambda x: F.max_pool2d(layer(x), 2, data_format="NHWC"), normal(2, 9, 9, 3))
    assert "native transposition" not in kernels(plan)


@pytest.mark.parametrize("images", [1, 5])
def test_a_pruned_convolution_in_pieces_with_nan_in_the_last(images):
    layer, x = nn.Conv2D(64, 20, 3, padding=1), normal(images, 64, 17, 19)
    asp.prune_model(layer)
    for _ in range(2):
        plan = assert_as_on_numpy(lambda x: F.relu(layer(x)) + x[:, :20], x)
        assert "native sparse 2:4 convolution" in kernels(plan)
        x[-1, 3, -1, -1] = np.nan


BETWEEN_CONVOLUTIONS = [
    lambda x: nn.BatchNorm2D(x.shape[1])(x),
    lambda x: nn.GroupNorm(1, x.shape[1])(x),
    lambda x: F.max_pool2d(x, 3, 1, 1),
    lambda x: F.avg_pool2d(x, 3, 1, 1),
    lambda x: F.softmax(x, 1),
    lambda x: F.softmax(x, -1),
    lambda x: x * F.sigmoid(x.mean([2, 3], keepdim=True)),
    lambda x: x - x.mean([1, 2], keepdim=True),
    lambda x: x + x.mean(0),
    lambda x: x + x.mean(),
    lambda x: x * o.create_parameter([x.shape[1], 1, 1]),
    lambda x: x + o.create_parameter(x.shape[2:]),
    lambda x: x.transpose([0, 1, 3, 2]),
    lambda x: o.concat([x, o.tanh(x)], 1),
    lambda x: o.where(x > 0.1, x - 0.1, 0),
    lambda x: (x > 0.1).astype("int64").flip(2).astype("float32") * x.flip(2).square(),
    lambda x: x + o.tanh(nn.Conv2D(x.shape[1], x.shape[1], 1)(x)),
    lambda x: F.relu(nn.Conv2D(x.shape[1], x.shape[1], 3, 2, 1, groups=x.shape[1])(x)),
]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 16))]
)
def test_random_networks_train_as_on_numpy(seed):
    choose = random.Random(seed)

    def step(x):
        kept = []
        for _ in range(2):
            x = nn.Conv2D(x.shape[1], choose.choice([1, 5, 18]), 3, choose.choice([1, 2]), 1)(x)
            for _ in range(2):
                kept.append(x := choose.choice(BETWEEN_CONVOLUTIONS)(x))
        loss = (x - 0.3).square().mean()
        return [loss, choose.choice(kept), *choose.choice(o.optimizer.Momentum(0.01).minimize(loss)[1])[:1]]

    assert_as_on_numpy(step, normal(3, choose.choice([1, 3]), 9, 11), runs=3, tolerance=2e-4)


def test_an_image_that_the_plan_itself_changes():
    layer = nn.Conv2D(2, 2, 1)

    def step(x):
        image = o.create_parameter([1, 2, 3, 3])
        before = layer(image)
        with o.no_grad():
            o.assign(image + 1, image)
        return [before + x, layer(image) * image]

    assert_as_on_numpy(step, normal(1, 2, 3, 3), runs=2)


@pytest.mark.parametrize(("value", "groups"), [(0.0, 1), (0.0, 8), (0.5, 1)])
def test_zeros_around_an_image_become_its_convolutions_padding(value, groups):
    first, second = nn.Conv2D(3, 8, 1), nn.Conv2D(8, 8, 3, stride=2, padding=1, groups=groups)

    def function(x):
        return second(F.pad(first(x), [0, 1, 2, 3], value=value))

    plan = assert_as_on_numpy(function, x := normal(2, 3, 9, 7))
    assert_close(plan({"input0": x})[0], function(o.to_tensor(x)))
    assert ("native copy" in kernels(plan)) == bool(value)
    assert kernels(plan).count("native transposition") <= (6 if value else 2)


def test_channels_stay_last_through_cuts_and_joins():
    first, branch, last = nn.Conv2D(3, 8, 1), nn.Conv2D(5, 6, 3, padding=1), nn.Conv2D(9, 4, 3)

    def function(x):
        left, right = first(x).split([3, 5], 1)
        return last(o.concat([left, branch(right)], 1)[:, :, 1:])

    assert kernels(assert_as_on_numpy(function, normal(2, 3, 9, 7))).count("native transposition") == 2


@pytest.mark.parametrize(
    "options", [{}, {"padding": 1}, {"stride": 2, "ceil_mode": True, "exclusive": False}]
)
@pytest.mark.parametrize("channels", [1, 21])
def test_average_pooling_is_native(options, channels):
    plan = assert_as_on_numpy(lambda x: F.avg_pool2d(x, 3, **options), normal(2, channels, 10, 23))
    assert "numpy" not in kernels(plan)


ENDINGS = {
    "clipped": lambda y, x, bound: o.minimum(o.maximum(y, -bound), bound),
    "residual": lambda y, x, bound: F.relu(x + y),
    "residual after": lambda y, x, bound: F.relu(y) + x,
    "doubled": lambda y, x, bound: y + y,
    "by channel": lambda y, x, bound: F.relu(y) + x[:1, :, :1, :1],
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("channels", "window", "groups"), [(21, 1, 1), (70, 3, 1), (37, 3, 37), (5, 35, 5)])
def test_cheap_epilogues_in_a_convolutions_registers(ending, channels, window, groups):
    layer = nn.Conv2D(
        channels, channels, window, padding=window // 2, groups=groups, bias_attr=nn.initializer.Normal()
    )
    x = normal(2, channels, 5, 19)
    x[1, 0, 0, 0] = np.nan
    for bound in (0.5, np.nan):
        assert_as_on_numpy(
            lambda x, bound: ENDINGS[ending](layer(x), x, bound), x, np.array(bound, "float32")
        )
