"""The `oarlock_plugins` fixture, in a pytest run of its own."""

import textwrap

from helpers import python

SUITE = """
    import oarlock
    import pytest
    from oarlock import static

    class Breaks:
        @oarlock.hookimpl
        def oarlock_gradient(self):
            raise AssertionError("leaked")

    oarlock.seed(5)
    FIRST_DRAW = oarlock.rand([]).item()
    oarlock.seed(5)
    BEFORE = oarlock.get_plugin_manager(), static.default_main_program(), static.global_scope()

    def test_makes_a_mess(oarlock_plugins):
        assert oarlock_plugins is oarlock.get_plugin_manager() is not BEFORE[0]
        oarlock_plugins.register(Breaks())
        oarlock.jit.register_save_pre_hook(Breaks().oarlock_gradient)
        oarlock.autograd.register_backward_final_hook(Breaks().oarlock_gradient)
        oarlock.incubate.asp.set_excluded_layers(["leaked"])
        oarlock.enable_static()
        oarlock.nn.Linear(4, 4)
        static.Executor().run(static.default_startup_program())
        oarlock_plugins.unregister(name="numpy")

    def test_finds_none(tmp_path):
        assert BEFORE == (oarlock.get_plugin_manager(), static.default_main_program(), static.global_scope())
        assert oarlock.rand([]).item() == FIRST_DRAW
        layer = oarlock.nn.Linear(4, 4)
        layer(oarlock.ones([4])).backward()
        assert list(oarlock.incubate.asp.prune_model(layer)) == ["linear_0.w_0"]
        oarlock.jit.save(layer, tmp_path / "model", [oarlock.ones([1, 4])])
"""


def test_the_fixture_restores_everything(tmp_path):
    (tmp_path / "test_suite.py").write_text(textwrap.dedent(SUITE))
    assert "2 passed" in python("import pytest; raise SystemExit(pytest.main(['-q']))", cwd=tmp_path).stdout


def test_a_run_that_does_not_use_it_never_imports_oarlock():
    assert python("import sys, oarlock_pytest; print('oarlock' in sys.modules)").stdout == "False\n"
