"""oarlock as a user gets it, away from the checkout. Run by `make test-install`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]

PRUNED_IN_FLOAT32 = """
import oarlock
model = oarlock.jit.to_static(oarlock.nn.Linear(8, 8))
oarlock.incubate.asp.prune_model(model)
model(model(oarlock.ones([2, 8])))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a module in a new, empty environment."""
    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        result = subprocess.run(
            [scripts / program, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return run


def test_from_a_wheel_first_plain_and_then_with_the_demo_extra(run, tmp_path):
    run("pip", "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("oarlock-*.whl")
    run("pip", "install", wheel)
    listing = run("oarlock", "plugins")
    assert "native is unavailable" in listing
    assert "oarlock[onnx]" in listing
    assert "density 0.5" in run("python", ROOT / "examples" / "static_asp.py")
    assert run("python", "-c", PRUNED_IN_FLOAT32).count("oarlock[native]") == 1
    run("pip", "install", f"{wheel}[demo]")
    assert "native sparse 2:4" in run("oarlock", "demo")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_from_a_git_url(run):
    url = ROOT.as_uri().replace("file://", "file://localhost")  # older pips want a host
    run("pip", "install", f"oarlock[demo] @ git+{url}")
    assert "native sparse 2:4" in run("oarlock", "demo")
