"""Assertions for tests of models, ops and plugins. They need no test runner."""

from oarlock.testing._comparing import assert_close
from oarlock.testing._gradients import gradcheck
from oarlock.testing._patterns import assert_sparse

__all__ = ["assert_close", "assert_sparse", "gradcheck"]
