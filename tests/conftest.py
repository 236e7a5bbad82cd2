import contextlib
import gc
import os
import sys

import pytest

import oarlock
from oarlock._model.jit.batch import Batch

pytest_plugins = ["pytester"]

with contextlib.suppress(ImportError):  # the GPU check runs without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--real-gpu", action="store_true", help="run tests/plugins/cuda on a card, not on a stand-in"
    )


def pytest_collection_finish():
    """Otherwise a tenth of the time goes to looking through the collected tests for cycles."""
    with contextlib.suppress(ImportError):
        from hypothesis import given, strategies

        # Its first run warns if it finds nothing that refers to its generator, and frozen objects are hidden.
        given(strategies.none())(lambda _: None)()
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True, scope="session")
def _cached_bytecode(tmp_path_factory):
    """Where bytecode is turned off, each of the tests' many processes would compile all the source."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.dont_write_bytecode:
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _cached_kernels(tmp_path_factory):
    """One folder for the run, which xdist's workers share."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "OARLOCK_CACHE_DIR", str(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder)
        )
        yield


@pytest.fixture(autouse=True)
def _isolated(oarlock_plugins, monkeypatch):
    monkeypatch.setenv("OARLOCK_ALWAYS_SPARSE", "1")  # so that small layers test the sparse kernels
    monkeypatch.setattr(Batch, "small", -1)  # and so that reruns defer small ops
    oarlock.seed(0)


@pytest.fixture(params=["numpy", "native"])
def engine(request, oarlock_plugins):
    """Runs a test once with plans on NumPy's kernels, and once with them compiled."""
    if request.param == "numpy":
        oarlock_plugins.unregister(name="native")
    return request.param
