"""float16 and bfloat16 on the native kernels, against NumPy's."""

import ml_dtypes
import numpy as np
import pytest

import oarlock
from helpers import assert_as_on_numpy, assert_close, kernels, normal, prepare, without_plugin
from oarlock import nn
from oarlock.incubate import asp
from oarlock.nn import functional as F
from oarlock_native._codegen import targets
from oarlock_native._kernels.pairs import has_dot

DTYPES = pytest.mark.parametrize("dtype", [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)], ids=str)


def last_place(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


@DTYPES
def test_every_value_converts_and_rounds_as_in_numpy(dtype, instruction_set):
    every = np.arange(1 << 16).astype("uint16").view(dtype)[:-3]
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        halfway = wide / 2 + np.roll(wide, 1) / 2
        expected = wide, halfway.astype(dtype), every * every + every
        plan, feed = prepare(lambda x, y: [x.astype("float32"), y.astype(dtype), x * x + x], every, halfway)
        for actual, wanted in zip(plan(feed), expected, strict=True):
            np.testing.assert_array_equal(actual.astype("float32"), wanted.astype("float32"))
    assert ("numpy" in kernels(plan)) == (instruction_set == "sse2" and dtype == "float16")


@DTYPES
def test_an_encoder_layer_is_all_native(dtype):
    layer = nn.TransformerEncoderLayer(64, 4, 96, activation="gelu").to(dtype=dtype).eval()
    plan = assert_as_on_numpy(layer, normal(2, 19, 64).astype(dtype), tolerance=2 * last_place(dtype))
    assert all(kernel.startswith("native") for kernel in kernels(plan))


@DTYPES
def test_convolutions_and_their_gradients_are_all_native(dtype):
    model = nn.Sequential(nn.Conv2D(3, 8, 3), nn.MaxPool2D(2), nn.Conv2D(8, 8, 3, groups=8)).to(dtype=dtype)

    def function(x):
        x.stop_gradient = False
        return [result := model(x), *oarlock.grad(result.square().sum(), [x, *model.parameters()])]

    plan = assert_as_on_numpy(function, normal(2, 3, 12, 11).astype(dtype), tolerance=2 * last_place(dtype))
    assert all(kernel.startswith("native") for kernel in kernels(plan))


@DTYPES
@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("shape", [(5, 32), (5, 32, 4, 4)])
def test_a_loaded_model_keeps_its_weights_and_passes_nan_on(dtype, pruned, shape, tmp_path):
    model = (nn.Linear(32, 70) if len(shape) == 2 else nn.Conv2D(32, 70, 3)).to(dtype=dtype)
    if pruned:
        asp.prune_model(model)
    x = oarlock.to_tensor(normal(*shape).astype(dtype))
    oarlock.jit.save(model, tmp_path / "model", [x])
    loaded = oarlock.jit.load(tmp_path / "model")
    for _ in range(2):
        with without_plugin("native"):
            expected = model(x).astype("float32")
        assert_close(loaded(x).astype("float32"), expected, last_place(dtype))
        x[1, 3] = np.nan
    is_in_pairs = dtype != "float16" and has_dot(targets.host())
    assert ("dense bfloat16" in str(loaded.plan())) == is_in_pairs
    assert ("sparse 2:4" in str(loaded.plan())) == (pruned and not is_in_pairs)
    np.testing.assert_array_equal(loaded.state_dict()["weight"].numpy(), model.weight.numpy())


@DTYPES
def test_long_sums_are_not_rounded_on_the_way(dtype):
    plan, feed = prepare(lambda x: [x.sum(0), x.sum(1), F.linear(x, x.T)], np.ones((3, 4096), dtype))
    assert [float(result.ravel()[0]) for result in plan(feed)] == [3, 4096, 4096]
