"""Cells whose values a compiler may hold in its own layout: weights from a file, and trained variables."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, ClassVar

from oarlock._kernel.base.state import lock, stamps
from oarlock._kernel.base.storage import Storage

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock_hookspecs import Array


class LoadedStorage(Storage):
    """A loaded model's weight, which Python seldom reads. It takes up the offer of `offload`."""

    last_edit: ClassVar[int] = 0
    """It changes with the `version` of any such cell, so a run need not look at each of a model's."""

    _restore: Callable[[], Array]
    _version = 0

    # A property, since a plan that overwrites the array in place tells of that only by adding to the version.
    @property
    def version(self) -> int:
        return self._version

    @version.setter
    def version(self, version: int) -> None:
        self._version = version
        self._changed()

    def _changed(self) -> None:
        LoadedStorage.last_edit = next(stamps)

    def offload(self, restore: Callable[[], Array]) -> None:
        self._restore = restore
        vars(self).pop("array", None)

    def peek(self) -> Array:
        array = vars(self).get("array")
        return self._restore() if array is None else array

    def edited(self) -> None:
        super().edited()
        if "array" in vars(self):  # the old values are of no more use; a recorded edit still needs them
            vars(self).pop("_restore", None)

    @functools.cached_property
    def array(self) -> Array:
        return self._restore()


class OffloadedStorage(Storage):
    """What another kind of cell is while it has no array. Reading or setting that gives it its kind back."""

    _restore: Callable[[], Array]
    _kind: type[Storage]

    @property
    def array(self) -> Array:
        with lock:
            if type(self) is OffloadedStorage:  # or else another thread has been first
                self.array = self._restore()
        return self.array

    @array.setter
    def array(self, array: Array) -> None:
        vars(self)["array"], self.__class__ = array, self._kind  # type: ignore[assignment]
        del self._restore


def offload_variable(storage: Storage, restore: Callable[[], Array]) -> Array | None:
    """Have a variable drop its array, which is returned if it had one. `restore()` gives it when it is read.

    Unlike `Storage.offload`, this is no offer: the compiler updates the values in its own layout.
    """
    array = vars(storage).get("array")
    if isinstance(storage, LoadedStorage):
        storage.offload(restore)
    else:
        vars(storage).setdefault("_kind", type(storage))
        vars(storage).update(array=None, _restore=restore)
        storage.__class__ = OffloadedStorage
    return array
