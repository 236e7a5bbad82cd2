"""A place where plugins mount their modules, as the ASP plugin does with `oarlock.incubate.asp`."""

from oarlock._kernel.plugins.namespaces import mounted_attributes as _mounted_attributes

__all__: list[str] = []

__getattr__ = _mounted_attributes(__name__)
