"""This suite on aarch64, under QEMU."""

import platform
from pathlib import Path

import pytest

import arm_root
import on_arm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="QEMU stands in for Arm on x86"),
]

# Emulation is about ten times slower, so this is a part. test_bounds.py reaches every kernel.
PATTERNS = ("test_bounds.py", "test_*int8*.py", "test_*attention*.py")
BFLOAT16_PATTERNS = ("test_bounds.py", "test_mixed_precision.py")


@pytest.mark.parametrize("isa", on_arm.PROCESSORS)
def test_the_native_kernels_on_arm(isa, tmp_path):
    try:
        arm_root.built()
    except arm_root.UnavailableError as error:
        pytest.skip(str(error))
    patterns = BFLOAT16_PATTERNS if isa == "neon-bf16" else PATTERNS
    files = sorted({path for pattern in patterns for path in Path(__file__).parent.glob(pattern)})
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path, *files]
    result = on_arm.run_python(isa, *arguments, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
