"""Conformance suites, for a plugin's tests to inherit. oarlock's own plugins pass the same ones."""

import pytest

pytest.register_assert_rewrite("oarlock_pytest._backend_suite")

from oarlock_pytest._backend_suite import BackendSuite  # noqa: E402

__all__ = ["BackendSuite"]
