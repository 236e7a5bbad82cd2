"""ONNX's recurrent ops as small files."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from helpers import normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def write_layer(path, op, *, hidden=5, features=3, optional="B", dtype="float32", **attributes):
    """One node, over a free length and batch. `optional` has some of B, lengths, h, c and P."""
    ways, optional = 1 + (attributes.get("direction") == "bidirectional"), optional.split()
    width, first = GATES[op] * hidden, attributes.get("layout")
    stored = {"W": (width, features), "R": (width, hidden), "B": (2 * width,), "P": (3 * hidden,)}
    state = ["batch", ways, hidden] if first else [ways, "batch", hidden]
    fed = {
        "x": [*["length", "batch"][:: -1 if first else 1], features],
        "lengths": ["batch"],
        "h": state,
        "c": state,
    }
    names = [
        name * (name in ("x", "W", "R", *optional)) for name in ("x", "W", "R", "B", "lengths", "h", "c", "P")
    ]
    results = ["y", "last_h", "last_c"][: 2 + (op == "LSTM")]

    def described(name, shape):
        code = helper.np_dtype_to_tensor_dtype(np.dtype("int32" if name == "lengths" else dtype))
        return helper.make_tensor_value_info(name, code, shape)

    graph = helper.make_graph(
        [helper.make_node(op, names[: 8 if op == "LSTM" else 6], results, hidden_size=hidden, **attributes)],
        "layer",
        [described(name, shape) for name, shape in fed.items() if name in names],
        [described(name, [None] * (3 + (name == "y"))) for name in results],
        [
            numpy_helper.from_array((normal(ways, *shape, seed=ord(name)) / hidden**0.5).astype(dtype), name)
            for name, shape in stored.items()
            if name in names
        ],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path


def feed_of(model, length, batch):
    """The first row is whole, and the second is empty."""
    feed = {}
    for seed, spec in enumerate(model.input_spec):
        shape = [{"length": length, "batch": batch}.get(str(size), size) for size in spec.shape]
        feed[spec.name] = normal(*shape, seed=seed).astype(spec.dtype)
    if "lengths" in feed:
        feed["lengths"] = np.int32(
            [length, 0, *np.random.default_rng(0).integers(length + 1, size=batch)][:batch]
        )
    return feed
