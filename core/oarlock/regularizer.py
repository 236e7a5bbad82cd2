"""Penalties on weights. Each gives what it adds to a parameter's gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from oarlock import Tensor

__all__ = ["L1Decay", "L2Decay"]


@attrs.frozen
class L1Decay:
    """Adds `coeff * sign(parameter)`."""

    coeff: float = 0.0

    def __call__(self, parameter: Tensor) -> Tensor:
        return parameter.sign() * self.coeff


@attrs.frozen
class L2Decay:
    """Adds `coeff * parameter`."""

    coeff: float = 0.0

    def __call__(self, parameter: Tensor) -> Tensor:
        return parameter * self.coeff
