"""Small graphs from nodes, for the operators that have no cases in the onnx package."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import oarlock
from helpers import assert_close


def node(op, inputs, outputs="y", **attributes):
    """Names are parted by spaces, "-" leaves one out, and "ms." stands for onnxruntime's domain."""
    domain, _, op = op.replace("ms.", "com.microsoft.").rpartition(".")
    inputs, outputs = ([name.strip("-") for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, domain=domain, **attributes)


def levels(dtype, *shape, bits=8, seed=0):
    """With 7 bits, onnxruntime's sums do not saturate on any processor."""
    least = -(1 << bits - 1) if dtype == "int8" else 0
    return np.random.default_rng([seed, *shape]).integers(least, least + (1 << bits), shape).astype(dtype)


def write_nodes(path, nodes, feed, stored, free=None, opset=17):
    """The outputs are the values whose names start with y. `free` has the names of an input's first axes."""
    inputs = []
    for name, array in feed.items():
        named = (free or {}).get(name, ())
        shape = [*named, *array.shape[len(named) :]]
        inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
        )
    outputs = [onnx.ValueInfoProto(name=name) for one in nodes for name in one.output if name.startswith("y")]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "net", inputs, outputs, tensors)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def run_as_written(path, feed):
    """Some of onnxruntime's rewrites of QDQ round more than the file says."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feed)


def results_of(model, feed):
    results = model(**feed)
    return [one.numpy() for one in (results if isinstance(results, tuple) else [results])]


def assert_as_in_onnxruntime(path, feed, *, off_by_one=0.0, tolerance=1e-5):
    """As a plan and op by op. At most a share `off_by_one` of levels may be their neighbours."""
    model, expected = oarlock.onnx.load(path), run_as_written(path, feed)
    for mode in (model.train, model.eval):
        for result, wanted in zip(results_of(mode(), feed), expected, strict=True):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind == "f":
                assert_close(result, wanted, tolerance)
            else:
                distances = abs(result.astype("int64") - wanted)
                assert distances.max() <= 1
                assert distances.mean() <= off_by_one
    return model


def kernels_of(model):
    return [step.kernel.removeprefix("native ") for step in model.plan().steps()]
