"""Interpolation and transposed convolution beside Paddle's."""

import inspect

import numpy as np
import pytest

import oarlock
from helpers import normal
from op_cases import inputs_for, results_of
from resampling_cases import CASES

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

LAYERS = {
    "Conv1DTranspose": ((4, 6, 3, 2, 1, 1, 2, 3), (2, 4, 5)),
    "Conv2DTranspose": ((4, 6, 3, 2, 1, 1, 3, 2), (2, 4, 5, 3)),
    "Upsample": ((None, 1.5, "BILINEAR", False, 1), (2, 4, 5, 3)),
    "UpsamplingNearest2D": ((7,), (2, 4, 5, 3)),
    "UpsamplingBilinear2D": ((None, 2), (2, 4, 5, 3)),
}


@pytest.mark.parametrize(("function", "shapes"), CASES.values(), ids=CASES)
def test_value_and_gradients(function, shapes, compare):
    compare(lambda p: results_of(p, function, inputs_for(shapes, "float32")))


def test_the_nearest_pixel_and_the_size_are_rounded_alike(compare):
    def script(p):
        for length in range(1, 100, 3):
            x = p.arange(length, dtype="float32").reshape([1, 1, 1, -1])
            yield from (p.nn.functional.interpolate(x, [1, size]) for size in range(2, 60, 4))
            yield from (p.nn.functional.interpolate(x, None, [1, scale]) for scale in (1.15, 2.3, 3, 1.7))

    compare(script, 0)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_their_arguments_in_the_same_order(name, compare, paddle):
    arguments, shape = LAYERS[name]
    ours, theirs = (list(inspect.signature(getattr(p.nn, name)).parameters) for p in (oarlock, paddle))
    assert ours == theirs

    def script(p):
        layer = getattr(p.nn, name)(*arguments)
        for parameter in layer.parameters():
            parameter.set_value(normal(*parameter.shape))
        return [layer(p.to_tensor(normal(*shape))), " ".join(layer.state_dict())]

    compare(script)


def test_weights_start_as_paddles_do(paddle):
    ours, theirs = (p.nn.Conv2DTranspose(32, 64, 3).weight for p in (oarlock, paddle))
    assert np.std(ours.numpy()) == pytest.approx(np.std(theirs.numpy()), rel=0.03)
    assert ours.name.startswith("conv2d_transpose_")
