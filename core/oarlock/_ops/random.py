"""Random tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.choices import require_choice
from oarlock._kernel.base.dtypes import DType, DTypeLike, as_dtype, float64, int64, is_float
from oarlock._kernel.base.shapes import Shape, Spec, as_shape, broadcast_shapes
from oarlock._kernel.ir.op import Op, built_in
from oarlock._kernel.ir.tensor import Tensor
from oarlock._ops.arguments import named
from oarlock._ops.gathering import GATHER
from oarlock._ops.precision import in_float32

if TYPE_CHECKING:
    from collections.abc import Iterable

    from oarlock._kernel.base.dims import Size


def _infer_random(*, shape: Shape, dtype: DType, own_seed: int = 0, **distribution: float) -> Spec:
    if not isinstance(own_seed, int) or not 0 <= own_seed < 2**64:
        raise ValueError(f"own_seed must be a whole number from 0 to 2**64 - 1, not {own_seed!r}")
    if not is_float(dtype):
        raise TypeError(f"random numbers need a floating-point dtype, not {dtype}; for integers use randint")
    return Spec(as_shape(shape), dtype)


UNIFORM = built_in(Op("uniform", _infer_random, traits={"random"}))
NORMAL = built_in(Op("normal", _infer_random, traits={"random"}))
"""Either may have an `own_seed`, which replaces that of `oarlock.seed`. The count of draws still goes on."""


@named
def uniform(
    shape: Iterable[Size], dtype: DTypeLike | None = None, min: float = 0.0, max: float = 1.0, seed: int = 0
) -> Tensor:
    """Random numbers, spread evenly from `min` to `max`. To repeat them, call `oarlock.seed`."""
    require_choice("seed", seed, 0)
    return UNIFORM(shape=as_shape(shape), dtype=as_dtype(dtype), low=float(min), high=float(max))


@named
def rand(shape: Iterable[Size], dtype: DTypeLike | None = None) -> Tensor:
    """Random numbers, spread evenly from 0 to 1."""
    return uniform(shape, dtype)


@named
def randn(shape: Iterable[Size], dtype: DTypeLike | None = None) -> Tensor:
    """Random numbers from the standard normal distribution."""
    return NORMAL(shape=as_shape(shape), dtype=as_dtype(dtype))


@named
def normal(
    mean: float | Tensor = 0.0, std: float | Tensor = 1.0, shape: Iterable[Size] | None = None
) -> Tensor:
    """Random numbers from a normal distribution. If `mean` or `std` is a tensor, it gives the shape."""
    given = [one.spec for one in (mean, std) if isinstance(one, Tensor)]
    if bool(given) == (shape is not None):
        raise ValueError("normal needs either a shape, or a tensor as its mean or std")
    if shape is not None:
        return _scale_and_shift(randn(shape), std, mean)
    drawn = randn(broadcast_shapes(given[0].shape, given[-1].shape), given[0].dtype)
    return _scale_and_shift(drawn, std, mean).detach()


@in_float32(like="multiply")
def _scale_and_shift(drawn: Tensor, std: float | Tensor, mean: float | Tensor) -> Tensor:
    return drawn * std + mean


@named
def randint(
    low: Any = 0, high: Any = None, shape: Iterable[Size] = (1,), dtype: DTypeLike | None = None
) -> Tensor:
    """Whole numbers from `low` up to, and without, `high`; from 0 if only one is given."""
    low, high = (0, low) if high is None else (low, high)
    if isinstance(high - low, int) and not 0 < high - low <= 2**53:
        raise ValueError(f"randint needs high - low to be from 1 to 2**53, but got {low} and {high}")
    drawn: Tensor = (rand(shape, float64) * (high - low)).astype(int64) + low
    return drawn.astype(int64 if dtype is None else dtype)


@named
def randperm(n: Size, dtype: DTypeLike = "int64") -> Tensor:
    """0 to `n - 1` in a random order."""
    return rand([n], float64).argsort().astype(dtype)


@named
def bernoulli(x: Tensor, p: float | None = None) -> Tensor:
    """1 with the probability `x`, or `p` if that is given, and otherwise 0."""
    return (rand(x.spec.shape, float64) < (x.astype(float64) if p is None else p)).astype(x.dtype)


@named
def multinomial(x: Tensor, num_samples: int = 1, replacement: bool = False) -> Tensor:
    """Positions along the last axis, drawn in proportion to the weights `x`."""
    weights = x.detach().astype(float64)
    # Exponential race: each position draws Exp(1) / weight, and the smallest win.
    if replacement:
        waits = -rand([*x.spec.shape[:-1], num_samples, x.spec.shape[-1]], float64).log()
        drawn = (weights.unsqueeze(-2) / waits).argmax(-1)
    else:
        drawn = (weights / -rand(x.spec.shape, float64).log()).topk(num_samples)[1]
    usable = (weights >= 0).all(-1, keepdim=True) & (weights.take_along_axis(drawn, -1) > 0)
    problem = "multinomial needs weights that are not negative, and enough of them above zero"
    return GATHER(drawn.unsqueeze(0), (~usable.all()).astype(int64), axis=0, wraps=False, problem=problem)
