"""What all optimizers share: their parameters, learning rate and state, and the step."""

from __future__ import annotations

import abc
import math
import numbers
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock import Tensor
from oarlock.extension import create_state, eager_mode, notify, program_of, recording_role
from oarlock.utils import unique_name

if TYPE_CHECKING:
    from collections.abc import Iterable

    from oarlock.static import Program


class Optimizer(abc.ABC):
    """The base of all optimizers. A subclass writes `update`, in oarlock's ops.

    Args:
        learning_rate: The step size. `set_lr` changes it, for prepared plans too.
        parameters: What to train. In static mode, all of the program's parameters by default.
        weight_decay: An L2 penalty: this multiple of each parameter is added to its gradient.
    """

    def __init__(
        self,
        learning_rate: float,
        parameters: Iterable[Tensor] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        self.annotations: dict[str, Any] = {}  # whatever plugins keep with this optimizer, by their names
        self._parameters = None if parameters is None else _as_parameters(parameters)
        self._weight_decay = _non_negative("weight_decay", weight_decay or 0.0)
        self._learning_rate = _non_negative("learning_rate", learning_rate)
        self._rates: dict[object, Tensor] = {}
        self._slots: dict[tuple[Tensor, str], Tensor] = {}

    @abc.abstractmethod
    def update(self, parameter: Tensor, grad: Tensor, learning_rate: Tensor) -> Tensor:
        """The parameter's next values. Keep other state in `slot`s, and change it with `oarlock.assign`."""

    def slot(self, parameter: Tensor, name: str, fill_value: float = 0.0, *, scalar: bool = False) -> Tensor:
        """State that belongs to `parameter` and has its shape, made on first use."""
        if (parameter, name) not in self._slots:
            shape = [] if scalar else parameter.shape
            variable = unique_name.generate(f"{parameter.name}_{name}")
            self._slots[parameter, name] = create_state(variable, shape, parameter.dtype, fill_value)
        return self._slots[parameter, name]

    def get_lr(self) -> float:
        return self._learning_rate

    def set_lr(self, value: float) -> None:
        self._learning_rate = _non_negative("learning_rate", value)
        for rate in self._rates.values():
            rate.set_value(self._learning_rate)

    def step(self) -> None:
        """Update every trainable parameter that has a gradient."""
        self._step(self._own_parameters())

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Leave zeros, or `None`, in every parameter's `.grad`."""
        for parameter in self._own_parameters():
            parameter.clear_grad(set_to_zero)

    def minimize(
        self,
        loss: Tensor,
        startup_program: Program | None = None,
        parameters: Iterable[Tensor] | None = None,
        no_grad_set: Iterable[Tensor | str] | None = None,
    ) -> tuple[None, list[tuple[Tensor, Tensor]]]:
        """Add the backward pass and the update to the program of `loss`.

        In eager mode, as in Paddle, this only steps: call `loss.backward()` first.

        Returns:
            `None` where Paddle has its ops, and each updated parameter with its gradient.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"minimize takes the loss as a Tensor, not {type(loss).__name__}")
        program = program_of(loss)
        chosen = self._parameters if parameters is None else _as_parameters(parameters)
        candidates = chosen or (list(program.all_parameters()) if program else self._own_parameters())
        left_out = {item if isinstance(item, str) else item.name for item in no_grad_set or ()}
        if unknown := left_out - {parameter.name for parameter in candidates}:
            raise ValueError(f"no_grad_set names {sorted(unknown)}, which this optimizer does not train")
        trained = [parameter for parameter in candidates if parameter.name not in left_out]

        if program is None:
            pairs = self._step(trained)
        else:
            with oarlock.static.program_guard(program, startup_program):
                for parameter in candidates:
                    parameter.clear_grad(set_to_zero=False)
                loss.backward()
                pairs = self._step(trained)
        if not pairs:
            remedy = "check stop_gradient along the way" if program else "call loss.backward() first"
            raise RuntimeError(f"no trainable parameter has a gradient from {loss.name}; {remedy}")
        return None, pairs

    def _own_parameters(self) -> list[Tensor]:
        if self._parameters is None and oarlock.in_dynamic_mode():
            raise ValueError("in eager mode an optimizer needs parameters=model.parameters()")
        return self._parameters or list(oarlock.static.default_main_program().all_parameters())

    def _step(self, parameters: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        pairs = [
            (one, grad) for one in parameters if not one.stop_gradient and (grad := one.grad) is not None
        ]
        with oarlock.no_grad(), recording_role("optimize"):
            for parameter, grad in pairs:
                if self._weight_decay:
                    grad = grad + self._weight_decay * parameter
                oarlock.assign(self.update(parameter, grad, self._rate_for(parameter)), parameter)
            notify("oarlock_optimizer_step", optimizer=self, parameters=[parameter for parameter, _ in pairs])
        return pairs

    def _rate_for(self, parameter: Tensor) -> Tensor:
        """An eager tensor even for a Program, which then reads it on every run, in any scope."""
        if parameter.dtype not in self._rates:
            with eager_mode():
                rate = self._rates[parameter.dtype] = oarlock.full([], self._learning_rate, parameter.dtype)
            rate.name = unique_name.generate("learning_rate")
        return self._rates[parameter.dtype]


def _as_parameters(parameters: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(parameters, Tensor):
        raise TypeError("parameters must be a list of tensors; put this one in a list")
    unique = list({id(parameter): parameter for parameter in parameters}.values())
    if not unique:
        raise ValueError("parameters is empty, so there is nothing to train; pass model.parameters()")
    for parameter in unique:
        if not isinstance(parameter, Tensor) or not parameter.is_leaf:
            given = "the result of an op" if isinstance(parameter, Tensor) else type(parameter).__name__
            raise TypeError(f"parameters must be leaf tensors, as model.parameters() gives, not {given}")
    return unique


def _non_negative(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but it is {value}")
    return float(value)
