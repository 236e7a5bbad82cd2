"""The kernels for levels with zero points, against NumPy's integers."""

import itertools

import numpy as np
import pytest

import oarlock
from helpers import normal, prepare
from oarlock import static
from oarlock.extension.files import mark_loaded
from oarlock.extension.ops import find_op
from oarlock_native._codegen import targets

RANDOM = np.random.default_rng(0)
on_each_instruction_set = pytest.mark.parametrize(
    "instruction_set",
    [
        pytest.param(name, marks=[] if name in ("avx2", "neon") else pytest.mark.slow)
        for name in targets.host().instruction_sets
    ],
    indirect=True,
)


def extreme(dtype, *shape):
    """Mostly the two ends of the range, whose products would saturate 16 bits."""
    limits = np.iinfo(dtype)
    ends = RANDOM.choice([limits.min, limits.max], shape)
    return np.where(RANDOM.random(shape) < 0.7, ends, RANDOM.integers(limits.min, limits.max, shape)).astype(
        dtype
    )


def weights(K, N):
    """Each with its zero points: of all 8 bits, of 7, and with zero points that leave no room to centre."""
    yield extreme("int8", K, N), np.int8(0)
    yield np.where(extreme("int8", K, N) < 0, -64, 64).astype("int8"), np.zeros(N, "int8")
    yield extreme("uint8", K, N), extreme("uint8", N)


def compiled(function, *arrays):
    plan, feed = prepare(function, *arrays)
    assert all(step.kernel.startswith("native") for step in plan.steps())
    return plan(feed)[0]


def product(zero, weight, zeros, transpose_y=False):
    operands = [oarlock.to_tensor(one) for one in (zero, weight, zeros)]
    return lambda x: find_op("quant.integer_matmul")(x, *operands, transpose_y=transpose_y)


def centred(levels, zeros):
    return levels.astype("int64") - zeros


@on_each_instruction_set
def test_products_are_exact_over_the_whole_range(instruction_set):
    for (weight, zeros), dtype in zip(weights(70, 75), ("uint8", "uint8", "int8"), strict=True):
        x, zero = extreme(dtype, 2, 4, 70), np.array(3, dtype)
        np.testing.assert_array_equal(
            compiled(product(zero, weight, zeros), x), centred(x, zero) @ centred(weight, zeros)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("K", "N"), [(1, 1), (64, 64), (131, 600), (1700, 70)])
def test_one_plan_serves_any_rows_with_an_epilogue(K, N, instruction_set):
    for weight, zeros in weights(K, N):
        main, zero, bias = static.Program(), np.uint8(200), RANDOM.integers(-999, 999, N, "int32")
        with static.program_guard(main):
            sums = product(zero, weight.T.copy(), zeros, True)(static.data("x", [None, K], "uint8"))
            result = sums + oarlock.to_tensor(bias)
        plan = static.Executor().prepare(main, ["x"], [result])
        for x in (extreme("uint8", rows, K) for rows in (0, 1, 7, 49, 300)):
            np.testing.assert_array_equal(plan({"x": x})[0], centred(x, zero) @ centred(weight, zeros) + bias)


def convolved(x, weight, stride, dilation, padding):
    x = np.pad(x, [(0, 0), (0, 0), padding[:2], padding[2:]])
    reach = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    return np.einsum("bcyxij,ocij->boyx", windows, weight)


WINDOWS = [
    ((21, 3, 5, 5), (2, 2), (1, 1), (2, 2, 2, 2)),
    ((70, 24, 3, 2), (1, 2), (2, 3), (1, 0, 0, 2)),
    ((9, 70, 1, 1), (2, 1), (1, 1), (0, 0, 0, 0)),
    ((16, 8, 3, 3), (1, 1), (1, 1), (0, 0, 0, 0)),
]


@on_each_instruction_set
def test_convolutions_are_exact_and_pad_with_the_zero_point(instruction_set):
    for shape, stride, dilation, padding in WINDOWS:
        x, weight, zeros = (
            extreme("uint8", 2, shape[1], 9, 8),
            extreme("uint8", *shape),
            extreme("uint8", shape[0]),
        )
        operands = [oarlock.to_tensor(one) for one in (np.uint8(77), weight, zeros)]
        geometry = {"stride": stride, "dilation": dilation, "padding": padding}
        result = compiled(lambda x: find_op("quant.integer_conv2d")(x, *operands, groups=1, **geometry), x)  # noqa: B023
        expected = convolved(centred(x, 77), centred(weight, zeros[:, None, None, None]), **geometry)
        np.testing.assert_array_equal(result, expected)


@on_each_instruction_set
def test_products_of_two_activations_are_exact_beyond_float32(instruction_set):
    a, b = np.full((2, 1, 5, 1001), 255, "uint8"), RANDOM.integers(250, 256, (3, 1001, 37), "uint8")
    zero = oarlock.to_tensor(np.uint8(0))
    result = compiled(lambda a, b: find_op("quant.integer_matmul")(a, zero, b, zero, transpose_y=False), a, b)
    np.testing.assert_array_equal(result, centred(a, 0) @ b)
    assert (result.astype("float32").astype("int32") != result).any()


@on_each_instruction_set
def test_levels_round_to_even_and_saturate(instruction_set):
    x = np.concatenate([np.arange(-300, 300, 0.5), [np.inf, -np.inf, 3e38, -1e9, np.nan]]).astype("float32")
    for zero in (np.uint8(7), np.int8(-128), np.int8(127)):
        limits, saturate, given = np.iinfo(zero.dtype), find_op("quant.saturate"), oarlock.to_tensor(zero)
        expected = np.fmin(np.fmax(np.rint(x) + zero, limits.min), limits.max).astype(zero.dtype)
        np.testing.assert_array_equal(compiled(lambda x: saturate(x, given), x), expected)  # noqa: B023
        np.testing.assert_array_equal(saturate(oarlock.to_tensor(x), given).numpy(), expected)


def test_uint8_arithmetic_wraps_and_compares_as_unsigned():
    x, y = (
        np.array(side, "uint8")
        for side in zip(*itertools.product([0, 1, 127, 128, 255], repeat=2), strict=True)
    )
    result = compiled(
        lambda x, y: oarlock.where(x - y < y, oarlock.maximum(x, y), -x * y).astype("float32"), x, y
    )
    np.testing.assert_array_equal(result, np.where(x - y < y, np.maximum(x, y), -x * y))


def test_a_loaded_weight_comes_back_from_its_panels_and_an_edit_is_seen():
    x, zero, matmul = extreme("uint8", 3, 10), oarlock.to_tensor(np.uint8(5)), find_op("quant.integer_matmul")
    for weight, zeros in weights(10, 7):
        operands = [oarlock.to_tensor(one) for one in (weight, zeros)]
        for one in operands:
            mark_loaded(one)
        plan, feed = prepare(lambda x, b=operands: matmul(x, zero, *b, transpose_y=False), x)
        plan(feed)
        np.testing.assert_array_equal(operands[0].numpy(), weight)
        operands[1].set_value(edited := np.asarray(zeros ^ 1))
        np.testing.assert_array_equal(plan(feed)[0], centred(x, 5) @ centred(weight, edited))


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_scale_found_at_run_time_shows_what_is_not_finite(fault):
    x = normal(3, 40)
    x[1, 37] = fault
    assert not np.isfinite(compiled(lambda x: find_op("quant.dynamic_quantize").apply(x)[1] * x[0], x)).any()
