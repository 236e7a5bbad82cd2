"""Dynamic loss scaling, written in ops so that it runs eagerly and in plans alike."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import attrs

import oarlock
from oarlock import Tensor, where
from oarlock.extension.devices import move_in_place
from oarlock.extension.programs import is_symbolic
from oarlock.extension.training import create_state, is_row_sparse
from oarlock.utils import unique_name

if TYPE_CHECKING:
    from collections.abc import Sequence


@attrs.frozen
class Schedule:
    """How the scale changes."""

    initial: float
    incr_ratio: float
    decr_ratio: float
    incr_every_n_steps: int
    decr_every_n_nan_or_inf: int
    dynamic: bool

    def __attrs_post_init__(self) -> None:
        counts = (self.incr_every_n_steps, self.decr_every_n_nan_or_inf)
        if not (self.initial > 0 and self.incr_ratio > 1 > self.decr_ratio > 0 and min(counts) >= 1):
            raise ValueError(
                f"loss scaling needs incr_ratio > 1 > decr_ratio, and positive numbers; got {self}"
            )


class LossScale:
    """The scale, and the counts of good and bad steps in a row."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.value = create_state(unique_name.generate("loss_scaling"), [], "float32", schedule.initial)
        self.good, self.bad = (
            create_state(unique_name.generate(name), [], "int64", 0)
            for name in ("num_good_steps", "num_bad_steps")
        )

    def variables(self) -> dict[str, Tensor]:
        return {"loss_scaling": self.value, "num_good_steps": self.good, "num_bad_steps": self.bad}

    def scaled(self, loss: Tensor) -> Tensor:
        if not is_symbolic(self.value) and self.value.place != loss.place:
            for variable in self.variables().values():
                move_in_place(variable, loss.place)
        # A copy, since the scale may change before this product's gradient needs it.
        return (loss.astype("float32") if loss.dtype.itemsize == 2 else loss) * self.value.clone()

    def unscaled(self, grads: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The true gradients, and whether all of them are finite."""
        inverse = 1 / self.value

        def true(grad: Tensor) -> Tensor:
            is_narrow = grad.dtype.itemsize == 2
            return (grad.astype("float32") * inverse).astype(grad.dtype) if is_narrow else grad * inverse

        # In a plan, unscaling once by rows for the check and again in the update costs less than storing it.
        by_rows = [is_symbolic(grad) and not is_row_sparse(grad) and grad.ndim > 1 for grad in grads]
        # x * 0 is 0 for a finite x, and NaN for an infinity or a NaN.
        zeros = [(true(grad.flatten(1)) * 0).sum(1).sum() for grad in itertools.compress(grads, by_rows)]
        results = list(map(true, grads))
        others = (result for result, is_checked in zip(results, by_rows, strict=True) if not is_checked)
        zeros += [((one.values() if is_row_sparse(one) else one) * 0).sum() for one in others]
        return results, oarlock.add_n([oarlock.zeros_like(inverse), *zeros]) == 0

    def update(self, finite: Tensor) -> None:
        schedule, scale = self.schedule, self.value
        if not schedule.dynamic:
            return
        good, bad = where(finite, self.good + 1, 0), where(finite, 0, self.bad + 1)
        grows, shrinks = good >= schedule.incr_every_n_steps, bad >= schedule.decr_every_n_nan_or_inf
        larger, smaller = scale * schedule.incr_ratio, (scale * schedule.decr_ratio).maximum(scale.minimum(1))
        oarlock.assign(where(grows & larger.isfinite(), larger, where(shrinks, smaller, scale)), scale)
        oarlock.assign(where(grows, 0, good), self.good)
        oarlock.assign(where(shrinks, 0, bad), self.bad)
