"""Mixed precision. Use it as `oarlock.amp`, and as `oarlock.static.amp` for Programs."""

from oarlock_amp._casting import auto_cast, decorate
from oarlock_amp._scaler import GradScaler

__all__ = ["GradScaler", "auto_cast", "decorate"]
