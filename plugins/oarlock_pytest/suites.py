"""Conformance suites, for a plugin's tests to inherit. oarlock's own plugins pass the same ones."""

import pytest

pytest.register_assert_rewrite(
    *(f"oarlock_pytest._{kind}_suite" for kind in ("backend", "mask", "metric", "recipe", "startup"))
)

from oarlock_pytest._backend_suite import BackendSuite  # noqa: E402
from oarlock_pytest._mask_suite import MaskAlgorithmSuite  # noqa: E402
from oarlock_pytest._metric_suite import MetricSuite  # noqa: E402
from oarlock_pytest._recipe_suite import RecipeSuite  # noqa: E402
from oarlock_pytest._startup_suite import StartupStrategySuite  # noqa: E402

__all__ = ["BackendSuite", "MaskAlgorithmSuite", "MetricSuite", "RecipeSuite", "StartupStrategySuite"]
