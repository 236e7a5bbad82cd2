"""`oarlock compress` and `prune` on recurrent models."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import oarlock
from helpers import normal
from int8_helpers import relative_error
from oarlock import nn
from oarlock._cli import main
from oarlock.static import InputSpec
from onnx_helpers import run_onnxruntime


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(16, 16, direction="bidirect"), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


@pytest.fixture
def model(tmp_path, monkeypatch, oarlock_plugins):
    oarlock_plugins.unregister(name="native")
    monkeypatch.chdir(tmp_path)
    np.savez("samples.npz", x=normal(120, 3, 4) @ normal(4, 16))
    oarlock.onnx.export(model := Tagger(), "tagger", [InputSpec(["batch", "length", 16], name="x")])
    return model


def rows_after(command):
    result = CliRunner().invoke(
        main, f"{command} --calibration samples.npz --json".split(), catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return {row["name"].removeprefix("rnn."): row for row in json.loads(result.stdout)["weights"]}


@pytest.mark.parametrize("target", ["small.oarlock", pytest.param("small.onnx", marks=pytest.mark.slow)])
def test_the_input_products_become_int8_and_the_rest_is_reported(model, target):
    rows = rows_after(f"compress tagger.onnx --recipe int8 -o {target}")
    assert [rows[f"weight_{kind}_l0_reverse"]["dtype"] for kind in ("ih", "hh")] == ["int8", "float32"]
    assert "a recurrent layer multiplies its state by it" in rows["weight_hh_l0"]["skipped"]
    x = normal(3, 9, 4) @ normal(4, 16)
    result = run_onnxruntime(target, {"x": x})[0] if target == "small.onnx" else oarlock.jit.load(target)(x)
    assert 0 < relative_error(np.asarray(result), model(oarlock.to_tensor(x)).numpy()) < 0.05


@pytest.mark.slow
def test_prune_takes_both_kinds_of_weight(model):
    rows = rows_after("prune tagger.onnx -o small.oarlock")
    assert [name for name, row in rows.items() if row["pattern"] != "2:4"] == ["head.weight"]
