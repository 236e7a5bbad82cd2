"""A place where plugins mount their modules. Type checkers allow any name here."""

import typing as _typing

from oarlock._kernel.plugins.namespaces import mounted_attributes as _mounted_attributes

if _typing.TYPE_CHECKING:
    from oarlock.incubate._mounted import *

    def __getattr__(name: str) -> _typing.Any: ...
else:
    __all__ = []
    __getattr__ = _mounted_attributes(__name__)
