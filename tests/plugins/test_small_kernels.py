"""The NumPy backend's kernels for small arrays, against its general ones in float64."""

import itertools
import math

import numpy as np
import pytest

from helpers import assert_close, normal
from oarlock_numpy import array_kernels
from oarlock_numpy._plugin import NumpyBackend

SMALL, GENERAL = NumpyBackend().kernels, array_kernels(np)


def assert_as_general(name, *arrays, **attributes):
    wide = [one.astype("float64") if one.dtype.kind == "f" else one for one in arrays]
    with np.errstate(all="ignore"):
        expected = GENERAL[name](*wide, **attributes)
    found = SMALL[name](*arrays, **attributes)
    assert (found.dtype, found.shape) == (arrays[0].dtype, expected.shape)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (0, 3), (3, 4, 5), (100, 100)])
def test_sums_over_any_axes(shape):
    x = np.asarray(normal(*shape), "float32")
    subsets = (itertools.combinations(range(x.ndim), count) for count in range(bool(shape), x.ndim + 1))
    for axes, name, keepdim in itertools.product(itertools.chain(*subsets), ("sum", "mean"), (False, True)):
        assert_as_general(name, x, axes=axes, keepdim=keepdim)
        assert_as_general(name, x.T, axes=axes, keepdim=keepdim)


def test_a_sum_does_not_depend_on_where_its_array_lies():
    x = normal(37, 53).astype("float32")
    for axes in ((0,), (1,), (0, 1)):
        found = set()
        for offset in range(16):
            moved = np.empty(x.size + 16, "float32")[offset : offset + x.size].reshape(x.shape)
            moved[...] = x
            found.add(SMALL["sum"](moved, axes=axes, keepdim=False).tobytes())
        assert len(found) == 1


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("labels", [[0, 2, 1, 1], [0, -100, 1, 2]])
def test_cross_entropy(mean, labels):
    logits = np.array([[1e4, 0, -1e4], [-np.inf, 1, 2], [0.5, np.nan, 0], [1, 2, 3]], "float32")
    labels, options = np.array(labels), {"ignore_index": -100, "mean": mean}
    grad = np.asarray(normal(*[] if mean else [4]), "float32")
    usual = normal(4, 3).astype("float32")
    for rows in (logits, usual, usual * 8 + 1000, usual * 100, np.asfortranarray(usual)):
        assert_as_general("cross_entropy_grad", rows, labels, grad, **options)  # without its loss
        assert_as_general("cross_entropy", rows, labels, **options)
        for others in (labels, labels, labels[::-1]):
            assert_as_general("cross_entropy_grad", rows, others, grad, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-7), ("float64", 1e-15)])
def test_erf_is_right_to_its_last_digits(dtype, tolerance):
    x = np.r_[np.linspace(-7, 7, 5001), 10.0 ** np.arange(-30, 30), -np.inf, np.inf, np.nan].astype(dtype)
    np.testing.assert_allclose(SMALL["erf"](x), [math.erf(one) for one in x], tolerance)
    assert_close(SMALL["erf"](x[0]), -1)
