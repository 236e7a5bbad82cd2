"""Recurrent layers for oarlock and for real Paddle, and ONNX's recurrent ops as small files."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from helpers import normal

BOTH = {"direction": "bidirect"}
LAYERS = {
    "rnn": lambda nn: nn.SimpleRNN(3, 5),
    "rnn-relu": lambda nn: nn.SimpleRNN(3, 5, 2, activation="relu", **BOTH),
    "gru": lambda nn: nn.GRU(3, 5, 2, time_major=True),
    "gru-both": lambda nn: nn.GRU(3, 5, **BOTH),
    "lstm": lambda nn: nn.LSTM(3, 5, 2, **BOTH),
    "lstm-projected": lambda nn: nn.LSTM(3, 5, 2, proj_size=2, **BOTH),
    "wrapped": lambda nn: nn.RNN(nn.LSTMCell(3, 5, bias_hh_attr=False)),
    "wrapped-reverse": lambda nn: nn.RNN(nn.GRUCell(3, 5), is_reverse=True, time_major=True),
    "wrapped-both": lambda nn: nn.BiRNN(nn.SimpleRNNCell(3, 5), nn.SimpleRNNCell(3, 5, "relu")),
}


def flat(nest):
    return [one for item in nest for one in flat(item)] if isinstance(nest, list | tuple) else [nest]


def with_values(layer):
    for index, parameter in enumerate(layer.parameters()):
        if not parameter.stop_gradient:
            parameter.set_value(normal(*parameter.shape, seed=index) / 2)
    return layer


def three_passes(p, layer, x, lengths):
    """With lengths, with initial states, and with both. All results, as one vector."""
    first = layer(x, None, lengths)
    with p.no_grad():  # in a reverse pass with both, Paddle's gradients contradict its own values
        both = layer(x, first[1], lengths)
    return p.concat([one.flatten() for one in flat([first, layer(x, first[1]), both])])


def results_of(p, name):
    """Values and gradients, where `p` is either library."""
    layer, x = with_values(LAYERS[name](p.nn)), p.to_tensor(normal(4, 4, 3), stop_gradient=False)
    result = three_passes(p, layer, x, p.to_tensor([4, 1, 3, 2]))
    (result * p.to_tensor(normal(*result.shape))).sum().backward()
    gradients = [one.grad for one in (x, *layer.parameters()) if not one.stop_gradient]
    return [one.numpy() for one in (result, *gradients)]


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
