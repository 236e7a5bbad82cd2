"""Resizing, transposed convolution, sizes from the data and a random op's own seed, beside the CPU."""

import numpy as np

import oarlock
from helpers import assert_close, normal, run_as_plan
from oarlock.extension.ops import find_op, sizes_from
from oarlock.nn import functional as F


def test_an_enlarged_image_is_as_on_the_cpu(gpu):
    def function(x, weight, counts):
        grown = F.conv2d_transpose(x, weight, stride=2, output_padding=1)
        return [F.interpolate(grown, sizes_from(counts), mode="bicubic"), F.interpolate(grown, None, 1.5)]

    arrays = normal(2, 3, 4, 5), normal(3, 2, 3, 3), np.array([7, 13])
    with oarlock.device.device_guard("cpu"):
        expected = [one.numpy() for one in function(*map(oarlock.to_tensor, arrays))]
    for results in (function(*map(oarlock.to_tensor, arrays)), run_as_plan(function, *arrays)):
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted)


def test_an_own_seed_replaces_the_users_eagerly_and_in_a_plan(gpu):
    def draw():
        return [find_op("normal")(shape=(5,), dtype=np.dtype("float32"), own_seed=7) * 2]

    oarlock.seed(1)
    (eager,) = draw()
    oarlock.seed(2)
    assert_close(run_as_plan(draw)[0], eager)
