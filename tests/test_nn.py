import copy

import numpy as np
import pytest

import oarlock
from helpers import assert_close, mlp, normal
from oarlock import nn


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.rest = nn.LayerList([nn.Linear(4, 4, bias_attr=False)])
        self.rest[0].weight = self.first.weight
        self.register_buffer("scale", oarlock.ones([4]))


def test_parameters_are_listed_once_and_state_under_every_path():
    model = Tied()
    assert [name for name, _ in model.named_parameters()] == ["first.weight", "first.bias"]
    assert [parameter.name for parameter in model.parameters()] == ["linear_0.w_0", "linear_0.b_0"]
    assert list(model.state_dict()) == ["scale", "first.weight", "first.bias", "rest.0.weight"]


def test_sequential_applies_its_layers_in_order():
    model, x = mlp(4, 6, 2), normal(3, 4)
    w1, b1, w2, b2 = (parameter.numpy() for parameter in model.parameters())
    assert_close(model(oarlock.to_tensor(x)), np.maximum(x @ w1 + b1, 0) @ w2 + b2)
    assert model[:2](oarlock.to_tensor(x)).shape == [3, 6]
    assert "(0): Linear(in_features=4, out_features=6)" in repr(model)
    assert nn.Sequential(("head", model[2]))["head"] is model[-1]


def test_modes_reach_every_sublayer():
    model = Tied().eval()
    assert not any(layer.training for layer in model.sublayers(include_self=True))
    assert model.train().rest[0].training


def test_weights_start_as_xavier_uniform_and_biases_as_zeros():
    layer = nn.Linear(200, 100)
    assert np.abs(layer.weight.numpy()).max() == pytest.approx((6 / 300) ** 0.5, rel=1e-2)
    assert not layer.bias.numpy().any()


def test_param_attr():
    layer = nn.Linear(2, 2, oarlock.ParamAttr("w", nn.initializer.Constant(3), trainable=False))
    assert (layer.weight.name, layer.weight.stop_gradient, layer.weight.tolist()) == ("w", True, [[3, 3]] * 2)
    with pytest.raises(ValueError, match=r"must return a Tensor of float32\[2, 2\]"):
        nn.Linear(2, 2, nn.initializer.Assign([1, 2]))


def test_a_deep_copy_has_its_own_weights_and_keeps_ties():
    model = Tied()
    twin = copy.deepcopy(model)
    twin.first.weight.set_value(np.zeros((4, 4), "float32"))
    assert twin.rest[0].weight is twin.first.weight
    assert model.first.weight.numpy().all()


def test_set_state_dict_loads_all_or_nothing():
    source, target = mlp(4, 6, 2), mlp(4, 6, 2)
    before = target[0].weight.numpy()
    with pytest.raises(ValueError, match=r"'2.bias' is float32\[3\]"):
        target.set_state_dict({**source.state_dict(), "2.bias": normal(3)})
    assert np.array_equal(target[0].weight, before)
    with pytest.raises(ValueError, match="nothing was loaded"):
        target.set_state_dict({"other": normal(3)})
    with pytest.warns(UserWarning, match="2.bias"):
        assert "2.bias" in target.set_state_dict({"0.bias": normal(6)})[0]
    assert target.set_state_dict(source.state_dict()) == ([], [])
    assert np.array_equal(target[0].weight, source[0].weight)
