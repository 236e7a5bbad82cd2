"""Layers written as functions, which create their parameters as they are recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import oarlock
from oarlock import Tensor
from oarlock.nn import functional
from oarlock.utils import unique_name

if TYPE_CHECKING:
    from oarlock.nn.initializer import AttrLike

__all__ = ["fc"]

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "sigmoid": functional.sigmoid,
    "softmax": functional.softmax,
    "tanh": functional.tanh,
}


def fc(
    x: Tensor | Sequence[Tensor],
    size: int,
    num_flatten_dims: int = 1,
    weight_attr: AttrLike = None,
    bias_attr: AttrLike | bool = None,
    activation: str | None = None,
    name: str | None = None,
) -> Tensor:
    """A fully connected layer: `activation(x @ w + b)`.

    Args:
        x: The input. Several inputs each get a weight, and their products are summed.
        size: The number of outputs.
        num_flatten_dims: How many leading axes are kept; the rest are flattened. -1 keeps all but the last.
        weight_attr: How to make the weight `name.w_0`.
        bias_attr: How to make the bias `name.b_0`, or `False` for none.
        activation: "relu", "sigmoid", "softmax" or "tanh".
        name: `fc_0`, `fc_1` and so on by default.
    """
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}")
    inputs = [_flattened(one, num_flatten_dims) for one in (x if isinstance(x, Sequence) else [x])]
    name = name or unique_name.generate("fc")
    weights = [
        oarlock.create_parameter(
            [one.shape[-1], size], one.dtype, unique_name.generate(f"{name}.w"), weight_attr
        )
        for one in inputs
    ]
    bias = None
    if bias_attr is not False:
        attr = None if bias_attr is True else bias_attr
        bias = oarlock.create_parameter(
            [size], inputs[0].dtype, unique_name.generate(f"{name}.b"), attr, True
        )
    products = map(functional.linear, inputs, weights, [bias] + [None] * (len(inputs) - 1))
    return _ACTIVATIONS[activation](functools.reduce(oarlock.add, products))


def _flattened(x: Tensor, num_flatten_dims: int) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"fc takes a Tensor or a list of them, not {type(x).__name__}")
    kept = x.ndim - 1 if num_flatten_dims == -1 else num_flatten_dims
    if not 0 <= kept < x.ndim:
        raise ValueError(
            f"num_flatten_dims is {num_flatten_dims}, but for an input of shape {x.shape} it must be -1, "
            f"or from 0 to {x.ndim - 1}"
        )
    return x if kept == x.ndim - 1 else x.flatten(kept)
