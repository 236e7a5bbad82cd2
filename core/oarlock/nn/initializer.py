"""First values for parameters. Any function from a `Spec` to a Tensor serves as an initializer too."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import attrs

import oarlock
from oarlock import ParamAttr, Tensor
from oarlock.extension import Spec

__all__ = ["Assign", "AttrLike", "Constant", "Normal", "Uniform"]

AttrLike: TypeAlias = ParamAttr | str | Callable[[Spec], Tensor] | None
"""What `weight_attr` and `bias_attr` take: a `ParamAttr`, a name or an initializer."""


@attrs.frozen
class Constant:
    """One value everywhere."""

    value: float = 0.0

    def __call__(self, spec: Spec) -> Tensor:
        return oarlock.full(spec.shape, self.value, spec.dtype)


@attrs.frozen
class Uniform:
    """Random values, spread evenly from `low` to `high`."""

    low: float = -1.0
    high: float = 1.0

    def __call__(self, spec: Spec) -> Tensor:
        return oarlock.uniform(spec.shape, spec.dtype, self.low, self.high)


@attrs.frozen
class Normal:
    """Random values from a normal distribution."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, spec: Spec) -> Tensor:
        return oarlock.randn(spec.shape, spec.dtype) * self.std + self.mean


@attrs.frozen(eq=False)
class Assign:
    """The given array."""

    value: object

    def __call__(self, spec: Spec) -> Tensor:
        return oarlock.to_tensor(self.value, spec.dtype)
