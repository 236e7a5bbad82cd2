"""Grouped convolutions, scatters, pooling and rarer maths against NumPy, and whole steps without it."""

import numpy as np
import pytest

import oarlock
from helpers import assert_as_on_numpy, kernels, normal, prepare, run_as_plan
from oarlock import nn, static
from oarlock.extension.ops import find_op
from oarlock.nn import functional as F
from oarlock_native._codegen import targets

on_every_instruction_set = pytest.mark.parametrize(
    "instruction_set",
    [pytest.param(name, marks=pytest.mark.slow) for name in targets.host().instruction_sets],
    indirect=True,
)


def check(function, *arrays, dtype="float32", tolerance=1e-5):
    """The result, and the gradients of the floats among `arrays`."""

    def with_gradients(*given):
        floats = [one for one in given if one.is_floating_point()]
        for one in floats:
            one.stop_gradient = False
        result = function(*(one.astype(dtype) if one.is_floating_point() else one for one in given))
        result = result.astype("float32")
        weights = (oarlock.arange(result.size).reshape(result.shape) % 7 - 3).astype("float32")
        return [result, *oarlock.grad(result, floats, [weights])]

    plan = assert_as_on_numpy(with_gradients, *arrays, tolerance=tolerance if dtype == "float32" else 2**-7)
    assert "numpy" not in kernels(plan)
    return kernels(plan)


def grouped(groups, inputs, outputs, window=3, dtype="float32", **options):
    x, weight = normal(3, groups * inputs, 13, 11), normal(groups * outputs, inputs, window, window)
    return check(lambda x, w: F.relu(F.conv2d(x, w, groups=groups, **options)), x, weight, dtype=dtype)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((9, 4, 4), {"padding": 1}),
        ((5, 1, 2), {"stride": 2, "padding": [0, 1, 2, 1]}),
        ((7, 3, 1, 1), {}),
        ((2, 35, 70), {"stride": [1, 3], "dilation": 2}),
        pytest.param((9, 4, 4), {"dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
)
def test_grouped_convolutions(sizes, options):
    assert "native grouped convolution" in grouped(*sizes, **options)


def test_a_grouped_transposed_convolution():
    def function(x, weight):
        return F.conv2d_transpose(x, weight, stride=2, padding=1, output_padding=1, groups=3)

    check(function, normal(2, 12, 5, 4), normal(12, 4, 3, 3))


ROWS, COLUMNS = np.array([[4, -1, 0], [4, 2, 2]]), np.array([1, 1, -2], "int32")


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["scatter", "scatter_add"])
@pytest.mark.parametrize(
    ("shape", "updates", "indices", "axis"),
    [
        ((5, 4000), (2, 3, 4000), [ROWS], 0),
        ((3, 5, 7), (3, 2, 3, 7), [ROWS], 1),
        ((2, 5, 4), (3,), [ROWS, COLUMNS], 1),
        ((5, 4, 3), (), [ROWS[:, :1], COLUMNS], 0),
        ((0, 5), (0, 2, 3), [ROWS], 1),
    ],
)
def test_scatters(name, shape, updates, indices, axis, dtype):
    def function(x, updates, *indices):
        return find_op(name)(x * 2, updates, *indices, axis=axis, wraps=True)

    check(function, normal(*shape), np.asarray(normal(*updates)), *indices, dtype=dtype)


@pytest.mark.parametrize("name", ["scatter", "scatter_add"])
def test_a_scatter_checks_its_positions_and_lets_free_sizes_broadcast(name):
    with static.program_guard(main := static.Program()):
        x, updates = static.data("x", [4, None]), static.data("u", [None, None])
        result = find_op(name)(x + 1, updates, static.data("i", [None], "int64"), axis=0, wraps=False)

    def run(updates, positions):
        feed = {"x": np.full([4, 2], -1, "float32"), "u": np.float32(updates), "i": np.array(positions)}
        return static.Executor().run(main, feed, [result])[0].tolist()

    assert run([[1, 2], [3, 4]], [3, 0]) == [[3, 4], [0, 0], [0, 0], [1, 2]]
    assert run([[5]], [3, 0]) == [[5, 5], [0, 0], [0, 0], [5, 5]]
    with pytest.raises(IndexError, match="index 4 is out of range"):
        run([[1, 2], [3, 4]], [3, 4])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_gradients_of_slices(dtype):
    check(lambda x: x[1:, ::-2, 3:20][:, :, ::3], normal(3, 8, 21), dtype=dtype)
    check(lambda x: x[2:2], normal(3, 8), dtype=dtype)


