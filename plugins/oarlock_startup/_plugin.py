"""The hooks through which the strategies join oarlock."""

from __future__ import annotations

from oarlock import hookimpl
from oarlock_startup import FineTuningStartup, SingleInferStartup, SingleStartup, StartupBase


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.startup": "oarlock_startup"}


@hookimpl
def oarlock_startup_strategies() -> dict[str, type[StartupBase]]:
    return {"single": SingleStartup, "infer": SingleInferStartup, "finetune": FineTuningStartup}
