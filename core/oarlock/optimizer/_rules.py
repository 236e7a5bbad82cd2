"""The update rules, as Paddle defines them. `p` is the parameter, and `g` its gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock.extension.ops import require_choice
from oarlock.optimizer._base import Optimizer, Slot
from oarlock.optimizer._planning import pure
from oarlock.regularizer import L2Decay

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from oarlock import Tensor
    from oarlock.optimizer._groups import Options
    from oarlock.optimizer.lr import LRScheduler

    State = dict[str, Tensor]


class SGD(Optimizer):
    """`p -= rate * g`."""

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Iterable[Any] | None = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        multi_precision: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, multi_precision)

    @pure
    def update(self, parameter: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options) -> Tensor:
        return parameter - rate * grad

    def updates_rows_alone(self, options: Options) -> bool:
        return True


class Momentum(Optimizer):
    """`v = momentum * v + g`, then `p -= rate * v`; with Nesterov, `p -= rate * (g + momentum * v)`."""

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Any] | None = None,
        use_nesterov: bool = False,
        weight_decay: Any = None,
        grad_clip: Any = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
    ) -> None:
        require_choice("use_multi_tensor", use_multi_tensor, False)
        options = {"momentum": momentum, "use_nesterov": use_nesterov, "rescale_grad": rescale_grad}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, multi_precision, **options)

    def slots(self, options: Options) -> dict[str, Slot]:
        return {"velocity": Slot()}

    @pure
    def update(self, parameter: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options) -> Tensor:
        momentum: float = options["momentum"]
        velocity = state["velocity"] = state["velocity"] * momentum + grad
        return parameter - rate * (grad + velocity * momentum if options["use_nesterov"] else velocity)


class Adagrad(Optimizer):
    """`s += g²`, then `p -= rate * g / (sqrt(s) + epsilon)`."""

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        epsilon: float = 1e-6,
        parameters: Iterable[Any] | None = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        options: Options = {"epsilon": epsilon, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def slots(self, options: Options) -> dict[str, Slot]:
        return {"moment": Slot(options["initial_accumulator_value"])}

    @pure
    def update(self, parameter: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options) -> Tensor:
        state["moment"] = state["moment"] + grad.square()
        return parameter - rate * grad / (state["moment"].sqrt() + float(options["epsilon"]))

    def updates_rows_alone(self, options: Options) -> bool:
        return True


class RMSProp(Optimizer):
    """`v = momentum * v + rate * g / sqrt(s + epsilon)`, then `p -= v`.

    `s` is a running mean of `g²`; if `centered`, less the square of a running mean of `g`.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameters: Iterable[Any] | None = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
    ) -> None:
        options: Options = {"rho": rho, "epsilon": epsilon, "momentum": momentum, "centered": centered}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def slots(self, options: Options) -> dict[str, Slot]:
        if not (0 <= options["rho"] <= 1 and options["epsilon"] >= 0 and options["momentum"] >= 0):
            raise ValueError(
                "RMSProp needs rho from 0 to 1, and an epsilon and momentum that are not negative"
            )
        return dict.fromkeys(["mean_square", "momentum"] + ["mean_grad"] * bool(options["centered"]), Slot())

    @pure
    def update(self, parameter: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options) -> Tensor:
        rho = options["rho"]
        spread = state["mean_square"] = state["mean_square"] * rho + grad.square() * (1 - rho)
        if options["centered"]:
            state["mean_grad"] = state["mean_grad"] * rho + grad * (1 - rho)
            spread = spread - state["mean_grad"].square()
        state["momentum"] = (
            state["momentum"] * options["momentum"] + rate * grad / (spread + options["epsilon"]).sqrt()
        )
        return parameter - state["momentum"]


class Adam(Optimizer):
    """`p -= rate * m̂ / (sqrt(v̂) + epsilon)`, where m̂ and v̂ are debiased running means of `g` and `g²`.

    With `lazy_mode`, a row-sparse gradient changes only its rows. `amsgrad` uses the largest `v` so far.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
    ) -> None:
        require_choice("use_multi_tensor", use_multi_tensor, False)
        options: Options = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "lazy_mode": lazy_mode,
            "amsgrad": amsgrad,
        }
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, multi_precision, **options)

    def slots(self, options: Options) -> dict[str, Slot]:
        beta1, beta2, epsilon = options["beta1"], options["beta2"], options["epsilon"]
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and epsilon >= 0):
            raise ValueError(
                f"Adam needs 0 <= beta < 1 and epsilon >= 0, but got {beta1}, {beta2} and {epsilon}"
            )
        moments = dict.fromkeys(["moment1", "moment2"] + ["moment2_max"] * bool(options["amsgrad"]), Slot())
        return moments | dict.fromkeys(["beta1_pow", "beta2_pow"], Slot(1.0, scalar=True))

    @pure
    def update(self, parameter: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options) -> Tensor:
        beta1, beta2 = float(options["beta1"]), float(options["beta2"])
        state["beta1_pow"], state["beta2_pow"] = state["beta1_pow"] * beta1, state["beta2_pow"] * beta2
        # The debiasing is moved onto scalars, which saves two passes over the parameter.
        correction = (1 - state["beta2_pow"]).sqrt()
        rate, epsilon = rate * correction / (1 - state["beta1_pow"]), correction * float(options["epsilon"])

        state["moment1"] = state["moment1"] * beta1 + grad * (1 - beta1)
        spread = state["moment2"] = state["moment2"] * beta2 + grad.square() * (1 - beta2)
        if options["amsgrad"]:
            spread = state["moment2_max"] = spread.maximum(state["moment2_max"])
        return parameter - rate * (state["moment1"] / (spread.sqrt() + epsilon))

    def updates_rows_alone(self, options: Options) -> bool:
        return bool(options["lazy_mode"])


class AdamW(Adam):
    """`p *= 1 - rate * weight_decay`, and then Adam's update.

    `apply_decay_param_fun(name)` says whether a parameter decays. `lr_ratio(parameter)` multiplies its rate.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: float = 0.01,
        *,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            beta1,
            beta2,
            epsilon,
            parameters,
            weight_decay,
            grad_clip,
            lazy_mode,
            multi_precision,
            False,
            amsgrad,
            name,
        )
        self._lr_ratio, self._decays = lr_ratio, apply_decay_param_fun
        self._asks_user = lr_ratio is not None or apply_decay_param_fun is not None

    def slots(self, options: Options) -> dict[str, Slot]:
        if not isinstance(options["weight_decay"], L2Decay | None):
            raise TypeError("AdamW's weight_decay must be a number; give other regularizers to ParamAttr")
        return super().slots(options)

    @pure
    def options_for(self, parameter: Tensor, options: Options) -> Options:
        decays = options["weight_decay"] and (self._decays is None or self._decays(parameter.name))
        own = super().options_for(parameter, {**options, "weight_decay": None})
        own["shrinkage"] = options["weight_decay"].coeff if decays else 0.0
        own["learning_rate"] *= 1.0 if self._lr_ratio is None else self._lr_ratio(parameter)
        return own

    @pure
    def update(self, parameter: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options) -> Tensor:
        shrunk = parameter * (1 - rate * options["shrinkage"]) if options["shrinkage"] else parameter
        return super().update(shrunk, grad, rate, state, options)
