"""The op `snake`: x + sin²(ax) / a, an activation for periodic signals such as audio."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension import GradientContext, Op, Spec, broadcast_shapes, is_float, unbroadcast

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_hookspecs import Backend, Kernel

__all__ = ["snake"]


def snake(x: Tensor, frequency: Tensor | float = 1.0) -> Tensor:
    """`frequency` must not be 0. It is broadcast, so it may be a parameter with a value for each channel."""
    return _SNAKE(x, frequency if isinstance(frequency, Tensor) else oarlock.full([], frequency, x.dtype))


def _infer(x: Spec, frequency: Spec) -> Spec:
    if not is_float(x.dtype) or frequency.dtype != x.dtype:
        raise TypeError(f"snake takes floats of one dtype, not {x.dtype} and {frequency.dtype}; cast them")
    return Spec(broadcast_shapes(x.shape, frequency.shape), x.dtype)


def _gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    """In oarlock's ops, so that it can be recorded, and differentiated again."""
    x, frequency = context.input(0), context.input(1)
    slope = (2 * frequency * x).sin()
    for_x = unbroadcast(grad * (1 + slope), x.spec.shape)
    if not context.needs(1):
        return [for_x, None]
    by_frequency = (x * slope - (frequency * x).sin().square() / frequency) / frequency
    return [for_x, unbroadcast(grad * by_frequency, frequency.spec.shape)]


def _decomposition(x: Tensor, frequency: Tensor) -> Tensor:
    """For devices without a kernel, and for compilers."""
    return x + (frequency * x).sin().square() / frequency


def _numpy_kernel(x: NDArray[Any], frequency: NDArray[Any]) -> NDArray[Any]:
    """One new array, where the decomposition makes five."""
    with np.errstate(all="ignore"):
        result = np.asarray(x * frequency)
        np.square(np.sin(result, out=result), out=result)
        result /= frequency
        result += x
    return result


_SNAKE = Op("snake", _infer, _gradient, traits={"elementwise"}, decomposition=_decomposition)


@oarlock.hookimpl
def oarlock_ops() -> list[Op]:
    return [_SNAKE]


@oarlock.hookimpl
def oarlock_kernels(backend: Backend) -> dict[str, Kernel] | None:
    return {"snake": _numpy_kernel} if backend.name == "numpy" else None
