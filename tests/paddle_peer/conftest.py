"""These tests run the same code with `oarlock` and with real `paddle`. Run them by `make test-peers`."""

import numpy as np
import pytest

import oarlock
from helpers import assert_close


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.fixture
def compare(paddle):
    def compare(script, tolerance=1e-5):
        ours, theirs = list(script(oarlock)), list(script(paddle))
        assert ours
        for actual, expected in zip(ours, theirs, strict=True):
            if isinstance(expected, str):
                assert actual == expected
                continue
            actual, expected = (
                one.numpy() if hasattr(one, "numpy") else np.asarray(one) for one in (actual, expected)
            )
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, tolerance)

    return compare
