"""Grouped convolutions, scatters, pooling and rarer maths against NumPy, and whole steps without it."""

import numpy as np
import pytest

import oarlock
from helpers import assert_as_on_numpy, kernels, normal, prepare, run_as_plan
from oarlock import static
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
        ((9, 4, 4), {"dtype": "bfloat16"}),
    ],
)
def test_grouped_convolutions(sizes, options):
    assert "native grouped convolution" in grouped(*sizes, **options)


def test_a_grouped_transposed_convolution():
    def function(x, weight):
        return F.conv2d_transpose(x, weight, stride=2, padding=1, output_padding=1, groups=3)

    check(function, normal(2, 12, 5, 4), normal(12, 4, 3, 3))


ROWS, COLUMNS = np.array([[4, -1, 0], [4, 2, 2]]), np.array([1, 1, -2], "int32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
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
def test_integers_are_divided_as_on_numpy(dtype):
    x = np.array([0, 1, -1, 2, -2, 7, -7, 100, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
    quotients, rests = run_as_plan(lambda x, y: [x // y, x % y], x[:, None], x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal([quotients, rests], [x[:, None] // x, x[:, None] % x])


@on_every_instruction_set
def test_every_instruction_set(instruction_set):
    for sizes in ((9, 2, 2), (5, 3, 1), (2, 35, 70)):
        grouped(*sizes, stride=2, padding=1)
    test_the_rarer_functions()
    test_integers_are_divided_as_on_numpy("int64")
