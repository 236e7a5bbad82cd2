"""Devices. A plugin may mount its own module here, as the CUDA plugin does with `oarlock.device.cuda`."""

from oarlock._kernel.plugins.backends import (
    CPUPlace,
    CUDAPlace,
    Place,
    device_guard,
    get_available_device,
    get_device,
    is_compiled_with_cuda,
    set_device,
    synchronize,
)
from oarlock._kernel.plugins.namespaces import mounted_attributes as _mounted_attributes

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "Place",
    "device_guard",
    "get_available_device",
    "get_device",
    "is_compiled_with_cuda",
    "set_device",
    "synchronize",
]

__path__: list[str] = []  # so that what is mounted can be imported
__getattr__ = _mounted_attributes(__name__)
