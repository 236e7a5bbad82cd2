"""oarlock as a user gets it, away from the checkout. Run by `make test-install`."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from helpers import blocks_of

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
LEAKS = ("PYTHONPATH", "OARLOCK_")

PRUNED_IN_FLOAT32 = """
import oarlock
model = oarlock.jit.to_static(oarlock.nn.Linear(8, 8))
oarlock.incubate.asp.prune_model(model)
model(model(oarlock.ones([2, 8])))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new, empty environment."""
    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(LEAKS)}

    def run(program, *arguments, **variables):
        result = subprocess.run(
            [scripts / program, *arguments],
            cwd=tmp_path,
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT], cwd=folder, check=True)
    return next(folder.glob("oarlock-*.whl"))


def blocks_in(page, language="python"):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


def test_from_a_wheel_first_plain_and_then_with_more(run, wheel):
    run("pip", "install", wheel)
    listing = run("oarlock", "plugins")
    assert "native is unavailable" in listing
    assert "oarlock[onnx]" in listing
    assert "density 0.5" in run("python", ROOT / "examples" / "static_asp.py")
    assert run("python", "-c", PRUNED_IN_FLOAT32).count("oarlock[native]") == 1
    tutorial = ROOT / "docs" / "tutorial.md"
    assert run("python", "-c", blocks_in(tutorial)).startswith(blocks_in(tutorial, "text"))

    run("oarlock", "new-plugin", "hello")
    run("pip", "install", "pytest", "./hello")
    assert "3 passed" in run("pytest", "hello")
    assert re.search(r"hello +oarlock-hello 0.1.0 +active +oarlock_save_pre", run("oarlock", "plugins"))

    run("pip", "install", "mypy")
    scripts = [ROOT / "tests" / "typed_script.py", ROOT / "examples" / "static_asp.py"]
    run("mypy", "--strict", "hello/oarlock_hello", *scripts)

    run("pip", "install", f"{wheel}[demo]")
    assert "Within the budget" in run("oarlock", "demo")


def test_the_example_plugins_side_by_side(run, wheel, tmp_path):
    examples = sorted(shutil.copytree(ROOT / "examples" / "plugins", tmp_path / "examples").iterdir())
    assert len(examples) == 5
    run("pip", "install", f"{wheel}[native,runner]", "mypy", "pytest", "torch==2.13.0", *examples)
    for example in examples:
        assert re.search(rf"{example.name} 0.1.0 +active", run("oarlock", "plugins"))
        # The backend's suite overflows on purpose, which the monitor is there to stop.
        run("pytest", example, OARLOCK_DISABLE="gradient_monitor" if "backend" in example.name else "")
        run("python", "-W", "error", "-c", blocks_in(example / "README.md"))
    run("mypy", "--strict", *(example / example.name.replace("-", "_") for example in examples))


def test_from_a_name_to_a_served_model(run, wheel, tmp_path):
    run("pip", "install", f"{wheel}[hub]", "torch==2.13.0")
    samples, compressing, *serving = blocks_of(ROOT / "docs" / "hub-tutorial.md")
    run("python", "-c", samples[1])
    assert "A drop-in replacement" in run(*compressing[1].split())
    assert re.search(
        "from sentence-transformers/.* at revision [0-9a-f]{40}", run("oarlock", "inspect", "minilm")
    )

    run("pip", "uninstall", "--yes", "torch", "transformers", "onnx", "onnxruntime")
    printed = run("python", "-c", "".join(code for kind, code, _ in serving if kind == "python"))
    assert printed.startswith("".join(text for *_, text in serving))
    run(*next(code for kind, code, _ in serving if kind == "sh").split())
    lines = [(tmp_path / name).read_text().splitlines() for name in ("sentences.txt", "vectors.jsonl")]
    assert len(lines[0]) == len(lines[1]) > 100


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_from_a_git_url(run):
    url = ROOT.as_uri().replace("file://", "file://localhost")  # older pips want a host
    run("pip", "install", f"oarlock[demo] @ git+{url}")
    assert "Within the budget" in run("oarlock", "demo")
