"""Discovery, faults and `oarlock plugins`."""

import importlib
import types

import pluggy
import pytest
from click.testing import CliRunner

import oarlock
from helpers import python
from oarlock import hookimpl
from oarlock._cli import main
from oarlock.extension.plugins import isolated, list_plugins

WORKING = "import oarlock\n@oarlock.hookimpl\ndef oarlock_gradient(grad):\n    return grad * 2\n"
REGISTERS_AND_FAILS = """
import types
oarlock.get_plugin_manager().register(types.SimpleNamespace(oarlock_gradient=oarlock_gradient))
oarlock.jit.register_save_pre_hook(lambda *_: 1 / 0)
oarlock.autograd.register_backward_final_hook(lambda: 1 / 0)
raise OSError("halfway")
"""
USES_OARLOCK = f"""
from oarlock.startup import StartupBase
import oarlock
ONE = oarlock.ones([1]).item()
{WORKING}"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a stranger's distribution on the path."""

    def install(distribution, name, source):
        module = f"{distribution}_{tmp_path.name}"
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{distribution}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[oarlock]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        return module

    return install


def gradient_of_identity():
    x = oarlock.to_tensor(1.0, stop_gradient=False)
    x.backward()
    return x.grad.item()


def test_importing_oarlock_loads_no_plugin():
    code = """
        import sys, oarlock
        def loaded():
            roots = {name.partition(".")[0] for name in sys.modules}
            return sorted(roots & {"oarlock_asp", "oarlock_native", "oarlock_numpy", "llvmlite", "rich"})
        print(loaded())
        oarlock.ones([1])
        print(loaded())
    """
    assert python(code).stdout.splitlines() == ["[]", "['oarlock_asp', 'oarlock_native', 'oarlock_numpy']"]


def test_a_strangers_plugin_loads_like_ours_in_order_of_name(install):
    install("stranger", "doubler", WORKING)
    with isolated():
        assert gradient_of_identity() == 2
        names = " ".join(record.name for record in list_plugins())
        assert names == "amp asp compress cuda doubler hub mpi native numpy onnx quant runner startup"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "not_installed"),
        (WORKING + "@oarlock.hookimpl\ndef oarlock_reduse(): pass", "did you mean oarlock_reduce"),
        (WORKING + "@oarlock.hookimpl\ndef oarlock_reduce(colour): pass", "colour"),
        (WORKING + "def oarlock_reduce(): pass", "mark oarlock_reduce"),
        (WORKING + "def oarlock_reduse(): pass", "mark oarlock_reduse .* as oarlock_reduce"),
        (WORKING + "@oarlock.hookimpl\ndef oarlock_reduce(tensor=None): pass", "never get tensor"),
        (WORKING + "@oarlock.hookimpl\ndef oarlock_reduce(**all): pass", r"no argument \*\*all"),
        (WORKING + "@oarlock.hookimpl\nasync def oarlock_reduce(): pass", "is async"),
        (WORKING + "@oarlock.hookimpl\ndef oarlock_reduce(): yield", "would never run"),
        ("import oarlock\nclass Hooks:\n @oarlock.hookimpl\n def oarlock_reduce(self): pass", "class Hooks"),
        (WORKING + "def (", "SyntaxError"),
        ("raise SystemExit('bye')", "bye"),
        (WORKING + REGISTERS_AND_FAILS, "halfway"),
    ],
)
def test_a_broken_plugin_warns_once_and_the_rest_load(source, cause, install, monkeypatch, tmp_path):
    install("stranger", "broken", source)
    with isolated():
        with pytest.warns(RuntimeWarning, match=f"(?s)'broken' of stranger 1.2.*{cause}") as warned:
            assert gradient_of_identity() == gradient_of_identity() == 1
        assert len(warned) == 1
        oarlock.jit.save(oarlock.nn.Tanh(), tmp_path / "model", [oarlock.ones([1])])
        states = [record.state for record in list_plugins() if record.name != "cuda"]  # which needs a card
    assert states == ["active"] * 2 + ["failed"] + ["active"] * 9
    monkeypatch.setenv("OARLOCK_STRICT", "1")
    with isolated(), pytest.raises(RuntimeError, match="stranger"):
        oarlock.ones([1])


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_plugin_may_use_oarlock_and_later_plugins_while_it_is_imported(install, imported_first):
    module = install("stranger", "early", USES_OARLOCK)
    with isolated():
        if imported_first:
            importlib.import_module(module)
        assert gradient_of_identity() == 2
        names = [name for name, _ in oarlock.get_plugin_manager().list_name_plugin()]
        assert names == sorted(names) == [record.name for record in list_plugins()]


