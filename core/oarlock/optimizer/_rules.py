"""The update rules, as Paddle defines them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import oarlock
from oarlock.optimizer._base import Optimizer

if TYPE_CHECKING:
    from collections.abc import Iterable

    from oarlock import Tensor


class SGD(Optimizer):
    """`p -= rate * g`."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        parameters: Iterable[Tensor] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)

    def update(self, parameter: Tensor, grad: Tensor, learning_rate: Tensor) -> Tensor:
        return parameter - learning_rate * grad


class Momentum(Optimizer):
    """`v = momentum * v + g`, then `p -= rate * v`; with Nesterov, `p -= rate * (g + momentum * v)`."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Tensor] | None = None,
        use_nesterov: bool = False,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)
        self._momentum = momentum
        self._use_nesterov = use_nesterov

    def update(self, parameter: Tensor, grad: Tensor, learning_rate: Tensor) -> Tensor:
        velocity = self.slot(parameter, "velocity")
        oarlock.assign(self._momentum * velocity + grad, velocity)
        direction = grad + self._momentum * velocity if self._use_nesterov else velocity
        return parameter - learning_rate * direction


class Adam(Optimizer):
    """`p -= rate * m̂ / (sqrt(v̂) + epsilon)`, where m̂ and v̂ are debiased running means of `g` and `g²`."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Tensor] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and epsilon >= 0):
            raise ValueError(
                f"Adam needs 0 <= beta < 1 and epsilon >= 0, but got {beta1}, {beta2} and {epsilon}"
            )
        self._beta1, self._beta2, self._epsilon = beta1, beta2, epsilon

    def update(self, parameter: Tensor, grad: Tensor, learning_rate: Tensor) -> Tensor:
        beta1, beta2 = self._beta1, self._beta2
        power1, power2 = (self.slot(parameter, name, 1, scalar=True) for name in ("beta1_pow", "beta2_pow"))
        oarlock.assign(power1 * beta1, power1)
        oarlock.assign(power2 * beta2, power2)
        # The debiasing is moved onto scalars, which saves two passes over the parameter.
        correction = oarlock.sqrt(1 - power2)
        rate, epsilon = learning_rate * correction / (1 - power1), self._epsilon * correction

        moment1, moment2 = self.slot(parameter, "moment1"), self.slot(parameter, "moment2")
        oarlock.assign(beta1 * moment1 + (1 - beta1) * grad, moment1)
        oarlock.assign(beta2 * moment2 + (1 - beta2) * oarlock.square(grad), moment2)
        return parameter - rate * (moment1 / (oarlock.sqrt(moment2) + epsilon))
