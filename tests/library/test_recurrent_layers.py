"""LSTM, GRU and SimpleRNN in every mode, against what real Paddle 3.3.1 gave."""

import copy
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import oarlock
from helpers import assert_close, finite_differences, kernels, leaf, normal, without_plugin
from oarlock import nn, static
from oarlock.static import InputSpec
from recurrent_cases import LAYERS, flat, results_of, three_passes, with_values

PADDLE = safetensors.numpy.load_file(Path(__file__).parents[1] / "data" / "paddle-recurrent.safetensors")
LENGTHS = np.int64([4, 1, 3, 2])


def joined(arrays):
    return np.concatenate([np.ravel(one) for one in arrays])


@pytest.mark.parametrize("name", LAYERS)
def test_eager_mode(name):
    assert_close(joined(results_of(oarlock, name)), PADDLE[name])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "gru-both" else [pytest.mark.slow]) for name in LAYERS]
)
def test_a_program_over_a_free_length(name, engine):
    with static.program_guard(main := static.Program(), startup := static.Program()):
        layer, x = LAYERS[name](nn), static.data("x", [None, None, 3])
        x.stop_gradient = False
        result = three_passes(oarlock, layer, x, static.data("lengths", [None], "int64"))
        loss = (result * static.data("weights", [None])).sum()
        fetches = [
            result,
            *static.gradients(loss, [x, *(one for one in layer.parameters() if one.trainable)]),
        ]
    static.Executor().run(startup)
    with_values(layer)
    feed = {"x": normal(4, 4, 3), "lengths": LENGTHS}
    feed["weights"] = normal(*static.Executor().run(main, feed, [result])[0].shape)
    plan = static.Executor().prepare(main, feed, fetches)
    assert_close(joined(plan(feed)), PADDLE[name])
    assert ("native dense recurrence" in kernels(plan)) == (engine == "native")


class Tagger(nn.Layer):
    def __init__(self, **options):
        super().__init__()
        self.rnn, self.head = nn.LSTM(3, 40, 2, **options), nn.Linear(40, 2)

    def forward(self, x, lengths):
        return self.head(self.rnn(x, sequence_length=lengths)[0])


