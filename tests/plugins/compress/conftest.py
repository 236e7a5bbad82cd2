import math

import pytest

COSTS = {"float32": 1, "int8": 0.25, "2:4-int8": 0.2, "paired-int8": 0.15}


@pytest.fixture(autouse=True)
def _without_waiting(monkeypatch, request):
    monkeypatch.setattr("oarlock_compress._timing.SECONDS", 0)
    monkeypatch.setattr("oarlock_compress._search.recovery._FEWEST_STEPS", 150)
    monkeypatch.setattr("oarlock_compress._search.recovery._MOST_EPOCHS", 4)
    monkeypatch.setattr("oarlock_compress._search.search._PROBED_BATCHES", (3, 8))
    if "onnxruntime" not in request.node.name:
        monkeypatch.setattr("oarlock_compress._peers.is_installed", lambda: False)


@pytest.fixture
def modelled_times(monkeypatch):
    """A layer's time follows from its size and its recipe, so that no result rests on a clock."""
    costs = dict(COSTS)

    def measure_times(layers, fits, groups):
        times = {
            matrix: {name: math.prod(matrix.shape) * costs.get(name, 0.1) for name in ("float32", *own)}
            for matrix, own in fits.items()
        }
        return times, sum(own["float32"] for own in times.values())

    monkeypatch.setattr("oarlock_compress._search.search.measure_times", measure_times)
    monkeypatch.setattr("oarlock_compress._timing.speedup", lambda *_: 1 / costs["int8"])
    return costs
