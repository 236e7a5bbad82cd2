"""Mixed precision for Programs. Use it as `oarlock.static.amp`."""

from oarlock_amp._lists import OpLists as AutoMixedPrecisionLists
from oarlock_amp._lists import OpLists as CustomOpLists
from oarlock_amp.static import decorator
from oarlock_amp.static.decorator import OptimizerWithMixedPrecision, decorate

__all__ = ["AutoMixedPrecisionLists", "CustomOpLists", "OptimizerWithMixedPrecision", "decorate", "decorator"]
