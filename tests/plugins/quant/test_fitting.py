"""Smoothing and second-order rounding."""

import numpy as np
import pytest

import oarlock
from helpers import mlp, normal
from int8_helpers import relative_error
from oarlock import nn
from oarlock.static import InputSpec
from oarlock_quant._rounding import compensated, nearest, scales_of
from oarlock_quant._smoothing import smoothing_for


@pytest.fixture(autouse=True)
def _on_numpy(oarlock_plugins):
    oarlock_plugins.unregister(name="native")


def correlated(rows, inputs, seed=0):
    return normal(rows, 12, seed=seed) @ normal(12, inputs) + normal(rows, inputs, seed=seed + 1) / 4


def test_rounding_is_gptq_as_published():
    x, weight = correlated(500, 70).astype("float64"), normal(70, 9)
    levels = compensated(weight, gram := x.T @ x, scales := scales_of(weight))
    order = np.argsort(-np.diag(gram))
    hessian = (gram + 0.01 * np.diag(gram).mean() * np.eye(70))[order][:, order]
    upper, rest = np.linalg.cholesky(np.linalg.inv(hessian)).T, (weight / scales)[order].astype("float64")
    for row in range(70):
        error = rest[row] - np.clip(np.rint(rest[row]), -127, 127)
        rest -= np.outer(upper[row] / upper[row, row], error)
    np.testing.assert_array_equal(levels[order], np.rint(rest))
    errors = [relative_error(x @ (a * b), x @ weight) for a, b in [(levels, scales), nearest(weight)]]
    assert errors[0] < errors[1] / 2


def test_zeros_stay_zero_and_nothing_passes_127():
    x, weight = correlated(500, 70).astype("float64"), normal(70, 200)
    weight[normal(70, 200, seed=1) > 0] = weight[:, 0] = x[:, 5] = 0
    levels = compensated(weight, x.T @ x, scales := scales_of(weight))
    assert not levels[weight == 0].any()
    assert (levels.min(), levels.max()) == (-127, 127)
    errors = [relative_error(x @ (a * b), x @ weight) for a, b in [(levels, scales), nearest(weight)]]
    assert errors[0] < errors[1]


def test_an_even_input_is_not_smoothed():
    for rows in (normal(512, 64), np.zeros((512, 64), "float32")):
        assert (smoothing_for(rows, None, [normal(1, 64, 32)]) == 1).all()


def test_smoothing_rescues_an_outlying_channel():
    layer, sizes = nn.Linear(64, 32), np.array([100] + [1] * 63, "float32")
    layer.weight.set_value(normal(64, 32) / sizes[:, None])
    samples, x = (normal(200, 64, seed=seed) * sizes for seed in (1, 2))
    errors = [
        relative_error(
            oarlock.compress(layer, given, recipe="int8", input_spec=[InputSpec([None, 64])])(x),
            layer(oarlock.to_tensor(x)),
        )
        for given in (None, samples)
    ]
    assert errors[0] > 0.08
    assert errors[1] < 0.015


@pytest.mark.parametrize("recipe", ["2:4-int8", "paired-int8"])
def test_samples_are_read_once_and_make_up_for_pruning(recipe):
    layer, x, spec = mlp(32, 32, 32, 4), correlated(100, 32, seed=5), [InputSpec([None, 32])]
    batches = (correlated(100, 32, seed) for seed in (10, 20, 30))
    errors = [
        relative_error(
            oarlock.compress(layer, given, recipe=recipe, input_spec=spec)(x), layer(oarlock.to_tensor(x))
        )
        for given in (None, batches)
    ]
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("recipe", ["int8", "paired-int8", "float"])
@pytest.mark.parametrize("is_convolution", [False, True])
def test_a_wide_layer_is_fitted_in_parts(recipe, is_convolution, monkeypatch):
    for name, size in (("_WIDE", 16), ("_PART", 32), ("_INPUTS_AN_OUTPUT", 1)):
        monkeypatch.setattr(f"oarlock_asp._calibration.statistics.{name}", size)
    sizes, cholesky = [], np.linalg.cholesky
    monkeypatch.setattr(np.linalg, "cholesky", lambda one: sizes.append(len(one)) or cholesky(one))
    shape = (10, 3, 3) if is_convolution else (90,)
    samples, x = (correlated(400, 90, seed).reshape(-1, *shape) for seed in (1, 5))
    errors = []
    for given in (None, samples):
        oarlock.seed(0)
        layer, spec = nn.Conv2D(10, 6, 3) if is_convolution else nn.Linear(90, 6), [InputSpec([None, *shape])]
        expected = layer(oarlock.to_tensor(x))
        if recipe == "float":
            method = "mask_1d" if given is None else "sparsegpt"
            oarlock.incubate.asp.prune_model(layer, mask_algo=method, calibration=given)
            oarlock.testing.assert_sparse(layer)
        else:
            options = {} if recipe == "int8" else {"prune_output_layer": True}
            layer = oarlock.compress(layer, given, recipe=recipe, input_spec=spec, **options)
        errors.append(relative_error(layer(oarlock.to_tensor(x)), expected))
    assert errors[1] < errors[0] * (1 if recipe == "int8" else 0.7)
    assert 0 < max(sizes) <= 32


def test_a_dense_layer_with_too_few_rows_is_rounded_to_the_nearest():
    layer, spec = nn.Linear(64, 8), [InputSpec([None, 64])]
    with pytest.warns(UserWarning, match="too few rows"):
        model = oarlock.compress(layer, normal(8, 64), recipe="int8", input_spec=spec)
    np.testing.assert_array_equal(
        model.state_dict()["weight:values"].numpy(), nearest(layer.weight.numpy())[0]
    )
