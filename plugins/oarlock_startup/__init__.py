"""The startup strategies for one process, and the base of all. Use it as `oarlock.startup`."""

from oarlock_startup._base import StartupBase
from oarlock_startup._strategies import FineTuningStartup, SingleInferStartup, SingleStartup

__all__ = ["FineTuningStartup", "SingleInferStartup", "SingleStartup", "StartupBase"]