def test_a_plugin_is_not_blamed_for_one_that_loads_during_its_import(install, monkeypatch):
    install("innocent", "early", USES_OARLOCK)
    install("culprit", "late", "import not_installed")
    monkeypatch.setenv("OARLOCK_STRICT", "1")
    with isolated():
        result = CliRunner().invoke(main, ["plugins"])
    assert result.output.startswith("Error: the oarlock plugin 'late' of culprit")
    assert "innocent" not in result.output


def test_a_stranger_cannot_displace_a_shipped_plugin(install):
    install("aardvark", "numpy", WORKING)
    with isolated(), pytest.warns(RuntimeWarning, match="of aardvark.*oarlock already provides"):
        assert gradient_of_identity() == 1


def test_the_listing_survives_a_plugin_that_cannot_tell_if_it_is_available(oarlock_plugins):
    oarlock_plugins.register(types.SimpleNamespace(oarlock_unavailable=hookimpl(lambda: 1 / 0)), "odd")
    assert (
        "odd is unavailable: its oarlock_unavailable raised Zero"
        in CliRunner().invoke(main, ["plugins"]).output
    )


def test_a_method_without_self_is_refused(oarlock_plugins):
    class Plugin:
        @hookimpl
        def oarlock_gradient(grad):
            pass

    with pytest.raises(pluggy.PluginValidationError, match="lacks self"):
        oarlock_plugins.register(Plugin())


def test_a_misspelt_kernel_and_a_misplaced_namespace_warn(oarlock_plugins):
    oarlock_plugins.register(
        types.SimpleNamespace(
            oarlock_kernels=hookimpl(lambda: {"mutliply": max}),
            oarlock_namespaces=hookimpl(lambda: {"oarlock.nn.mine": "json"}),
        )
    )
    with pytest.warns(RuntimeWarning, match="call it 'multiply'"):
        oarlock.ones([1])
    with pytest.warns(RuntimeWarning, match="cannot mount json as 'oarlock.nn.mine'"):
        assert not hasattr(oarlock.incubate, "mine")


def test_a_class_is_refused_in_place_of_its_object(oarlock_plugins):
    class Plugin:
        @hookimpl
        def oarlock_reduce(self):
            pass

    with pytest.raises(pluggy.PluginValidationError, match=r"as in Plugin\(\)"):
        oarlock_plugins.register(Plugin)


def test_a_clash_names_both_distributions_and_the_listing_still_works(install):
    source = (
        "import click, oarlock\n@oarlock.hookimpl\ndef oarlock_commands():\n    return [click.Command('x')]"
    )
    install("first", "one", source)
    install("second", "two", source)
    with isolated():
        assert (
            "'one' of first 1.2 and plugin 'two' of second 1.2 both" in CliRunner().invoke(main, ["x"]).output
        )
        assert CliRunner().invoke(main, ["plugins"]).exit_code == 0


@pytest.mark.parametrize("hook", ["oarlock_fleets", "oarlock_commands"])
def test_none_offers_nothing(hook, oarlock_plugins):
    before = oarlock.extension.offers(hook)
    oarlock_plugins.register(types.SimpleNamespace(**{hook: hookimpl(lambda: None)}))
    assert oarlock.extension.offers(hook) == before


