"""Which eager ops have enough work to be worth a plan."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock.extension.ops import is_narrow

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock.extension.ops import Op, Spec

_LARGE = 1 << 19  # in multiply-adds; OpenBLAS starts its threads at about this size


def _count(spec: Spec) -> int:
    return math.prod(map(int, spec.shape))


def _gemm(inputs: Sequence[Spec], result: Spec) -> int:
    """With a vector, the time goes into reading the matrix once, and a plan would first repack it."""
    m, n = int(result.shape[-2]), int(result.shape[-1])
    if len(inputs[1].shape) == 2:
        m = _count(result) // max(n, 1)
    if min(m, n) <= 1:
        return 0
    return _count(result) * math.prod(map(int, inputs[1].shape[-2:])) // n


def _gemm_gradients(inputs: Sequence[Spec], result: Spec) -> int:
    is_matrix = 1 < int(inputs[0].shape[-1]) < _count(inputs[0])
    return _count(inputs[0]) * int(inputs[1].shape[-1]) * is_matrix


def _convolution(outputs: Spec, weight: Spec) -> int:
    return _count(outputs) * math.prod(map(int, weight.shape[1:]))


def _several_passes(inputs: Sequence[Spec], result: Spec) -> int:
    return 8 * _count(inputs[0])


def _recurrence(inputs: Sequence[Spec], result: Spec) -> int:
    """Unplanned, a position costs dozens of ops. Only repacking a large matrix for one row is worse."""
    is_one_row = _count(inputs[0]) == inputs[0].shape[2]
    return 0 if is_one_row and _count(inputs[1]) > _LARGE else _LARGE


_WORK: dict[str, Callable[[Sequence[Spec], Spec], int]] = {
    "matmul": _gemm,
    "linear": _gemm,
    "linear_grad": _gemm_gradients,
    **dict.fromkeys(
        ("oarlock.recurrence", "oarlock.recurrence_history", "oarlock.recurrence_grad"), _recurrence
    ),
    **dict.fromkeys(
        ("attention", "oarlock.dropped_attention", "oarlock.attention_grad"),
        lambda inputs, result: 2 * _count(result) * int(inputs[1].shape[-2]),
    ),
    **dict.fromkeys(
        ("conv2d", "oarlock.biased_conv2d"), lambda inputs, result: _convolution(result, inputs[1])
    ),
    "conv2d_input_grad": lambda inputs, result: _convolution(inputs[0], inputs[1]),
    "oarlock.conv2d_transpose": lambda inputs, result: _convolution(inputs[0], inputs[1]),
    **dict.fromkeys(
        (
            "oarlock.resize",
            "oarlock.resize_grad",
            "oarlock.window_sums",
            "oarlock.window_sums_grad",
            "oarlock.bin_sums",
        ),
        lambda inputs, result: 8 * (_count(inputs[0]) + _count(result)),
    ),
    "conv2d_weight_grad": lambda inputs, result: _convolution(inputs[1], result),
    **dict.fromkeys(("max_pool2d", "max_pool2d_grad", "batch_norm", "relu_grad"), _several_passes),
    **dict.fromkeys(("softmax", "softmax_grad", "log_softmax", "log_softmax_grad"), _several_passes),
    # NumPy takes a dozen calls or more for each of these, which cost more than a launch whatever the size.
    **dict.fromkeys(
        ("layer_norm", "layer_norm_grad", "erf", "gelu", "gelu_grad", "oarlock.dropout"),
        lambda inputs, result: _LARGE,
    ),
}


def is_worth_planning(op: Op, inputs: Sequence[Spec], results: Sequence[Spec]) -> bool:
    is_a_pass = "elementwise" in op.traits or op.name == "sum"
    if is_a_pass and any(is_narrow(spec.dtype) for spec in (*inputs, *results)):
        # NumPy converts 16-bit floats one at a time, and does so three times for arithmetic.
        return max(map(_count, (*inputs, *results))) * (16 if op.name == "cast" else 64) >= _LARGE
    return op.name in _WORK and _WORK[op.name](inputs, results[0]) >= _LARGE
