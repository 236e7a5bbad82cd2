"""Recurrent layers. Run as a script, this records Paddle's results for the tests that run without it."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import oarlock
from helpers import assert_close, normal
from recurrent_cases import LAYERS, flat, results_of, with_values

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

CLASSES = ["SimpleRNNCell", "GRUCell", "LSTMCell", "RNN", "BiRNN", "SimpleRNN", "GRU", "LSTM"]


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name, compare):
    compare(lambda p: results_of(p, name))


@pytest.mark.parametrize("name", CLASSES[:3])
def test_cells(name, compare):
    def script(p):
        cell, x = with_values(getattr(p.nn, name)(3, 5)), p.to_tensor(normal(4, 3))
        return [*flat([cell(x, cell(x)[1]), cell.get_initial_states(x, init_value=2.0)]), repr(cell)]

    compare(script)


def test_a_cell_of_ones_own(compare):
    def script(p):
        class Decaying(p.nn.RNNCellBase):
            state_shape = ((3,), (3,))

            def forward(self, inputs, states, rate):
                total = states[0] * rate + inputs
                return total - states[1], (total, inputs)

        layer = p.nn.RNN(Decaying(), is_reverse=True)
        return flat(layer(p.to_tensor(normal(2, 4, 3)), sequence_length=p.to_tensor([4, 2]), rate=0.5))

    compare(script)


@pytest.mark.parametrize("name", CLASSES)
def test_signatures(name, compare):
    def script(p):
        for method in (getattr(p.nn, name).__init__, getattr(p.nn, name).forward):
            yield str([(one.name, one.default) for one in inspect.signature(method).parameters.values()])

    compare(script)


@pytest.mark.parametrize("name", LAYERS)
def test_names(name, compare):
    def script(p):
        with p.utils.unique_name.guard():
            state = LAYERS[name](p.nn).state_dict()
        return [str([(key, one.name, list(one.shape), one.stop_gradient) for key, one in state.items()])]

    compare(script)


def test_initialisation(compare):
    def script(p):
        values = [one.numpy() for one in p.nn.LSTM(200, 400, proj_size=100).parameters()]
        return [np.float32([one.min(), one.max(), one.std()]) for one in values]

    compare(script, 0.05)


@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_loads(name, paddle, tmp_path):
    theirs, ours, x = LAYERS[name](paddle.nn), LAYERS[name](oarlock.nn), normal(4, 4, 3)
    paddle.save(theirs.state_dict(), str(tmp_path / "layer.pdparams"))
    assert ours.set_state_dict(oarlock.load(tmp_path / "layer.pdparams")) == ([], [])
    assert_close(ours(oarlock.to_tensor(x))[0], theirs(paddle.to_tensor(x))[0].numpy())


if __name__ == "__main__":
    import paddle

    recorded = {name: np.concatenate([one.ravel() for one in results_of(paddle, name)]) for name in LAYERS}
    safetensors.numpy.save_file(recorded, Path(__file__).parents[1] / "data" / "paddle-recurrent.safetensors")
