import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.testing import assert_close, gradcheck
from oarlock_snake import snake

X = np.linspace(-3, 3, 12, dtype="float32").reshape(4, 3)
FREQUENCY = np.array([0.5, 1, 2], "float32")
EXPECTED = X + (1 - np.cos(2 * FREQUENCY * X)) / (2 * FREQUENCY)


class Snake(nn.Layer):
    def __init__(self):
        super().__init__()
        self.frequency = self.create_parameter([3], nn.initializer.Assign(FREQUENCY))

    def forward(self, x):
        return snake(x, self.frequency)


def test_eagerly(oarlock_device):
    assert_close(Snake()(oarlock.to_tensor(X)), EXPECTED)
    assert_close(snake(oarlock.to_tensor(0.0), 2), 0)


def test_first_and_second_gradients(oarlock_device):
    gradcheck(snake, [X, FREQUENCY], order=2)


def test_in_a_plan_with_its_gradient(oarlock_device, static_program):
    layer = Snake()
    result = layer(static.data("x", [None, 3]))
    (gradient,) = static.gradients(result.sum(), layer.frequency)
    planned = static_program.run({"x": X}, [result, gradient])
    oarlock.disable_static()
    layer = Snake()
    layer(oarlock.to_tensor(X)).sum().backward()
    assert_close(planned, [EXPECTED, layer.frequency.grad])


def test_a_saved_model_loads_and_names_this_plugin_if_it_is_missing(oarlock_plugins, tmp_path):
    oarlock.jit.save(Snake(), tmp_path / "model", [static.InputSpec([None, 3])])
    assert_close(oarlock.jit.load(tmp_path / "model")(X), EXPECTED)
    oarlock_plugins.unregister(name="snake")
    with pytest.raises(ValueError, match="plugin 'snake' of oarlock-snake"):
        oarlock.jit.load(tmp_path / "model")


def test_integers_are_refused(oarlock_plugins):
    with pytest.raises(TypeError, match="floats of one dtype"):
        snake(oarlock.to_tensor([1]))
