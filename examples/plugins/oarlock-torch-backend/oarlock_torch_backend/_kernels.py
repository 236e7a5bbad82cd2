"""The kernels, by op name. Each takes an op's inputs by position and its attributes by keyword.

oarlock has checked shapes and dtypes by then, and computes gradients from these same ops, so no tensor here
ever `requires_grad`. A kernel never writes to an input, and only those in `_VIEWS` may share memory with one.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oarlock_hookspecs import Kernel
from oarlock_torch_backend._conversion import from_numpy, torch_dtype, widened
from oarlock_torch_backend._indexing import gather, one_hot, scatter, scatter_add

Sizes: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[int, int]


def _full(*, shape: Sizes, dtype: np.dtype[Any], value: float) -> Tensor:
    with np.errstate(over="ignore"):  # -1e9 must become -inf in float16, where `torch.full` raises
        return from_numpy(np.full(shape, value, dtype))


# NumPy draws these, since a seed has 128 bits and PyTorch's CPU generator would use only the lowest 32.
def _uniform(*, shape: Sizes, dtype: np.dtype[Any], low: float, high: float, seed: int) -> Tensor:
    return from_numpy(np.random.default_rng(seed).uniform(low, high, shape)).to(torch_dtype(dtype))


def _normal(*, shape: Sizes, dtype: np.dtype[Any], seed: int) -> Tensor:
    return from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(torch_dtype(dtype))


def _dividing(divide: Kernel) -> Kernel:
    """An integer divided by zero must give 0, where PyTorch raises."""

    def kernel(x: Tensor, y: Tensor) -> Any:
        if y.is_floating_point():
            return divide(x, y)
        return divide(x, y.masked_fill(y == 0, 1)).masked_fill(y == 0, 0)

    return kernel


def _power(x: Tensor, y: Tensor) -> Tensor:
    if not y.is_floating_point() and (y < 0).any():  # PyTorch would give 0
        raise ValueError("an integer cannot be raised to a negative power; use .astype('float32')")
    return x.pow(y)


def _slice(x: Tensor, *, axis: int, start: int, stop: int | None, step: int) -> Tensor:
    if step < 0:  # PyTorch has no negative strides
        return x.index_select(axis, _positions(x.shape[axis], start, stop, step))
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def _unslice(x: Tensor, *, axis: int, start: int, stop: int | None, step: int, size: int) -> Tensor:
    whole = x.new_zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return whole.index_copy_(axis, _positions(size, start, stop, step), x)


def _positions(size: int, start: int, stop: int | None, step: int) -> Tensor:
    return from_numpy(np.arange(size, dtype=np.int64)[start:stop:step])


def _sum(x: Tensor, *, axes: Sizes, keepdim: bool) -> Tensor:
    return x.sum(axes, keepdim, dtype=x.dtype) if axes else x.clone()  # to PyTorch, no axes means all


def _argmax(x: Tensor, *, axis: int, keepdim: bool) -> Tensor:
    return (x.byte() if x.dtype == torch.bool else x).argmax(axis, keepdim)


def _matmul(x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x, y = x.mT if transpose_x else x, y.mT if transpose_y else y
    return (x.long() @ y.long()).bool() if x.dtype == torch.bool else x @ y


def _padded(x: Tensor, padding: Sizes, fill: float = 0) -> Tensor:
    """Always a copy."""
    top, bottom, left, right = padding
    return F.pad(x, (left, right, top, bottom), value=fill)


def _unfold(x: Tensor, *, window: Pair, fill: float, stride: Pair, dilation: Pair, padding: Sizes) -> Tensor:
    """From `[batch, channels, height, width]` to `[batch, channels, *window, down, across]`."""
    x = _padded(x, padding, fill)
    for axis in (0, 1):
        reach = (window[axis] - 1) * dilation[axis] + 1
        x = x.unfold(2 + axis, reach, stride[axis])[..., :: dilation[axis]]
    return x.permute(0, 1, 4, 5, 2, 3).contiguous()


def _fold(windows: Tensor, *, size: Pair, stride: Pair, dilation: Pair, padding: Sizes) -> Tensor:
    (height, width), (top, bottom, left, right) = size, padding
    padded_size, window = (top + height + bottom, left + width + right), (windows.shape[2], windows.shape[3])
    padded = F.fold(widened(windows).flatten(4).flatten(1, 3), padded_size, window, dilation, stride=stride)
    return padded[..., top : top + height, left : left + width].to(windows.dtype)


def _conv2d(
    x: Tensor, weight: Tensor, *, groups: int, stride: Pair, dilation: Pair, padding: Sizes
) -> Tensor:
    return F.conv2d(_padded(x, padding), weight, stride=stride, dilation=dilation, groups=groups)


_NAMED_AS_IN_TORCH = (
    "abs add atan2 cos divide erf exp expm1 floor less_equal log log1p maximum minimum multiply neg nonzero "
    "not_equal sin sqrt subtract tanh where"
)

_PRIMITIVES: dict[str, Kernel] = {
    **{name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()},
    "equal": torch.eq,
    "less_than": torch.lt,
    "floor_divide": _dividing(torch.floor_divide),
    "remainder": _dividing(torch.remainder),
    "pow": lambda x, *, exponent: widened(x).pow(exponent).to(x.dtype),
    "power": _power,
    "copy": lambda x: x.clone(memory_format=torch.contiguous_format),
    "cast": lambda x, *, dtype: x.to(torch_dtype(dtype), copy=True),
    "full": _full,
    "count": lambda *, size: torch.arange(size, device="cpu"),
    "uniform": _uniform,
    "normal": _normal,
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "unslice": _unslice,
    "gather": gather,
    "scatter": scatter,
    "scatter_add": scatter_add,
    "one_hot": one_hot,
    "sum": _sum,
    "max": lambda x, *, axes, keepdim: x.amax(axes, keepdim) if axes else x.clone(),
    "argmax": _argmax,
    "argsort": lambda x, *, axis, descending: x.argsort(dim=axis, descending=descending, stable=True),
    "cumsum": lambda x, *, axis: x.cumsum(axis).to(x.dtype),
    "cumprod": lambda x, *, axis: x.cumprod(axis).to(x.dtype),
    "matmul": _matmul,
    "unfold": _unfold,
    "fold": _fold,
}

_VIEWS: dict[str, Kernel] = {
    "reshape": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, order: x.permute(order),
    "broadcast_to": lambda x, *, shape: x.expand(shape),
    "slice": _slice,
    "split": lambda x, *, axis, sizes: x.split(sizes, axis),
}

# These would run as their decompositions. One call is quicker, and rounds a 16-bit result only once.
_COMPOSITES: dict[str, Kernel] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "mean": lambda x, *, axes, keepdim: x.mean(axes, keepdim) if axes else x.clone(),
    "softmax": lambda x, *, axis: x.softmax(axis),
    "log_softmax": lambda x, *, axis: x.log_softmax(axis),
    "linear": lambda x, weight, bias: F.linear(x, weight.T, bias),
    "layer_norm": lambda x, weight, bias, *, epsilon: F.layer_norm(x, weight.shape, weight, bias, epsilon),
    "conv2d": _conv2d,
}

KERNELS = _PRIMITIVES | _VIEWS | _COMPOSITES
