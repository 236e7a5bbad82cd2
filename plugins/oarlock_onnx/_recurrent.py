"""What ONNX calls the parts of a recurrent cell, for reading and for writing."""

from __future__ import annotations

GATES = {"RNN": "h", "GRU": "zrc", "LSTM": "iofc"}
"""Their order in each op's weights."""

ACTIVATIONS: dict[str, tuple[str, tuple[float | None, ...]]] = {
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Relu": ("relu", ()),
    "Affine": ("affine", (1.0, 0.0)),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "ThresholdedRelu": ("thresholded_relu", (1.0,)),
    "ScaledTanh": ("scaled_tanh", (None, None)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "Elu": ("elu", (1.0,)),
    "Softsign": ("softsign", ()),
    "Softplus": ("softplus", ()),
}
"""oarlock's name for each, and the defaults of its alpha and beta, if it takes them."""