@pytest.mark.parametrize("axes", [[0, 2, 3], [0, 2, 4], [1, 3]])
def test_reductions_over_axes_that_lie_apart(axes):
    check(lambda x: x.sum(axes) * x.max(axes), normal(3, 5, 2, 7, 19))


SPECIAL = np.float32([0, 1, 0.5, 2, 3, 10, 2.5, 1e-40, 1e-7, 2**23 + 1, 2**24 + 2, 3e38, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def assert_as_in_doubles(function, reference, *arrays, ulps=1):
    plan, feed = prepare(lambda *given: [function(*given)], *arrays)
    assert kernels(plan) == ["native fused loop"]
    with np.errstate(all="ignore"):
        (actual,), expected = (
            plan(feed),
            reference(*(one.astype("float64") for one in arrays)).astype("float32"),
        )
    np.testing.assert_allclose(actual, expected, rtol=ulps * 2**-23, atol=2**-149)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_the_rarer_functions():
    any_floats = np.random.default_rng(0).integers(0, 2**32, 20_000, "uint32").view("float32")
    near_zeros = np.float32(np.arange(4000) * np.pi / 2)
    x = np.concatenate([near_zeros, normal(4000) * 4, SPECIAL, any_floats])
    for name, ulps in (("sin", 1), ("cos", 1), ("expm1", 3), ("floor", 0)):
        assert_as_in_doubles(getattr(oarlock, name), getattr(np, name), x, ulps=ulps)
    assert_as_in_doubles(oarlock.pow, np.power, SPECIAL[:, None], SPECIAL)
    assert_as_in_doubles(oarlock.pow, np.power, abs(x), normal(len(x)) * 3)
    assert_as_in_doubles(lambda x: x**-1.5, lambda x: np.power(x, -1.5), x)
    assert_as_in_doubles(oarlock.pow, np.power, *np.float32(np.mgrid[-10:11, 0:8]), ulps=0)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
@pytest.mark.slow
def test_integers_are_divided_as_on_numpy(dtype):
    x = np.array([0, 1, -1, 2, -2, 7, -7, 100, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
    quotients, rests = run_as_plan(lambda x, y: [x // y, x % y], x[:, None], x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal([quotients, rests], [x[:, None] // x, x[:, None] % x])


@on_every_instruction_set
def test_every_instruction_set(instruction_set):
    for sizes in ((9, 2, 2), (5, 3, 1), (2, 35, 70)):
        grouped(*sizes, stride=2, padding=1)
    check(POOLS["exclusive"], normal(2, 85, 9, 10))
    test_the_rarer_functions()
    test_integers_are_divided_as_on_numpy("int64")


POOLS = {
    "plain": lambda x: F.avg_pool2d(x, 2),
    "exclusive": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "inclusive": lambda x: F.avg_pool2d(x, [5, 2], [1, 3], [2, 1], ceil_mode=True, exclusive=False),
    "channels last": lambda x: F.avg_pool2d(x, [3, 60], 1, data_format="NHWC"),
    "1-D": lambda x: F.avg_pool1d(x.flatten(2), 4, 3, 1),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "uneven": lambda x: F.adaptive_avg_pool2d(x, [4, 7]),
    "growing": lambda x: F.adaptive_avg_pool2d(x, [20, None]),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in POOLS), ("exclusive", "bfloat16")]
)
def test_average_pooling(name, dtype):
    x = normal(2, 5, 70, 9) if name == "channels last" else normal(2, 85, 9, 10)
    assert check(POOLS[name], x, dtype=dtype).count("native average pooling") >= 2


@pytest.mark.parametrize("name", ["exclusive", "uneven", "growing"])
@pytest.mark.slow
def test_average_poolings_derivatives(name):
    oarlock.testing.gradcheck(lambda x: POOLS[name](x) ** 2, [normal(1, 2, 5, 6).astype("float64")], order=2)


@pytest.mark.parametrize("name", ["exclusive", "global", "uneven"])
@pytest.mark.slow
def test_average_pooling_of_any_size(name):
    with static.program_guard(main := static.Program()):
        x = static.data("x", [None] * 4)
        x.stop_gradient = False
        results = [pooled := POOLS[name](x), *oarlock.grad(pooled.square().sum(), [x])]
    for shape in ([1, 2, 1, 1], [2, 3, 8, 14], [1, 1, 300, 301]):
        array = normal(*shape) + 100
        pooled = POOLS[name](x := oarlock.to_tensor(array, "float64", stop_gradient=False))
        expected = [pooled, *oarlock.grad(pooled.square().sum(), [x])]
        for actual, wanted in zip(static.Executor().run(main, {"x": array}, results), expected, strict=True):
            np.testing.assert_allclose(actual, wanted.numpy(), rtol=3e-6)


def block(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2D(inputs, outputs, size, stride, size // 2, groups=groups, bias_attr=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), activation())


def image_model():
    """With the blocks of ResNeXt, MobileNet and a U-Net."""
    x = block(3, 16)(F.pad(static.data("x", [None, 3, 14, 14]), [1, 1, 1, 1], "reflect"))
    x = block(16, 16, stride=2, groups=4)(F.max_pool2d(x, 3, 1, 1)) + F.avg_pool2d(x, 2)
    x = block(16, 16, groups=16, activation=nn.Hardswish)(x)
    x = x * F.hardsigmoid(nn.Conv2D(16, 16, 1)(F.adaptive_avg_pool2d(x, 1)))
    x = F.dropout2d(F.elu(nn.GroupNorm(2, 8)(nn.Conv2DTranspose(16, 8, 2, 2, groups=2)(x))))
    logits = nn.Linear(72, 10)(F.adaptive_avg_pool2d(x, 3).flatten(1))
    return F.cross_entropy(logits, static.data("y", [None], "int64"), label_smoothing=0.1)


def encoder():
    ids = static.data("x", [None, None], "int64")
    x = F.dropout(
        nn.Embedding(100, 32, padding_idx=0)(ids) + nn.Embedding(64, 32)(oarlock.arange(ids.spec.shape[1]))
    )
    x = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu")(x, (ids != 0).unsqueeze([1, 2]))
    return F.cross_entropy(nn.Linear(32, 3)(x[:, 0].tanh()), static.data("y", [None], "int64"))


def decoder():
    """With rotary positions, RMS normalisation and a tied head."""
    ids, table = static.data("x", [None, None], "int64"), nn.Embedding(100, 32)
    x = table(ids)
    q, k, v = (
        nn.Linear(32, 96)(x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())
        .reshape([0, 0, 4, 24])
        .split(3, -1)
    )
    angles = oarlock.arange(ids.spec.shape[1], dtype="float32").reshape([-1, 1, 1]) * 1e4 ** (
        oarlock.arange(8) % 4 / -4
    )
    q, k = (
        one * angles.cos() + oarlock.concat([-one[..., 4:], one[..., :4]], -1) * angles.sin()
        for one in (q, k)
    )
    x = x + F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True).flatten(2)
    logits = (F.silu(x) * F.gelu(x, approximate=True)).matmul(table.weight, transpose_y=True)
    return F.cross_entropy(logits, static.data("y", [None, None], "int64"), label_smoothing=0.1)


@pytest.mark.parametrize("in_16_bits", [False, True])
@pytest.mark.parametrize("model", [image_model, encoder, decoder])
def test_a_training_step_has_nothing_on_numpy(model, in_16_bits):
    with static.program_guard(main := static.Program(), static.Program()):
        with oarlock.amp.auto_cast(in_16_bits, dtype="bfloat16"):
            loss = model()
        oarlock.optimizer.AdamW(grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)
    steps = static.Executor().prepare(main, ["x", "y"], [loss]).steps()
    assert [str(step) for step in steps if not step.kernel.startswith("native")] == []
