"""Pruning recurrent layers, built here or loaded."""

import copy

import numpy as np
import pytest

import oarlock
from helpers import assert_close, kernels, most_in_a_group, normal, without_plugin
from oarlock import nn, static
from oarlock.incubate import asp
from onnx_helpers import run_onnxruntime
from recurrent_cases import feed_of, write_layer

SPEC = [static.InputSpec([None, None, 8], name="x")]


class Outputs(nn.Sequential):
    def forward(self, x):
        return self[0](x)[0]


def most_along_inputs(model):
    """In a group of each matrix. A projection is `[inputs, outputs]`, and the others are the reverse."""
    matrices = [(one.name, one.numpy()) for one in model.parameters() if one.ndim == 2]
    return {most_in_a_group(one if name.endswith("w_2") else one.T) for name, one in matrices}


def test_masks_hold_in_training(oarlock_plugins):
    oarlock_plugins.unregister(name="native")
    layer = nn.LSTM(8, 12, 2, direction="bidirect", proj_size=8)
    optimizer = asp.decorate(oarlock.optimizer.Adam(0.1, parameters=layer.parameters()))
    assert len(asp.prune_model(layer)) == 12
    before = layer.weight_hh_l0.numpy()
    layer(oarlock.to_tensor(normal(2, 3, 8)))[0].square().sum().backward()
    optimizer.step()
    assert most_along_inputs(layer) == {2}
    np.testing.assert_array_equal(layer.weight_hh_l0.numpy() != before, before != 0)


def test_masks_hold_in_a_program(engine):
    with static.program_guard(main := static.Program(), startup := static.Program()):
        layer = nn.GRU(8, 12)
        loss = layer(static.data("x", [None, None, 8]))[0].square().mean()
        asp.decorate(oarlock.optimizer.SGD(1.0)).minimize(loss)
    (executor := static.Executor()).run(startup)
    asp.prune_model(main)
    first, _, last = (executor.run(main, {"x": normal(2, 3, 8)}, [loss])[0] for _ in range(3))
    assert last < first
    assert most_along_inputs(layer) == {2}


@pytest.mark.parametrize("way", ["saved", pytest.param("exported", marks=pytest.mark.slow)])
def test_a_pruned_file_runs_sparse(way, tmp_path):
    model = Outputs(nn.GRU(8, 12))
    asp.prune_model(model)
    (oarlock.jit.save if way == "saved" else oarlock.onnx.export)(model, tmp_path / "model", SPEC)
    loaded = (
        oarlock.jit.load(tmp_path / "model") if way == "saved" else oarlock.onnx.load(tmp_path / "model.onnx")
    )
    assert {"native sparse 2:4 product", "native sparse 2:4 recurrence"} <= set(kernels(loaded.plan()))
    x = normal(1, 3, 8)
    assert_close(loaded(x), model(oarlock.to_tensor(x)))


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [24, 260])
@pytest.mark.parametrize(("op", "options"), [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1})])
def test_a_stack_of_directions(op, options, hidden, tmp_path):
    options = {
        "features": 8,
        "hidden": hidden,
        "direction": "bidirectional",
        "optional": "B lengths",
        **options,
    }
    model = oarlock.onnx.load(write_layer(tmp_path / "dense.onnx", op, **options))
    assert asp.prune_model(model).keys() == {"W", "R"}
    assert {most_in_a_group(np.moveaxis(model.state_dict()[name].numpy(), 2, 0)) for name in "WR"} == {2}
    oarlock.onnx.export(model, tmp_path / "pruned")
    for batch in (1, 5, 20, 45):
        feed = feed_of(model, 4, batch)
        assert_close(model(**feed)[0], run_onnxruntime(tmp_path / "pruned.onnx", feed)[0])
    feed = feed_of(model, 4, 1)
    feed["x"][1] = np.nan  # which the sparse kernels leave to the reference
    assert np.isnan(model(**feed)[0].numpy()[:, :, 0, 0]).T.tolist() == [[0, 1, 1, 1], [1, 1, 0, 0]]
    assert kernels(model.plan()).count("native sparse 2:4 recurrence") == 2


@pytest.mark.parametrize(
    "layer", [lambda: nn.GRU(8, 12, direction="bidirect"), lambda: nn.LSTM(8, 12, proj_size=8)]
)
def test_calibration_sees_the_states(layer):
    """The inputs have few directions, so the states do too, and their weights can make up for zeros."""
    dense, x = Outputs(layer()), normal(64, 6, 2) @ normal(2, 8)
    first = [name for name, one in dense.named_parameters() if one.name.endswith("w_0")]
    asp.set_excluded_layers(first)
    errors = []
    with without_plugin("native"):
        for options in ({}, {"mask_algo": "sparsegpt", "calibration": [x]}):
            asp.prune_model(pruned := copy.deepcopy(dense), **options)
            errors.append((pruned(oarlock.to_tensor(x)) - dense(oarlock.to_tensor(x))).norm().item())
    assert 0 < errors[1] < errors[0] / 2
