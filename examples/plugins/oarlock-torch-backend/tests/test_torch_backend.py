import subprocess
import sys

import pytest

import oarlock
from oarlock_pytest.suites import BackendSuite

pytestmark = pytest.mark.usefixtures("oarlock_plugins")


class TestConformance(BackendSuite):
    device = "torch"


def test_torch_is_imported_only_when_the_device_is_used():
    program = """
import sys, oarlock
oarlock.ones([2]).sum().item()
assert "torch" in oarlock.device.get_available_device()
assert "torch" not in sys.modules
oarlock.ones([2]).to("torch")
assert "torch" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_without_torch_the_device_says_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "torch" not in oarlock.device.get_available_device()
    with pytest.raises(RuntimeError, match="pip install torch"):
        oarlock.set_device("torch")


def test_a_negative_power_of_an_integer_is_an_error():
    with pytest.raises(ValueError, match="negative power"):
        oarlock.to_tensor([2], place="torch") ** -1
