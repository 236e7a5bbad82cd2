"""NVIDIA GPUs, on CuPy. This is `oarlock.device.cuda`; importing it imports nothing of CUDA."""

from oarlock_cuda._api import (
    device_count,
    empty_cache,
    get_device_name,
    memory_allocated,
    memory_reserved,
    synchronize,
)
from oarlock_cuda._fallback import FallbackWarning

__all__ = [
    "FallbackWarning",
    "device_count",
    "empty_cache",
    "get_device_name",
    "memory_allocated",
    "memory_reserved",
    "synchronize",
]
