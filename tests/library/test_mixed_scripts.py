"""A script that mixes real Paddle's objects with oarlock's is told so. Here a stand-in plays Paddle."""

import importlib.util
import re
import shutil
import sys
from pathlib import Path

import pytest

import oarlock
from helpers import python
from mixing_cases import MIXED, REFUSED, check_what_still_works, run

STAND_IN = Path(__file__).parents[1] / "data" / "paddle_stand_in.py"


@pytest.fixture
def real(monkeypatch):
    spec = importlib.util.spec_from_file_location("paddle", STAND_IN)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "paddle", module)
    return module


@pytest.mark.parametrize("line", REFUSED)
def test_a_mix_is_refused(line, real):
    with pytest.raises(TypeError, match=MIXED):
        run(line, real)


def test_explicit_conversions_and_plain_datasets_work(real):
    check_what_still_works(real)


def test_other_errors_stay_as_they_are(real):
    with pytest.raises(ValueError, match=r"^cannot multiply"):
        oarlock.nn.Linear(3, 2)(oarlock.ones([1, 4]))


def test_an_uncaught_error_of_paddles_gets_a_note(tmp_path):
    shutil.copy(STAND_IN, tmp_path / "paddle.py")
    code = """
        import sys, oarlock
        oarlock.nn.Linear(3, 2)
        print("paddle" in sys.modules, sys.excepthook is sys.__excepthook__)
        import paddle
        paddle.relu(oarlock.ones([2]))
    """
    result = python(code, check=False, cwd=tmp_path)
    assert result.stdout == "False True\n"
    assert re.search(f"is of the wrong type\n.*{MIXED}", result.stderr)
    assert "oarlock's Tensor was given to real Paddle" in result.stderr
