import numpy as np
import pytest

import oarlock
import oarlock_gradient_monitor as monitor
from oarlock import nn, static
from oarlock.testing import assert_close

pytestmark = pytest.mark.usefixtures("oarlock_plugins")


def stepper(model):
    optimizer = oarlock.optimizer.SGD(0.1, parameters=model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


@pytest.mark.parametrize("wrap", [lambda step: step, oarlock.jit.to_static], ids=["eager", "plan"])
def test_it_stops_at_the_first_nan_before_any_update(wrap, oarlock_device):
    model = nn.Sequential(("head", nn.Linear(2, 1)))
    monitor.watch(model)
    step = wrap(stepper(model))
    step(oarlock.to_tensor([[3.0, 4.0]]))
    before = [one.numpy() for one in model.parameters()]
    with pytest.raises(monitor.NonFiniteGradientError, match=r"head\.weight has NaN in its backward pass 2"):
        step(oarlock.to_tensor([[1.0, np.nan]]))
    assert_close(model.parameters(), before)
    assert_close(monitor.norms(model)["head.weight"], [5, np.nan], equal_nan=True)


def test_in_a_program(static_program):
    loss = static.nn.fc(static.data("x", [None, 2]), 1, name="out").sum()
    oarlock.optimizer.SGD(0.1).minimize(loss)
    static_program.run({"x": np.array([[3, 4]], "float32")}, [loss])
    assert_close(monitor.norms(static_program.main), {"out.w_0": [5], "out.b_0": [1]})
    with pytest.raises(monitor.NonFiniteGradientError, match=r"out\.w_0 has infinity"):
        static_program.run({"x": np.array([[np.inf, 4]], "float32")}, [loss])


def test_patience_allows_what_a_loss_scaler_skips():
    model = nn.Linear(1, 1)
    monitor.watch(model, patience=2)
    for value in (np.inf, np.inf, 1, np.inf, np.inf):
        model(oarlock.full([1, 1], value)).sum().backward()
    with pytest.raises(monitor.NonFiniteGradientError):
        model(oarlock.full([1, 1], np.inf)).sum().backward()


def test_the_plot_names_each_parameter(tmp_path):
    model = nn.Sequential(("$odd_^", nn.Linear(2, 1)))
    with pytest.raises(ValueError, match="train it first"):
        monitor.plot(model, tmp_path / "norms.svg")
    stepper(model)(oarlock.ones([1, 2]))
    monitor.plot(model, tmp_path / "norms.svg")
    assert "$odd_^.weight" in (tmp_path / "norms.svg").read_text("utf-8")
