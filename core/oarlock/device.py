"""Choosing where tensors live."""

from oarlock._kernel.plugins.backends import CPUPlace, Place, get_device, is_compiled_with_cuda, set_device

__all__ = ["CPUPlace", "Place", "get_device", "is_compiled_with_cuda", "set_device"]