def test_a_wrong_answer_names_its_plugin(install):
    install("stranger", "odd", "import oarlock\n@oarlock.hookimpl\ndef oarlock_fleets():\n    return [dict]")
    with isolated(), pytest.raises(TypeError, match=r"(?s)must return a dict.*plugin 'odd' of stranger"):
        oarlock.extension.offers("oarlock_fleets")


@pytest.mark.parametrize("plugin", ["asp", "compress"])
def test_a_missing_command_names_the_disabled_plugin(plugin, monkeypatch):
    monkeypatch.setenv("OARLOCK_DISABLE", plugin)
    with isolated():
        assert f"{plugin} is disabled" in CliRunner().invoke(main, ["prune"]).output


def test_two_plugins_of_one_name_are_both_named(install):
    install("first", "twin", WORKING)
    install("second", "twin", WORKING)
    with isolated(), pytest.warns(RuntimeWarning, match="of second.*first already provides"):
        assert gradient_of_identity() == 2


def test_a_disabled_plugin_is_not_even_imported(install, monkeypatch):
    install("stranger", "broken", "raise SystemExit")
    monkeypatch.setenv("OARLOCK_DISABLE", "broken, asp")
    with isolated():
        assert gradient_of_identity() == 1
        with pytest.raises(AttributeError, match="asp is disabled"):
            oarlock.incubate.__getattr__("asp")
    monkeypatch.setenv("OARLOCK_DISABLE", "broken,nativ")
    with isolated(), pytest.warns(RuntimeWarning, match="'nativ'"):
        oarlock.get_plugin_manager()


@pytest.mark.parametrize(
    "make", [lambda: oarlock.to_tensor(1), lambda: oarlock.ones([1]), lambda: oarlock.nn.Linear(1, 1)]
)
def test_core_computes_nothing_itself(make, monkeypatch):
    monkeypatch.setenv("OARLOCK_DISABLE", "numpy")
    with isolated(), pytest.raises(RuntimeError, match=r"no backend is registered.*numpy is disabled"):
        make()


@pytest.mark.filterwarnings("default:the oarlock plugin")
def test_the_plugins_command(install, monkeypatch):
    install("stranger", "broken", "raise ValueError('[bold]as typed[/oops]')")
    monkeypatch.setenv("OARLOCK_DISABLE", "native")
    with isolated():
        output = CliRunner().invoke(main, ["plugins"], catch_exceptions=False).output
    rows = [line.split() for line in output.splitlines()]
    assert ["numpy", "oarlock", oarlock.__version__, "active", "oarlock_backends"] in rows
    assert ["broken", "stranger", "1.2", "failed"] in rows
    assert "native is disabled: named in OARLOCK_DISABLE" in output
    assert output.count("Warning: the oarlock plugin 'broken'") == 1
    assert "[bold]as typed[/oops]" in output


def test_use_plugin_lasts_for_its_block():
    class Triple:
        @hookimpl
        def oarlock_gradient(self, grad):
            return grad * 3

    with oarlock.use_plugin(Triple()):
        assert gradient_of_identity() == 3
    assert gradient_of_identity() == 1


def test_a_gradient_wrapper_is_refused(oarlock_plugins):
    class Wrapper:
        @hookimpl(wrapper=True)
        def oarlock_gradient(self):
            return (yield)

    with pytest.raises(pluggy.PluginValidationError, match="cannot be a wrapper"):
        oarlock_plugins.register(Wrapper())
    assert gradient_of_identity() == 1


def test_mounted_modules_import_in_every_way():
    code = """
        import oarlock.incubate.asp
        from oarlock.static.sparsity import prune_model
        from oarlock.static import sparsity
        print(prune_model is sparsity.prune_model is oarlock.incubate.asp.prune_model)
        import oarlock.nothing
    """
    result = python(code, check=False)
    assert result.stdout == "True\n"
    assert "No module named 'oarlock.nothing'" in result.stderr
