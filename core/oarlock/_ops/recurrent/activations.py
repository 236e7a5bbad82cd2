"""The activations of a recurrent cell, each with its derivative. They are those that ONNX names."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from oarlock._ops.elementwise import maximum, minimum, square, where
from oarlock._ops.maths import RELU, SIGMOID, TANH, exp, log1p

if TYPE_CHECKING:
    from oarlock._kernel.ir.tensor import Tensor

Activation = tuple[str, float, float]
"""A name, and the numbers alpha and beta."""
_Rule = Callable[..., "Tensor"]

# The value from (x, alpha, beta), and the chain rule from (gradient, x, value, alpha, beta).
ACTIVATIONS: dict[str, tuple[_Rule, _Rule]] = {
    "sigmoid": (lambda x, a, b: SIGMOID(x), lambda g, x, y, a, b: g * y * (1 - y)),
    "tanh": (lambda x, a, b: TANH(x), lambda g, x, y, a, b: g * (1 - square(y))),
    "relu": (lambda x, a, b: RELU(x), lambda g, x, y, a, b: where(x > 0, g, 0)),
    "affine": (lambda x, a, b: x * a + b, lambda g, x, y, a, b: g * a),
    "leaky_relu": (lambda x, a, b: where(x < 0, x * a, x), lambda g, x, y, a, b: where(x < 0, g * a, g)),
    "thresholded_relu": (lambda x, a, b: where(x <= a, 0, x), lambda g, x, y, a, b: where(x <= a, 0, g)),
    "scaled_tanh": (
        lambda x, a, b: TANH(x * b) * a,
        lambda g, x, y, a, b: g * (1 - square(TANH(x * b))) * (a * b),
    ),
    "hard_sigmoid": (
        lambda x, a, b: minimum(maximum(x * a + b, 0), 1),
        lambda g, x, y, a, b: where(y * (1 - y) > 0, g * a, 0),
    ),
    "elu": (
        lambda x, a, b: where(x < 0, (exp(minimum(x, 0)) - 1) * a, x),
        lambda g, x, y, a, b: where(x < 0, g * (y + a), g),
    ),
    "softsign": (lambda x, a, b: x / (abs(x) + 1), lambda g, x, y, a, b: g / square(abs(x) + 1)),
    "softplus": (lambda x, a, b: RELU(x) + log1p(exp(-abs(x))), lambda g, x, y, a, b: g * SIGMOID(x)),
}


class Activated(NamedTuple):
    """An activation's result, and the function from the gradient of that to the gradient of its input."""

    value: Tensor
    back: Callable[[Tensor], Tensor]


def activate(activation: Activation, x: Tensor, clip: float | None = None) -> Activated:
    name, *numbers = activation
    function, chain = ACTIVATIONS[name]
    clipped = x if clip is None else minimum(maximum(x, -clip), clip)
    value = function(clipped, *numbers)

    def back(grad: Tensor) -> Tensor:
        grad = chain(grad, clipped, value, *numbers)
        return grad if clip is None else where(abs(x) > clip, 0, grad)

    return Activated(value, back)
