"""What the conformance suites share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

import oarlock

if TYPE_CHECKING:
    import pluggy
    from numpy.typing import NDArray


def normal(*shape: int, seed: int = 0) -> NDArray[Any]:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def require_plugins(*names: str) -> None:
    if absent := [name for name in names if not oarlock.get_plugin_manager().has_plugin(name)]:
        pytest.skip(f"the plugins {absent} are not loaded")


class Suite:
    def set_up(self, plugins: pluggy.PluginManager) -> None:
        """Called before each test, with its fresh plugin manager. Register an uninstalled plugin here."""

    @pytest.fixture(autouse=True)
    def _prepared(self, oarlock_plugins: pluggy.PluginManager) -> None:
        self.set_up(oarlock_plugins)
        oarlock.seed(0)
