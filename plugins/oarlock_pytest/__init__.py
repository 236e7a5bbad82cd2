"""pytest fixtures for oarlock and its plugins. oarlock is imported only by the tests that use them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from collections.abc import Iterator

    import pluggy

__all__ = ["oarlock_plugins"]


@pytest.fixture
def oarlock_plugins() -> Iterator[pluggy.PluginManager]:
    """A fresh plugin manager with the installed plugins; add yours with `register(plugin)`.

    The test starts without hooks, in eager mode, with new default programs, scope, device, generated names
    and random state. All of these are put back afterwards.
    """
    import oarlock

    with oarlock.extension.isolated():
        yield oarlock.get_plugin_manager()
