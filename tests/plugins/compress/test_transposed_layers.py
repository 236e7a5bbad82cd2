"""A model with a transposed convolution, under `oarlock compress` and `oarlock prune`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import oarlock
from helpers import normal
from oarlock import nn
from oarlock._cli import main


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = [nn.Conv2D(4, 8, 3, padding=1), nn.ReLU(), nn.Conv2DTranspose(8, 8, 2, 2), nn.Upsample(None, 2)]
    spec = [oarlock.static.InputSpec([None, 4, None, None], name="x")]
    oarlock.onnx.export(nn.Sequential(*layers, nn.Conv2D(8, 2, 1)), "model", spec)
    np.savez("samples.npz", x=normal(40, 4, 6, 6))

    def run(command):
        options = "model.onnx --calibration samples.npz -o new.oarlock --no-peers --json"
        result = CliRunner().invoke(main, f"{command} {options}".split(), catch_exceptions=False)
        return {row["name"]: str(row) for row in json.loads(result.stdout)["weights"]}

    return run


@pytest.mark.slow
def test_it_stays_in_float_under_int8_and_the_report_says_why(report):
    rows = report("compress --recipe int8")
    assert "int8 convolution" in rows["0.weight"]
    assert "a transposed convolution, which has no int8 kernel" in rows["2.weight"]


@pytest.mark.slow
def test_pruned_it_runs_sparse(report):
    assert "sparse 2:4 transposed convolution" in report("prune")["2.weight"]