def losses_of(model, wrap):
    optimizer = oarlock.optimizer.Adam(0.01, parameters=model.parameters())

    @wrap
    def step(x, lengths):
        loss = (model(x, lengths) - x[..., :2].cumsum(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    batches = [(normal(4, length, 3), LENGTHS + length - 4) for length in (6, 9, 5, 7, 6)]
    return [step(*map(oarlock.to_tensor, batch)).item() for batch in batches], step


def test_to_static_trains_as_eager_mode_does():
    model = Tagger()
    with without_plugin("native"):
        expected, _ = losses_of(copy.deepcopy(model), lambda step: step)
    specs = [InputSpec([None, None, 3]), InputSpec([None], "int64")]
    losses, step = losses_of(model, lambda step: oarlock.jit.to_static(step, specs))
    assert_close(losses, expected, 1e-4)
    assert losses[-1] < losses[0]
    assert (step.trace_count, step.rerun_reason) == (1, None)


@pytest.mark.slow
def test_large_eager_calls_run_as_plans(monkeypatch):
    model = Tagger()
    with without_plugin("native"):
        expected, _ = losses_of(copy.deepcopy(model), lambda step: step)
    monkeypatch.delattr("oarlock._ops.recurrent.ops.unrolled")
    assert_close(losses_of(model, lambda step: step)[0], expected, 1e-4)


def test_a_saved_model_takes_any_length(tmp_path, engine):
    model = Tagger(dropout=0.5)
    oarlock.jit.save(model, tmp_path / "tagger", [InputSpec([None, None, 3]), InputSpec([None], "int64")])
    loaded, inputs = oarlock.jit.load(tmp_path / "tagger"), [normal(4, 7, 3), LENGTHS]
    assert_close(loaded(*inputs), model.eval()(*map(oarlock.to_tensor, inputs)))
    assert loaded.state_dict().keys() == model.state_dict().keys()


def test_dropout_is_between_layers_and_only_in_training():
    x, one, two = oarlock.to_tensor(normal(2, 3, 3)), nn.GRU(3, 5, dropout=0.5), nn.GRU(3, 5, 2, dropout=0.5)
    assert_close(one(x)[0], one.eval()(x)[0])
    (_, trained), (_, evaluated) = two(x), two.eval()(x)
    assert_close(trained[0], evaluated[0])
    assert not np.allclose(trained[1], evaluated[1])


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_mixed_precision(level):
    layer, x = nn.GRU(3, 5, 2), oarlock.to_tensor(normal(2, 4, 3))
    expected = oarlock.grad(layer(x)[0].square().sum(), layer.parameters())
    with oarlock.amp.auto_cast(level=level):
        outputs, _ = layer(x)
    gradients = oarlock.grad(outputs.square().sum(), layer.parameters())
    assert {one.dtype for one in (outputs, *gradients)} == {oarlock.float32}
    assert_close(joined(gradients), joined(expected), 5e-3)
    assert (joined(gradients) != joined(expected)).any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes(dtype):
    layer, x = nn.LSTM(3, 5), oarlock.to_tensor(normal(2, 4, 3))
    expected, actual = flat(layer(x)), flat(layer.to(dtype=dtype)(x.astype(dtype)))
    actual[0].sum().backward()
    assert {one.dtype.name for one in (*actual, layer.weight_hh_l0.grad)} == {dtype}
    assert_close(joined(one.astype("float32") for one in actual), joined(expected), 2e-2)


def test_second_derivative():
    layer, x = nn.LSTM(2, 3, proj_size=2).to(dtype="float64"), normal(2, 3, 2).astype("float64")

    def squared_gradient(x):
        result = layer(x, sequence_length=oarlock.to_tensor([3, 2]))[0].square().sum()
        return sum(one.square().sum() for one in oarlock.grad(result, layer.parameters(), create_graph=True))

    (gradient,) = oarlock.grad(squared_gradient(given := leaf(x)), given)
    expected = finite_differences(lambda moved: squared_gradient(leaf(moved)).item(), [x], 0, np.ones)
    assert_close(gradient, expected, 1e-6)


def test_a_cell_with_hooks_or_its_own_forward_is_called_at_every_step():
    class Doubled(nn.GRUCell):
        def forward(self, inputs, states=None):
            return super().forward(inputs * 2, states)

    x, lengths = oarlock.to_tensor(normal(4, 4, 3)), oarlock.to_tensor(LENGTHS)
    plain, doubled = (nn.RNN(with_values(kind(3, 5)), is_reverse=True) for kind in (nn.GRUCell, Doubled))
    expected = joined(plain(x * 2, None, lengths))
    assert_close(joined(doubled(x, None, lengths)), expected)
    plain.cell.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2, inputs[1]))
    assert_close(joined(plain(x, None, lengths)), expected)
    with static.program_guard(static.Program()), pytest.raises(ValueError, match="only for a fixed length"):
        doubled(static.data("x", [4, None, 3]))


def test_summary(capsys):
    assert oarlock.summary(nn.LSTM(3, 5, 2), (2, 7, 3))["total_params"] == 20 * (3 + 5 + 2) + 20 * (5 + 5 + 2)
    assert oarlock.summary(nn.RNN(nn.GRUCell(3, 5)), (2, 7, 3))["total_params"] == 150
    printed = capsys.readouterr().out
    assert (printed.count("LSTM"), printed.count("GRUCell")) == (1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.GRU(3, 5, direction="backward"), "direction"),
        (lambda x: nn.LSTM(3, 5, proj_size=5), "proj_size must be"),
        (lambda x: nn.GRU(3, 0), "hidden_size must be above 0"),
        (lambda x: nn.GRU(4, 5)(x), "input_size is 4, but its input has 3"),
        (lambda x: nn.GRU(3, 5)(x[0]), r"takes \[batch, length, input_size\]"),
        (lambda x: nn.RNN(nn.GRUCell(3, 5))(x[0]), r"takes \[batch, length, input_size\], not \[4, 3\]"),
        (lambda x: nn.GRU(3, 5)(x.numpy()), "use oarlock.to_tensor"),
        (lambda x: nn.GRUCell(3, 5)(x), "nn.RNN runs a sequence"),
        (lambda x: nn.GRU(3, 5)(x, oarlock.zeros([1, 1, 5])), r"must have the shape \[1, 2, 5\]"),
        (lambda x: nn.LSTM(3, 5)(x, oarlock.zeros([1, 2, 5])), r"a pair \(h, c\)"),
        (
            lambda x: nn.GRU(3, 5)(x, None, oarlock.to_tensor([4])),
            r"sequence_length must have the shape \[2\]",
        ),
        (lambda x: nn.GRU(3, 5)(x, None, oarlock.to_tensor([4, 5])), "sequence_length must be from 0"),
        (lambda x: nn.GRU(3, 5)(x, None, oarlock.ones([2])), "must hold integers"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(oarlock.zeros([2, 4, 3]))
