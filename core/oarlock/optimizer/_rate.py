"""An optimizer's learning rate, as a number and as the tensors that updates read."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension.programs import eager_mode
from oarlock.extension.training import depends_on, refuse_real_paddle
from oarlock.optimizer.lr import LRScheduler
from oarlock.utils import unique_name

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock import Tensor


def non_negative(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        refuse_real_paddle(value)
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but it is {value}")
    return float(value)


class LearningRate:
    """The tensors are eager even for a Program, which then reads them on every run, in any scope."""

    def __init__(self, source: float | LRScheduler) -> None:
        self.scheduler: LRScheduler | None = None
        self._tensors: dict[object, Tensor] = {}
        self._was_set = False
        if isinstance(source, LRScheduler):
            self.follow(source)
        else:
            self.value = non_negative("learning_rate", source)

    def follow(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler
        scheduler.watch(functools.partial(self._follow, scheduler))
        self._change(scheduler.last_lr)

    def _follow(self, scheduler: LRScheduler, value: float) -> None:
        if self.scheduler is scheduler:
            self._change(value)

    def set(self, value: float) -> None:
        self._change(value)
        self._was_set = True

    def _change(self, value: float) -> None:
        self.value = non_negative("learning_rate", value)
        with eager_mode():
            for tensor in self._tensors.values():
                tensor.set_value(self.value)

    def tensor(self, dtype: Any, place: oarlock.device.Place) -> Tensor:
        depends_on(None, self.scheduler or self)
        if (key := (dtype, place)) not in self._tensors:
            with eager_mode(), oarlock.device.device_guard(place):
                self._tensors[key] = oarlock.full([], self.value, dtype)
            self._tensors[key].name = unique_name.generate("learning_rate")
        return self._tensors[key]

    def state(self) -> dict[str, Any]:
        """A rate that was only ever given to the constructor is a setting, and not state."""
        if self.scheduler is not None:
            return {"LR_Scheduler": self.scheduler.state_dict()}
        return {"learning_rate": self.value} if self._was_set else {}

    def restorer(self, state: Mapping[str, Any]) -> Callable[[], object]:
        """Check the rate's entries in `state`. Calling the result applies them."""
        scheduler, saved = self.scheduler, state.get("LR_Scheduler")
        value = state.get("learning_rate")
        if scheduler is None:
            if saved is not None:
                raise ValueError(
                    "nothing was loaded: the state has a scheduler and this optimizer has none; give it one, "
                    "or remove 'LR_Scheduler' from the state"
                )
            if value is not None:
                return functools.partial(self.set, non_negative("learning_rate", value))
        if scheduler is None or saved is None:
            return lambda: None
        if not isinstance(saved, Mapping) or saved.keys() != scheduler.state_dict().keys():
            raise ValueError(
                f"nothing was loaded: 'LR_Scheduler' is no state of a {type(scheduler).__name__}"
            )
        non_negative("last_lr", saved["last_lr"])
        return lambda: scheduler.set_state_dict(saved)
