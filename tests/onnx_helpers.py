"""The tiny models that torch exported, inputs for them, and onnxruntime as the judge."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

EXPORTS = Path(__file__).parent / "data" / "onnx"
EXPORTED = [f"{name}-{way}" for name in ("bert", "gpt2", "vit", "resnet") for way in ("script", "dynamo")]


def exported(name):
    return EXPORTS / f"{name}.onnx"


def feed_for(name, batch, length=10, seed=0):
    """Text is padded at the end, to lengths of 2 or more."""
    random = np.random.default_rng(seed)
    if name.startswith(("vit", "resnet")):
        return {"pixel_values": random.standard_normal((batch, 3, 16, 16), "float32")}
    lengths = random.integers(2, length + 1, (batch, 1))
    mask = (np.arange(length) < lengths).astype("int64")
    return {"input_ids": random.integers(50, size=(batch, length)), "attention_mask": mask}


def run_onnxruntime(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options).run(None, feed)


def write_graph(path, text, opset=18, **initializers):
    """A model from ONNX's own text form."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "other": 1]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(one, name) for name, one in initializers.items()
    )
    onnx.save(model, path)
    return path
