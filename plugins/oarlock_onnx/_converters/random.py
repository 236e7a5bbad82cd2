"""Random numbers, which are new in each run. A node's `seed` takes the place of `oarlock.seed`'s."""

from __future__ import annotations

from typing import Any

import numpy as np

from oarlock import Tensor
from oarlock.extension.ops import Size, as_shape, find_op
from oarlock_onnx._converters.registry import converts

RANDOM_OPS = ("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_FLOAT32 = np.dtype("float32")


def _drawn(op: str, shape: Any, dtype: np.dtype[Any], seed: float | None, **bounds: float) -> Tensor:
    own = {} if seed is None else {"own_seed": int(np.float32(seed).view(np.uint32))}
    return find_op(op)(shape=as_shape(shape), dtype=dtype, **bounds, **own)


def _normal(shape: Any, dtype: np.dtype[Any], mean: float, scale: float, seed: float | None) -> Tensor:
    if (mean, scale) == (0, 1):
        return _drawn("normal", shape, dtype, seed)
    wide = dtype if dtype.itemsize > 2 else _FLOAT32
    return (_drawn("normal", shape, wide, seed) * scale + mean).astype(dtype)


@converts("RandomNormal", rounds_once=True)
def _random_normal(
    *,
    shape: list[Size],
    dtype: Any = _FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _normal(shape, dtype, mean, scale, seed)


@converts("RandomNormalLike", rounds_once=True)
def _random_normal_like(
    x: Tensor, *, dtype: Any = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return _normal(x.spec.shape, x.dtype if dtype is None else dtype, mean, scale, seed)


@converts("RandomUniform", rounds_once=True)
def _random_uniform(
    *,
    shape: list[Size],
    dtype: Any = _FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _drawn("uniform", shape, dtype, seed, low=low, high=high)


@converts("RandomUniformLike", rounds_once=True)
def _random_uniform_like(
    x: Tensor, *, dtype: Any = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return _drawn("uniform", x.spec.shape, x.dtype if dtype is None else dtype, seed, low=low, high=high)


@converts("Bernoulli", rounds_once=True)
def _bernoulli(x: Tensor, *, dtype: Any = None, seed: float | None = None) -> Tensor:
    drawn = _drawn("uniform", x.spec.shape, np.dtype("float64"), seed, low=0.0, high=1.0)
    return (drawn < x.astype("float64")).astype(x.dtype if dtype is None else dtype)
