"""Kernels for small arrays, where a NumPy call costs more than its arithmetic.

A product with ones takes a quarter of the time of `sum`, and `argmax` a fifth of `max`. An array without
axes is a quicker operand than a Python number.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock_hookspecs import Array, Kernel

_SMALL = 8192  # elements; BLAS starts no threads for so few
_BITS = {np.dtype("float32"): np.dtype("int32"), np.dtype("float64"): np.dtype("int64")}
_ZERO = {dtype: np.zeros((), dtype) for dtype in _BITS}
_ONE = {dtype: np.ones((), dtype) for dtype in _BITS}
_WORST_ODDS = 1e7  # beyond these, logits must be taken from their row's largest, or they lose digits
_UNSIGNED = np.dtype("uint64")

_ones = functools.lru_cache(256)(np.ones)
_number = functools.lru_cache(256)(np.array)
_row_starts = functools.lru_cache(256)(np.arange)


def small_kernels(general: Mapping[str, Kernel]) -> dict[str, Kernel]:
    """Replacements for some of the `general` kernels, to which they pass what they do not take."""
    kernels = _elementwise_kernels(general)
    blas = np.show_config("dicts").get("Build Dependencies", {}).get("blas", {}).get("name", "")
    if "openblas" in blas:  # others may round a sum by where it lies in memory, and no run would repeat
        kernels |= _summing_kernels(general) | _loss_kernels(general)
    return kernels


def _elementwise_kernels(general: Mapping[str, Kernel]) -> dict[str, Kernel]:
    def relu(x: Array) -> Array:
        return np.maximum(x, _ZERO[x.dtype]) if x.dtype in _BITS else general["relu"](x)

    def relu_grad(result: Array, grad: Array) -> Array:
        dtype = grad.dtype
        if grad.size > _SMALL or dtype not in _BITS:
            return general["relu_grad"](result, grad)
        bits = _BITS[dtype]
        return (grad.view(bits) * (result > _ZERO[dtype]).astype(bits)).view(dtype)

    def sigmoid(x: Array) -> Array:
        one = _ONE.get(x.dtype)
        return general["sigmoid"](x) if one is None else one / (one + np.exp(-x))

    def broadcast_to(x: Array, *, shape: tuple[int, ...]) -> Array:
        if math.prod(shape) > _SMALL:
            return general["broadcast_to"](x, shape=shape)
        result = np.empty(shape, x.dtype)
        result[...] = x
        return result

    def linear(x: Array, weight: Array, bias: Array) -> Array:
        if x.ndim != 2 or x.itemsize == 2:
            return general["linear"](x, weight, bias)
        result = x.dot(weight)
        result += bias
        return result

    return {one.__name__: one for one in (relu, relu_grad, sigmoid, broadcast_to, linear)}


@functools.lru_cache(1024)
def _as_product(shape: tuple[int, ...], dtype: Any, axes: tuple[int, ...], keepdim: bool) -> Any:
    """For a sum over the first or the last axes: whether it is the first, the shape as a matrix, the ones,
    their count, and the result's shape."""
    leads = axes == tuple(range(len(axes)))
    trails = axes == tuple(range(len(shape) - len(axes), len(shape)))
    if dtype not in _BITS or not 0 < math.prod(shape) <= _SMALL or not axes or not (leads or trails):
        return None
    count = math.prod(shape[axis] for axis in axes)
    result = tuple(1 if at in axes else size for at, size in enumerate(shape) if keepdim or at not in axes)
    return leads, (count, -1) if leads else (-1, count), _ones(count, dtype), _number(count, dtype), result


def _summing_kernels(general: Mapping[str, Kernel]) -> dict[str, Kernel]:
    def reduction(name: str) -> Kernel:
        def kernel(x: Array, *, axes: tuple[int, ...], keepdim: bool) -> Array:
            if (product := _as_product(x.shape, x.dtype, axes, keepdim)) is None:
                return general[name](x, axes=axes, keepdim=keepdim)
            leads, matrix, ones, count, shape = product
            sums = ones.dot(x.reshape(matrix)) if leads else x.reshape(matrix).dot(ones)
            return (sums if name == "sum" else sums / count).reshape(shape)

        return kernel

    def linear_grad(grad: Array, x: Array, weight: Array | None = None) -> Any:
        if grad.ndim != 2 or grad.size > _SMALL or grad.itemsize == 2:
            return general["linear_grad"](grad, x, weight)
        of_weight, of_bias = x.T.dot(grad), _ones(len(grad), grad.dtype).dot(grad)
        return [of_weight, of_bias] if weight is None else [grad.dot(weight.T), of_weight, of_bias]

    return {"sum": reduction("sum"), "mean": reduction("mean"), "linear_grad": linear_grad}


def _odds(logits: Array, labels: Array, ignore_index: int) -> tuple[Array, Array, Array] | None:
    """For a small matrix in which every row counts: each class's probability over that of the row's label,
    the rows' sums of those, and where each row's label is among all the elements."""
    if logits.ndim != 2 or not 0 < logits.size <= _SMALL or logits.itemsize == 2:
        return None
    classes, unsigned = logits.shape[1], labels.view(_UNSIGNED)  # negative labels are then too large
    if 0 <= ignore_index < classes or unsigned.item(unsigned.argmax()) >= classes:
        return None
    positions = _row_starts(0, logits.size, classes) + labels
    odds = np.exp(logits - logits.take(positions)[:, None])
    sums = odds.dot(_ones(classes, logits.dtype))
    return (odds, sums, positions) if sums.item(sums.argmax()) < _WORST_ODDS else None


def _loss_kernels(general: Mapping[str, Kernel]) -> dict[str, Kernel]:
    # The gradient nearly always follows its loss, whose inputs nothing edits in between.
    last: list[tuple[Array, Array, int, Any]] = [(None, None, 0, None)]

    def cross_entropy(logits: Array, labels: Array, *, ignore_index: int, mean: bool) -> Array:
        found = _odds(logits, labels, ignore_index)
        if found is None:
            return general["cross_entropy"](logits, labels, ignore_index=ignore_index, mean=mean)
        last[0] = logits, labels, ignore_index, found
        losses = np.log(found[1])
        return losses.dot(_ones(len(losses), losses.dtype)) / len(losses) if mean else losses

    def cross_entropy_grad(
        logits: Array, labels: Array, grad: Array, *, ignore_index: int, mean: bool
    ) -> Array:
        last_logits, last_labels, last_ignored, found = last[0]
        if last_logits is not logits or last_labels is not labels or last_ignored != ignore_index:
            found = _odds(logits, labels, ignore_index)
        if found is None:
            return general["cross_entropy_grad"](logits, labels, grad, ignore_index=ignore_index, mean=mean)
        odds, sums, positions = found
        each = np.asarray(grad[()] / len(labels)) if mean else grad
        of_label = each / sums
        result = odds * of_label[:, None]
        result.put(positions, of_label - each)
        return result

    return {"cross_entropy": cross_entropy, "cross_entropy_grad": cross_entropy_grad}
