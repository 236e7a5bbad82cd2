import pytest

from oarlock_pytest.suites import BackendSuite


class TestGpu(BackendSuite):
    device = "gpu"
    tolerance = 5e-3

    @pytest.fixture(autouse=True)
    def _on_the_device(self, gpu):
        """`gpu` has chosen it."""
