"""Choosing where tensors live."""

from oarlock._kernel.plugins.backends import CPUPlace, Place, get_device, set_device

__all__ = ["CPUPlace", "Place", "get_device", "set_device"]
