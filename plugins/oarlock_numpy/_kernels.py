"""A kernel for every built-in op, written against an array module so that CuPy can share them."""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

from oarlock_numpy._dropout import dropout_kernels
from oarlock_numpy._erf import erf_kernel
from oarlock_numpy._indexing import indexing_kernels
from oarlock_numpy._losses import loss_kernels
from oarlock_numpy._windows import window_kernels

if TYPE_CHECKING:
    from oarlock_hookspecs import Array, Kernel

# These take several steps, so 16-bit inputs are widened first and the result is rounded once.
_ACCUMULATING = (
    "matmul linear conv2d conv2d_input_grad conv2d_weight_grad fold max_pool2d_grad scatter_add sum mean "
    "cumsum cumprod softmax log_softmax cross_entropy cross_entropy_grad sigmoid erf pow oarlock.dropout"
)
_INTEGERS = {2: "i2", 4: "i4", 8: "i8"}


def array_kernels(xp: Any) -> dict[str, Kernel]:
    """Kernels by op name, for a module with NumPy's interface."""
    kernels = {
        **_elementwise_kernels(xp),
        **_movement_kernels(xp),
        **_reduction_kernels(xp),
        **_matmul_kernels(xp),
        **_creation_kernels(xp),
    }
    kernels |= indexing_kernels(xp) | window_kernels(xp) | loss_kernels(xp) | dropout_kernels(xp)
    return kernels | {name: _in_float32(kernels[name]) for name in _ACCUMULATING.split()}


def _in_float32(kernel: Kernel) -> Kernel:
    @functools.wraps(kernel)
    def widened(*arrays: Array, **attributes: Any) -> Array:
        dtype = arrays[0].dtype
        if dtype.itemsize != 2 or dtype.kind in "iu":
            return kernel(*arrays, **attributes)
        wide = [array.astype("float32") if array.dtype == dtype else array for array in arrays]
        return kernel(*wide, **attributes).astype(dtype)

    return widened


def _relu_grad(result: Array, grad: Array) -> Array:
    """Masks the bits: `where` branches on every element, and a product of floats would keep NaN."""
    return (grad.view(_INTEGERS[grad.dtype.itemsize]) * (result > 0)).view(grad.dtype)


def _elementwise_kernels(xp: Any) -> dict[str, Kernel]:
    as_named = (
        "add subtract multiply divide floor_divide remainder power maximum minimum equal not_equal "
        "less_equal where abs square sqrt exp expm1 log log1p sin cos tanh floor"
    )
    return {
        **{name: getattr(xp, name) for name in as_named.split()},
        "less_than": xp.less,
        "neg": xp.negative,
        "atan2": xp.arctan2,
        "erf": erf_kernel(xp),
        "pow": lambda x, *, exponent: xp.power(x, exponent),
        "copy": lambda x: xp.array(x, order="C"),
        "cast": lambda x, *, dtype: x.astype(dtype),
        "relu": lambda x: xp.maximum(x, xp.zeros((), x.dtype)),
        "relu_grad": _relu_grad,
        "sigmoid": lambda x: 1 / (1 + xp.exp(-x)),
    }


def _movement_kernels(xp: Any) -> dict[str, Kernel]:
    def along(axis: int, start: int, stop: int | None, step: int) -> tuple[slice, ...]:
        return (*[slice(None)] * axis, slice(start, stop, step))

    def unslice(x: Array, *, axis: int, start: int, stop: int | None, step: int, size: int) -> Array:
        whole = xp.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
        whole[along(axis, start, stop, step)] = x
        return whole

    return {
        "reshape": lambda x, *, shape: x.reshape(shape),
        "transpose": lambda x, *, order: x.transpose(order),
        "broadcast_to": lambda x, *, shape: xp.broadcast_to(x, shape),
        "slice": lambda x, **where: x[along(**where)],
        "unslice": unslice,
        "split": lambda x, *, axis, sizes: xp.split(x, list(itertools.accumulate(sizes[:-1])), axis),
        "concat": lambda *parts, axis: xp.concatenate(parts, axis),
    }


def _reduction_kernels(xp: Any) -> dict[str, Kernel]:
    def mean(x: Array, *, axes: tuple[int, ...], keepdim: bool) -> Array:
        return x.sum(axes, keepdims=keepdim) / math.prod(x.shape[axis] for axis in axes)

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
        "cumsum": lambda x, *, axis: x.cumsum(axis, dtype=x.dtype),
        "cumprod": lambda x, *, axis: x.cumprod(axis, dtype=x.dtype),
        "mean": mean,
        "softmax": softmax,
        "log_softmax": log_softmax,
    }


def _matmul_kernels(xp: Any) -> dict[str, Kernel]:
    def matmul(x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False) -> Array:
        x, y = x.swapaxes(-1, -2) if transpose_x else x, y.swapaxes(-1, -2) if transpose_y else y
        if x.ndim > 2 == y.ndim:  # one large GEMM is far faster than a batch of small ones
            rows = math.prod(x.shape[:-1])
            return (x.reshape(rows, x.shape[-1]) @ y).reshape(*x.shape[:-1], y.shape[1])
        return x @ y

    def linear(x: Array, weight: Array, bias: Array) -> Array:
        result = x.dot(weight) if x.ndim == 2 else matmul(x, weight)
        result += bias
        return result

    def linear_grad(grad: Array, x: Array, weight: Array | None = None) -> list[Array]:
        shape = x.shape
        if len(shape) > 2:
            rows = math.prod(shape[:-1])
            x, grad = x.reshape(rows, shape[-1]), grad.reshape(rows, grad.shape[-1])
        own = [x.T.dot(grad), grad.sum(0)]
        return own if weight is None else [grad.dot(weight.T).reshape(shape), *own]

    return {"matmul": matmul, "linear": linear, "linear_grad": linear_grad}


def _creation_kernels(xp: Any) -> dict[str, Kernel]:
    def generator(seed: int, own_seed: int | None = None) -> Any:
        return xp.random.default_rng(seed if own_seed is None else own_seed << 64 | seed % 2**64)

    def uniform(*, shape: tuple[int, ...], dtype: Any, low: float, high: float, **seeds: int) -> Array:
        return generator(**seeds).uniform(low, high, shape).astype(dtype)

    def normal(*, shape: tuple[int, ...], dtype: Any, **seeds: int) -> Array:
        return generator(**seeds).standard_normal(shape).astype(dtype)

    def full(*, shape: tuple[int, ...], dtype: Any, value: float) -> Array:
        return xp.full(shape, value, dtype) if shape else xp.array(value, dtype)

    return {
        "full": full,
        "uniform": uniform,
        "normal": normal,
        "count": lambda *, size: xp.arange(size, dtype="int64"),
    }
