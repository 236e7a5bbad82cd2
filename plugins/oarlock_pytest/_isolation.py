"""Keeping one test from the next."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING

import oarlock

if TYPE_CHECKING:
    from collections.abc import Iterator

_PARENTS = (oarlock, oarlock.device, oarlock.incubate, oarlock.static)


@contextlib.contextmanager
def isolated_test() -> Iterator[None]:
    # What a plugin does as it is imported would otherwise reach just the first test.
    oarlock.get_plugin_manager()
    before = _imported_mounts()
    try:
        with oarlock.extension.isolated():
            yield
    finally:
        for name in _imported_mounts() - before:
            parent, _, last = name.rpartition(".")
            del sys.modules[name], vars(sys.modules[parent])[last]


def _imported_mounts() -> set[str]:
    """`import oarlock.incubate.mine` leaves a plugin's module under that name, for good."""
    return {
        name
        for parent in _PARENTS
        for last, module in vars(parent).items()
        if type(module) is type(sys)
        and sys.modules.get(name := f"{parent.__name__}.{last}") is module
        and module.__name__ != name
    }
