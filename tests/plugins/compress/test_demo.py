import re
import sys

from click.testing import CliRunner

from oarlock._cli import main


def test_the_demo_keeps_accuracy_within_its_budget(modelled_times):
    output = CliRunner().invoke(main, ["demo"], catch_exceptions=False).output
    before, after = map(float, re.search(r"accuracy is ([\d.]+)% before and ([\d.]+)%", output).groups())
    assert before > 96
    assert after >= before - 2
    assert "Within the budget of 0.02: small.oarlock" in output
    assert re.search(r"second.weight +1024x1024 +paired-int8 +native paired int8", output)


def test_the_demo_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    result = CliRunner().invoke(main, ["demo"])
    assert (result.exit_code, "oarlock[demo]" in result.output) == (1, True)
