"""Products of operands that are rounded to 16 bits, against float64 products of the same numbers."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest

import oarlock
from helpers import assert_as_on_numpy, assert_close, kernels, normal, prepare, without_plugin
from oarlock import nn, static
from oarlock.incubate import asp
from oarlock.nn import functional as F
from oarlock_native._codegen import targets
from oarlock_native._kernels.pairs import has_dot

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)


def rounded(x, dtype):
    """Results stay float32, so that a wrong term cannot hide in their rounding."""
    return x.astype(dtype).astype("float32")


def exact(array, dtype):
    return array.astype(dtype).astype("float64")


@DTYPES
@pytest.mark.parametrize(("transpose_x", "transpose_y"), [*itertools.product([False, True], repeat=2)])
def test_products_of_any_size(dtype, transpose_x, transpose_y):
    def product(x, y):
        return oarlock.matmul(rounded(x, dtype), rounded(y, dtype), transpose_x, transpose_y)

    for batch, M, K, N in [(1, 1, 1, 1), (1, 6, 64, 64), (2, 43, 33, 70), (1, 13, 1301, 65), (3, 6, 2, 17)]:
        x, y = normal(batch, M, K), normal(batch, K, N)
        stored = [
            one.swapaxes(1, 2).copy() if flag else one for one, flag in [(x, transpose_x), (y, transpose_y)]
        ]
        plan, feed = prepare(product, *stored)
        assert_close(plan(feed)[0], exact(x, dtype) @ exact(y, dtype))


@pytest.mark.parametrize("transpose_x", [False, True])
def test_an_odd_row_does_not_reach_into_the_next(transpose_x):
    x, y = normal(6, 33), normal(33, 40)
    x[3] = np.inf
    stored = x.T.copy() if transpose_x else x
    plan, feed = prepare(
        lambda x, y: oarlock.matmul(x, y, transpose_x), stored.astype(BFLOAT16), y.astype(BFLOAT16)
    )
    assert np.isfinite(plan(feed)[0].astype("float32")).all(axis=1).tolist() == [n != 3 for n in range(6)]


@DTYPES
@pytest.mark.parametrize(("transpose_y", "pruned"), [(False, False), (True, False), (False, True)])
def test_a_weight_is_rounded_as_it_is_packed_and_keeps_its_own_values(dtype, transpose_y, pruned):
    layer, x = nn.Linear(*[67, 45][:: -1 if transpose_y else 1]), normal(6, 67)
    if pruned:
        asp.prune_model(layer)
    before = layer.weight.numpy()

    def products(x):
        narrow = oarlock.matmul(rounded(x, dtype), rounded(layer.weight, dtype), False, transpose_y)
        return [narrow, oarlock.matmul(x, layer.weight, False, transpose_y)]

    plan, feed = prepare(products, x)
    weight = before.T if transpose_y else before
    for actual, expected in zip(
        plan(feed), [exact(x, dtype) @ exact(weight, dtype), x @ weight], strict=True
    ):
        assert_close(actual, expected)
    np.testing.assert_array_equal(layer.weight.numpy(), before)


@DTYPES
def test_a_cast_of_a_variable_has_its_values_at_that_time(dtype):
    def run():
        weight, narrow = (
            oarlock.to_tensor(normal(34, 20, seed=1)),
            oarlock.to_tensor(normal(34, 20, seed=2).astype(dtype)),
        )

        @oarlock.jit.to_static
        def step(x):
            old = [weight.astype(dtype), narrow.astype("float32"), narrow.astype("float32").astype(dtype)]
            oarlock.assign(weight * 2, weight)
            oarlock.assign(narrow * 2, narrow)
            new = [weight.astype(dtype), narrow.astype("float32")]
            return [rounded(x, dtype) @ one.astype("float32") for one in old + new]

        return [one.numpy() for _ in range(3) for one in step(oarlock.to_tensor(normal(6, 34, seed=3)))]

    with without_plugin("native"):
        expected = run()
    for actual, wanted in zip(run(), expected, strict=True):
        assert_close(actual, wanted)


CONVOLUTIONS = [
    (1, 4, 6, {"padding": 1}),
    (5, 34, 70, {"stride": 2, "padding": 2, "dilation": 2}),
    (17, 3, 7, {}),
    (32, 2, 2, {"padding": [0, 1]}),
]


@DTYPES
@pytest.mark.parametrize(("images", "channels", "outputs", "options"), CONVOLUTIONS)
def test_a_convolution_and_its_gradients(dtype, images, channels, outputs, options):
    def function(x, weight):
        x, weight = (rounded(one, dtype).detach() for one in (x, weight))
        x.stop_gradient = weight.stop_gradient = False
        result = F.conv2d(x, weight, **options)
        direction = rounded(oarlock.ones_like(result) * x.mean([1, 2, 3], keepdim=True).detach(), dtype)
        return [result, *oarlock.grad(result, [x, weight], direction)]

    x = np.round(normal(images, channels, 8, 8) * 8) / 8  # so that its mean is exact in any order
    plan = assert_as_on_numpy(function, x, normal(outputs, channels, 3, 3))
    is_in_pairs = dtype == BFLOAT16 and has_dot(targets.host()) and channels % 2 == 0
    assert ("native dense bfloat16 convolution" in kernels(plan)) == is_in_pairs


@pytest.mark.parametrize("dtype", ["float32", "float16", BFLOAT16], ids=str)
@pytest.mark.parametrize(("window", "stride", "padding"), [(2, 2, 0), ((3, 2), (3, 2), 0), (3, 2, 1)])
def test_pooling_picks_the_same_pixels_in_any_dtype(dtype, window, stride, padding):
    def function(x):
        x.stop_gradient = False
        result = F.max_pool2d(x, window, stride, padding)
        return [result, *oarlock.grad(result, x, result.detach())]

    x = np.round(normal(3, 37, 7, 9) * 2)  # with many ties
    x[0, 0, 0, :2], x[1, 5, 2, 2] = np.inf, np.nan
    plan, feed = prepare(function, x.astype(dtype))
    with without_plugin("native"), np.errstate(invalid="ignore"):
        expected = function(oarlock.to_tensor(x.astype(dtype)))
    for actual, wanted in zip(plan(feed), expected, strict=True):
        np.testing.assert_array_equal(actual.astype("float32"), wanted.numpy().astype("float32"))
    assert all(kernel.startswith("native") for kernel in kernels(plan))


@DTYPES
@pytest.mark.parametrize("inputs", [5, 1400])
def test_a_layer_rounds_its_whole_sum_once(dtype, inputs):
    x, weight, bias = (
        np.round(one).astype(dtype) for one in (normal(7, inputs) * 9, normal(inputs, 37), normal(37))
    )
    plan, feed = prepare(lambda *operands: F.relu(F.linear(*operands)), x, weight, bias)
    sums = x.astype("float64") @ weight.astype("float64") + bias.astype("float64")
    np.testing.assert_array_equal(plan(feed)[0], sums.clip(0).astype(dtype))


def _random_casts(seed, dtype):
    """On whole numbers, whose sums are exact in any order, and large enough for 16 bits to round them."""
    choose, shape = random.Random(seed), [2, 4, 6, 6]

    def whole(*shape, scale):
        return oarlock.to_tensor(np.round(normal(*shape, seed=seed) * scale))

    state, matrix, filters = whole(*shape, scale=999), whole(6, 6, scale=1), whole(4, 4, 3, 3, scale=1)

    def pooled(x):
        return F.max_pool2d(x, 2).tile([1, 1, 2, 2])

    def assigned(x):
        old = state.astype(x.dtype) if x.dtype != state.dtype else state.clone()
        oarlock.assign(x.astype("float32"), state)
        return oarlock.maximum(old, state.astype(x.dtype) - 7)

    def multiplied(x):
        weight = matrix.astype(dtype).astype(x.dtype)
        if choose.random() < 0.5:
            oarlock.assign(matrix.T, matrix)
        return x @ weight

    moves = [
        *[lambda x: x.astype(dtype), lambda x: x.astype("float32"), lambda x: rounded(x, dtype)] * 2,
        *(F.relu, oarlock.clone, pooled, assigned, multiplied),
        lambda x: x.transpose([0, 1, 3, 2]),
        lambda x: x.flatten(1).astype(dtype).reshape(shape),
        lambda x: x - x.sum(choose.randrange(4), keepdim=True).clip(-999, 999),
        lambda x: F.conv2d(x, filters.astype(dtype).astype(x.dtype), padding=1),
    ]

    def function(x):
        choose.seed(seed)
        values = [x]
        for _ in range(14):
            x = choose.choice(moves)(choose.choice(values[-2:]))
            values.append(x.clip(-3000, 3000) if choose.random() < 0.4 else x)
        return [values[-1], *choose.sample(values[1:], 2)]

    return function, whole(*shape, scale=500)


@DTYPES
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))]
)
def test_moving_casts_changes_no_bit(dtype, seed):
    function, x = _random_casts(seed, dtype)
    with without_plugin("native"), np.errstate(all="ignore"):
        expected = [one.numpy() for _ in range(2) for one in function(x)]
    function, x = _random_casts(seed, dtype)
    plan, feed = prepare(function, x.numpy())
    for actual, wanted in zip([*plan(feed), *plan(feed)], expected, strict=True):
        assert actual.dtype == wanted.dtype
        np.testing.assert_array_equal(actual.astype("float32"), wanted.astype("float32"))


def test_a_masked_convolution_with_a_bias_trains_on_the_faster_kernel():
    oarlock.enable_static()
    loss = nn.Conv2D(8, 16, 3)(static.data("x", [None, 8, 5, 5])).square().mean()
    asp.decorate(static.amp.decorate(oarlock.optimizer.SGD(0.1), dtype="bfloat16")).minimize(loss)
    static.Executor().run(static.default_startup_program())
    asp.prune_model(main := static.default_main_program())
    plan = static.Executor().prepare(main, ["x"], [loss])
    first, second = (plan({"x": normal(3, 8, 5, 5)})[0] for _ in range(2))
    assert second < first
    assert f"native {'dense bfloat16' if has_dot(targets.host()) else 'sparse 2:4'} convolution" in kernels(
        plan
    )
