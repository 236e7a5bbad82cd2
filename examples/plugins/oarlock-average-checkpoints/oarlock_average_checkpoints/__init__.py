"""The startup strategy `average`."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from oarlock.startup import StartupBase

import oarlock

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.runner import Context, Phase, SavedPhase

__all__ = ["AverageStartup"]


class AverageStartup(StartupBase):
    """Starts from the last checkpoint in `init_model_path`, with the mean of the last few as its model."""

    settings = ("average_last",)

    def load(self, context: Context, phase: Phase) -> None:
        count = (context.env.get("hyper_parameters") or {}).get("average_last", 5)
        if type(count) is not int or count < 1:
            raise ValueError(f"hyper_parameters.average_last must be 1 or more, not {count!r}")
        if context.init_model_path is None:
            raise ValueError("nothing was loaded: averaging needs an init_model_path")
        checkpoints = oarlock.runner.Checkpoint.all_in(context.init_model_path)[-count:]
        saved = [checkpoint.phase_for(phase) for checkpoint in checkpoints]
        names = [name for name in phase.model_names() if name in saved[-1].variables]
        means = {name: mean for name in names if (mean := _mean(name, saved)) is not None}
        # This checks the shapes, and brings the optimizer's state and the masks.
        context.warm_start(phase, checkpoints[-1].path, whole_model=True)
        # Through the fleet, which knows where each variable lives.
        with tempfile.TemporaryDirectory() as folder:
            averaged = oarlock.runner.SavedPhase(Path(folder))
            averaged.add(means)
            context.fleet.load(phase, averaged)
        context.say(f"{phase.name} is the mean of {[checkpoint.path.name for checkpoint in checkpoints]}")


def _mean(name: str, saved: Sequence[SavedPhase]) -> oarlock.Tensor | None:
    last = saved[-1].read(name)
    if not oarlock.extension.is_float(last.dtype):
        return None
    total = last.astype("float64")
    for other in saved[:-1]:
        if name not in other.variables or (values := other.read(name)).shape != last.shape:
            raise ValueError(
                f"nothing was loaded: {other.folder} has no {name} of shape {list(last.shape)}; average the "
                "checkpoints of one run"
            )
        total += values
    mask = saved[-1].plugin_entries(name).get("asp_mask", True)  # the earlier ones may not be pruned
    with oarlock.extension.eager_mode():
        return oarlock.to_tensor(np.where(mask, total / len(saved), 0).astype(last.dtype))


@oarlock.hookimpl
def oarlock_startup_strategies() -> dict[str, type[StartupBase]]:
    return {"average": AverageStartup}
