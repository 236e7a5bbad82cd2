"""Op names and their attributes are part of the file format. The files here must never be made again."""

from pathlib import Path

import numpy as np
import safetensors.numpy

import oarlock

DATA = Path(__file__).parents[2] / "data"


def test_a_model_that_resizes_recurs_and_sums_integers_opens(engine):
    """It came from ONNX, and the results are onnxruntime's."""
    model = oarlock.jit.load(DATA / "model-v2-onnx-ops.oarlock")
    recorded = safetensors.numpy.load_file(DATA / "model-v2-onnx-ops.safetensors")
    assert {node.op.name for node in model.program().nodes} >= {
        *(f"oarlock.{name}" for name in ("conv2d_transpose", "recurrence", "resize", "sizes")),
        *(f"quant.{name}" for name in ("dynamic_quantize", "integer_conv2d", "integer_matmul")),
    }
    for name, result in zip(model.output_names, model(recorded["x"], recorded["n"]), strict=True):
        np.testing.assert_allclose(result.numpy(), recorded[name], atol=1e-5)


def test_a_model_that_sums_windows_and_bins_opens(engine):
    """`avg_pool2d(x, 3, 2, 1)` and `adaptive_avg_pool2d(x, [1, 2])`."""
    model = oarlock.jit.load(DATA / "model-v2-pooling.oarlock")
    assert {node.op.name for node in model.program().nodes} >= {"oarlock.window_sums", "oarlock.bin_sums"}
    windows, bins = model(np.arange(9, dtype="float32").reshape(1, 1, 3, 3))
    assert (windows.flatten().tolist(), bins.flatten().tolist()) == ([2, 3, 5, 6], [3.5, 4.5])
