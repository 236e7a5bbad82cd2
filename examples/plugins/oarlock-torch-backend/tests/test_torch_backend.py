import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import oarlock
from oarlock import static
from oarlock.extension import find_op
from oarlock.nn import functional as F
from oarlock_numpy import array_kernels
from oarlock_pytest.suites import BackendSuite
from oarlock_torch_backend import TorchBackend

pytestmark = pytest.mark.usefixtures("oarlock_plugins")


class TestConformance(BackendSuite):
    device = "torch"


def test_torch_is_imported_only_when_the_device_is_used() -> None:
    program = """
import sys, oarlock
oarlock.ones([2]).sum().item()
assert "torch" in oarlock.device.get_available_device()
assert "torch" not in sys.modules
oarlock.ones([2]).to("torch")
assert "torch" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_without_torch_the_device_says_what_is_missing(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "torch" not in oarlock.device.get_available_device()
    with pytest.raises(RuntimeError, match="pip install torch"):
        oarlock.set_device("torch")


def test_every_op_of_the_cpu_has_a_kernel_or_a_decomposition() -> None:
    ours, reference = set(TorchBackend().kernels), set(array_kernels(np))
    assert all(map(find_op, ours))  # oarlock would pass over a misspelt name
    optional = {"assign_rows"}  # without it, oarlock uses "scatter"
    assert [name for name in reference - ours - optional if find_op(name).decomposition is None] == []


@pytest.mark.parametrize(
    "feed",
    [np.arange(4.0)[::-1], np.arange(1.0)[::-1], np.broadcast_to(2.0, [4]), np.ones(4, "i1,f8")["f1"]],
    ids=["reversed", "reversed and of one element", "read-only", "unaligned"],
)
def test_a_feed_that_torch_cannot_share(feed: NDArray[Any]) -> None:
    with static.program_guard(program := static.Program()):
        doubled = static.data("x", [None], "float64") * 2
    (result,) = static.Executor("torch").run(program, {"x": feed}, [doubled])
    np.testing.assert_array_equal(result, feed * 2)


def _counting(*shape: int, dtype: str = "float32") -> oarlock.Tensor:
    return oarlock.to_tensor(np.arange(np.prod(shape)).reshape(shape), dtype)


def _added_up_in_bfloat16() -> oarlock.Tensor:
    total, ones = oarlock.zeros([1, 2], "bfloat16"), oarlock.ones([512, 2], "bfloat16")
    return oarlock.index_add(total, oarlock.zeros([512], "int64"), 0, ones)


def _gradient_with_uneven_padding() -> oarlock.Tensor:
    x = _counting(1, 2, 4, 5)
    x.stop_gradient = False
    result = F.conv2d(x, _counting(1, 2, 2, 2), stride=2, padding=[0, 1, 2, 0])
    result.square().sum().backward()
    assert x.grad is not None
    return x.grad


WHERE_TORCH_DIFFERS: dict[str, Callable[[], oarlock.Tensor]] = {
    "a fill value that overflows": lambda: oarlock.full([2], -1e9, "float16"),
    "uint8 positions, which are no mask": lambda: _counting(300)[oarlock.to_tensor([255, 0], "uint8")],
    "the argmax of bools": lambda: (_counting(4) > 1).argmax(),
    "a product of bools": lambda: _counting(2, 2, dtype="bool") @ _counting(2, 2, dtype="bool"),
    "a running product of bools": lambda: (_counting(4) != 2).cumprod(),
    "many updates in bfloat16": _added_up_in_bfloat16,
    "uneven padding": _gradient_with_uneven_padding,
    "the high bits of a seed": lambda: oarlock.randn([4]),
}


@pytest.mark.parametrize("case", WHERE_TORCH_DIFFERS)
def test_results_are_those_of_the_cpu(case: str) -> None:
    def on(device: str) -> NDArray[Any]:
        oarlock.set_device(device)
        oarlock.seed(7)
        return WHERE_TORCH_DIFFERS[case]().numpy()

    np.testing.assert_array_equal(on("torch"), on("cpu"), strict=True)


def test_a_negative_power_of_an_integer_is_an_error() -> None:
    with pytest.raises(ValueError, match="negative power"):
        oarlock.to_tensor([2], place="torch") ** -1
