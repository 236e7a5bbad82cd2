"""A kernel for every built-in op, written against an array module so that CuPy can share them."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock_hookspecs import Array, Kernel


def array_kernels(xp: Any) -> dict[str, Kernel]:
    """Kernels by op name, for a module with NumPy's interface."""
    return {**_elementwise(xp), **_rearranging(xp), **_reducing(xp), **_products(xp), **_creating(xp)}


def _elementwise(xp: Any) -> dict[str, Kernel]:
    as_named = (
        "add subtract multiply divide maximum minimum equal not_equal less_equal where abs sqrt exp log tanh"
    )
    return {
        **{name: getattr(xp, name) for name in as_named.split()},
        "less_than": xp.less,
        "neg": xp.negative,
        "pow": lambda x, *, exponent: xp.power(x, exponent),
        "copy": lambda x: xp.array(x, order="C"),
        "cast": lambda x, *, dtype: x.astype(dtype),
        "relu": lambda x: xp.maximum(x, 0),
        "sigmoid": lambda x: 1 / (1 + xp.exp(-x)),
    }


def _rearranging(xp: Any) -> dict[str, Kernel]:
    def along(axis: int, start: int, stop: int | None, step: int) -> tuple[slice, ...]:
        return (*[slice(None)] * axis, slice(start, stop, step))

    def unslice(x: Array, *, axis: int, start: int, stop: int | None, step: int, size: int) -> Array:
        whole = xp.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
        whole[along(axis, start, stop, step)] = x
        return whole

    def one_hot(labels: Array, *, classes: int) -> Array:
        outside = (labels < 0) | (labels >= classes)
        if outside.any():
            label = int(labels.reshape(-1)[outside.argmax()])
            raise ValueError(f"the label {label} is out of range: {classes} classes need 0 to {classes - 1}")
        return labels[..., None] == xp.arange(classes)

    return {
        "reshape": lambda x, *, shape: x.reshape(shape),
        "transpose": lambda x, *, order: x.transpose(order),
        "broadcast_to": lambda x, *, shape: xp.broadcast_to(x, shape),
        "slice": lambda x, **where: x[along(**where)],
        "unslice": unslice,
        "split": lambda x, *, axis, sizes: xp.split(x, list(itertools.accumulate(sizes[:-1])), axis),
        "concat": lambda *parts, axis: xp.concatenate(parts, axis),
        "one_hot": one_hot,
    }


def _reducing(xp: Any) -> dict[str, Kernel]:
    def mean(x: Array, *, axes: tuple[int, ...], keepdim: bool) -> Array:
        total = x.sum(axes, dtype=xp.promote_types(x.dtype, "float32"), keepdims=keepdim)
        return (total / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype, copy=False)

    def softmax(x: Array, *, axis: int) -> Array:
        powers = xp.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    def log_softmax(x: Array, *, axis: int) -> Array:
        shifted = x - x.max(axis, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))

    return {
        "sum": lambda x, *, axes, keepdim: x.sum(axes, dtype=x.dtype, keepdims=keepdim),
        "max": lambda x, *, axes, keepdim: x.max(axes, keepdims=keepdim),
        "argmax": lambda x, *, axis, keepdim: x.argmax(axis, keepdims=keepdim).astype("int64", copy=False),
        "mean": mean,
        "softmax": softmax,
        "log_softmax": log_softmax,
    }


def _products(xp: Any) -> dict[str, Kernel]:
    def matmul(x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False) -> Array:
        x, y = x.swapaxes(-1, -2) if transpose_x else x, y.swapaxes(-1, -2) if transpose_y else y
        if x.ndim > 2 == y.ndim:  # one large product is far faster than a batch of small ones
            rows = math.prod(x.shape[:-1])
            return (x.reshape(rows, x.shape[-1]) @ y).reshape(*x.shape[:-1], y.shape[1])
        return x @ y

    def linear(x: Array, weight: Array, bias: Array) -> Array:
        result = matmul(x, weight)
        result += bias
        return result

    return {"matmul": matmul, "linear": linear}


def _creating(xp: Any) -> dict[str, Kernel]:
    def uniform(*, shape: tuple[int, ...], dtype: Any, low: float, high: float, seed: int) -> Array:
        return xp.random.default_rng(seed).uniform(low, high, shape).astype(dtype)

    def normal(*, shape: tuple[int, ...], dtype: Any, seed: int) -> Array:
        return xp.random.default_rng(seed).standard_normal(shape).astype(dtype)

    def full(*, shape: tuple[int, ...], dtype: Any, value: float) -> Array:
        return xp.full(shape, value, dtype) if shape else xp.array(value, dtype)

    return {"full": full, "uniform": uniform, "normal": normal}
