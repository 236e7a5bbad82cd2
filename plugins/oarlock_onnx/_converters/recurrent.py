"""RNN, GRU and LSTM. Each direction is one product for all positions, and then one loop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension.recurrent import Activation, active_positions, recurrence
from oarlock_onnx._converters.registry import converts
from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._recurrent import ACTIVATIONS, GATES

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock import Tensor

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_REVERSES = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@converts("RNN")
def _rnn(
    *inputs: Any,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    functions = _activations("RNN", activations, activation_alpha, activation_beta)
    return _layer("RNN", inputs, functions, direction, hidden_size, layout, clip=clip)


@converts("GRU")
def _gru(
    *inputs: Any,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    functions = _activations("GRU", activations, activation_alpha, activation_beta)
    options = {"clip": clip, "resets_product": bool(linear_before_reset)}
    return _layer("GRU", inputs, functions, direction, hidden_size, layout, **options)


@converts("LSTM")
def _lstm(
    *inputs: Any,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    functions = _activations("LSTM", activations, activation_alpha, activation_beta)
    options = {"clip": clip, "coupled": bool(input_forget)}
    return _layer("LSTM", inputs, functions, direction, hidden_size, layout, **options)


def _activations(
    op: str, names: Sequence[bytes], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Only an activation that has an alpha or a beta takes the next of that list."""
    known = {name.lower(): one for name, one in ACTIVATIONS.items()}
    found, lists = [], (iter(alphas), iter(betas))
    for name in [one.decode() for one in names] or _USUAL[op] * 2:
        if name.lower() not in known:
            raise UnsupportedModelError(f"the activation {name}")
        own, defaults = known[name.lower()]
        numbers: list[Any] = [*map(next, lists, defaults), 0.0, 0.0]
        if None in numbers:
            raise ValueError(f"{name} needs its activation_alpha and activation_beta")
        found.append((own, numbers[0], numbers[1]))
    return found


def _layer(
    op: str,
    inputs: Sequence[Any],
    activations: Sequence[Activation],
    direction: str,
    hidden_size: int | None,
    layout: int,
    **options: Any,
) -> list[Tensor]:
    if direction not in _REVERSES or layout not in (0, 1):
        raise UnsupportedModelError(f"the direction {direction!r} and the layout {layout}")
    padded: list[Any] = [*inputs, *[None] * (8 - len(inputs))]
    x, weights, recurrent, biases, lengths, h, c, peepholes = padded
    if layout:
        x, h, c = (one if one is None else one.transpose([1, 0, 2]) for one in (x, h, c))
    reverses, each = _REVERSES[direction], len(_USUAL[op])
    if hidden_size not in (None, recurrent.shape[-1]):
        raise ValueError(f"hidden_size is {hidden_size}, but R is {recurrent.shape}")
    active = None if lengths is None else active_positions(lengths, x, "sequence_lens")
    stacked = (weights, recurrent, biases, peepholes, *((h, c) if op == "LSTM" else (h,)))
    parts = zip(*(_by_direction(one, len(reverses)) for one in stacked), strict=True)
    results = [
        _one_way(
            x,
            *own,
            gates=GATES[op],
            activations=activations[index * each :][:each],
            reverse=reverses[index],
            active=active,
            **options,
        )
        for index, own in enumerate(parts)
    ]
    outputs, *last = zip(*results, strict=True)
    y, states = _joined(outputs, 1), [_joined(one, 0) for one in last]
    if lengths is not None:  # as in onnxruntime, an empty sequence does not hand on its initial state
        states = [oarlock.where((lengths > 0).unsqueeze(1), one, 0) for one in states]
    if layout:
        return [y.transpose([2, 0, 1, 3]), *(one.transpose([1, 0, 2]) for one in states)]
    return [y, *states]


def _by_direction(stacked: Tensor | None, count: int) -> list[Any]:
    if stacked is None:
        return [None] * count
    if isinstance(size := stacked.spec.shape[0], int) and size != count:
        raise ValueError(
            f"it has {count} direction{'s' * (count > 1)}, but an input of shape {stacked.shape}"
        )
    parts = oarlock.split(stacked, [1] * count) if count > 1 else [stacked]
    return [part.reshape(stacked.spec.shape[1:]) for part in parts]


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return oarlock.stack(parts, axis) if parts[1:] else parts[0].unsqueeze(axis)


def _one_way(
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    biases: Tensor | None,
    peepholes: Tensor | None,
    *states: Tensor | None,
    resets_product: bool | None = None,
    **options: Any,
) -> list[Tensor]:
    width, hidden = recurrent.spec.shape
    biases = oarlock.zeros([2 * width], x.dtype) if biases is None else biases
    bias, recurrent_bias = oarlock.split(biases, [width, width])
    if resets_product:
        of_gates, options["candidate_bias"] = oarlock.split(recurrent_bias, [2 * hidden, hidden])
        recurrent_bias = oarlock.concat([of_gates, oarlock.zeros([hidden], x.dtype)])
    elif resets_product is not None:
        recurrent, options["candidate_weight"] = oarlock.split(recurrent, [2 * hidden, hidden])
    projected = oarlock.matmul(x, weight, transpose_y=True)
    return recurrence(projected, recurrent, bias + recurrent_bias, *states, peepholes=peepholes, **options)
