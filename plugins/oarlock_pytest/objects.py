"""What the fixtures give, for annotations."""

from oarlock_pytest._recorder import HookCall, HookRecorder
from oarlock_pytest._static import StaticProgram

__all__ = ["HookCall", "HookRecorder", "StaticProgram"]
