"""Training steps in JAX: one `jax.jit` for a whole step, with donated state and channels-last images."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness import Work
from training_cases import Case, Conv, Dense, Encoder, Layer

Parameters = dict[str, jax.Array]
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def _encoder(weights: Parameters, x: jax.Array, heads: int) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, tokens, width = x.shape
    x = x.reshape(-1, width)  # XLA is faster with plain matrices
    q, k, v = (dense(f"self_attn.{part}_proj", x).reshape(batch, tokens, heads, -1) for part in "qkv")
    attended = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
    x = norm("norm1", x + dense("self_attn.out_proj", attended))
    x = norm("norm2", x + dense("linear2", jax.nn.relu(dense("linear1", x))))
    return x.reshape(batch, tokens, width)


def _apply(layer: Layer, weights: Parameters, x: jax.Array) -> jax.Array:
    match layer:
        case Dense():
            return x @ weights["weight"] + weights["bias"]
        case Conv():
            layouts = ("NHWC", "OIHW", "NHWC")
            y = jax.lax.conv_general_dilated(x, weights["weight"], (1, 1), "SAME", dimension_numbers=layouts)
            return y + weights["bias"]
        case Encoder(heads=heads):
            return _encoder(weights, x, heads)
        case "pool":
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        case "flatten":
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    return jax.nn.relu(x)


def _loss(case: Case, parameters: list[Parameters], x: jax.Array, y: jax.Array) -> jax.Array:
    x = x.transpose(0, 2, 3, 1) if x.ndim == 4 else x
    for layer, weights in zip(case.layers, parameters, strict=True):
        x = _apply(layer, weights, x)
    if case.classifies:
        return -jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1).mean()
    return jnp.square(x - y).mean()


def _adam(gradients: Any, first: Any, second: Any, count: jax.Array) -> tuple[Any, tuple[Any, ...]]:
    """The direction of the update, and the next state."""
    count = count + 1
    first = jax.tree.map(lambda m, g: _BETA1 * m + (1 - _BETA1) * g, first, gradients)
    second = jax.tree.map(lambda v, g: _BETA2 * v + (1 - _BETA2) * g * g, second, gradients)
    first_scale, second_scale = 1 / (1 - _BETA1**count), 1 / (1 - _BETA2**count)
    direction = jax.tree.map(
        lambda m, v: m * first_scale / (jnp.sqrt(v * second_scale) + _EPSILON), first, second
    )
    return direction, (first, second, count)


def training_step(case: Case) -> Work:
    def update(parameters: Any, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, direction = jax.value_and_grad(_loss, 1)(case, parameters, x, y)
        if state:
            direction, state = _adam(direction, *state)
        return jax.tree.map(lambda p, d: p - case.learning_rate * d, parameters, direction), state, loss

    compiled, batches = jax.jit(update, donate_argnums=(0, 1)), case.batches()
    parameters, state = jax.tree.map(jnp.array, list(case.weights())), ()
    if case.optimizer == "Adam":
        state = (*(jax.tree.map(jnp.zeros_like, parameters) for _ in range(2)), jnp.zeros((), jnp.float32))

    def step() -> np.ndarray:
        nonlocal parameters, state
        parameters, state, loss = compiled(parameters, state, *next(batches))
        return np.asarray(loss)

    return step
