"""The kernels on other processors than this one."""

import numpy as np
import pytest

import oarlock
from helpers import assert_close, normal, run_as_plan
from oarlock import nn
from oarlock.incubate import asp
from oarlock_native import _machine, _pool, _scheduler
from oarlock_native._machine import Target

HOST = _machine.host()
X86 = {
    "sse2": Target(HOST.triple, "x86-64", "+sse2"),
    "avx2": Target(HOST.triple, "haswell", "+avx,+avx2,+fma"),
    "avx512f": Target(HOST.triple, "skylake-avx512", "+avx,+avx2,+fma,+avx512f"),
}


def use_every_kernel():
    """Pairs of compiled and eager results."""
    sparse, dense = nn.Linear(70, 45), nn.Linear(45, 37)
    asp.prune_model(sparse)

    def everything(x, labels):
        x.stop_gradient = False
        out = dense(oarlock.tanh(sparse(x)))
        nn.functional.cross_entropy(out, labels).backward()
        results = [out, x.grad, dense.weight.grad, dense.bias.grad]
        dense.clear_gradients(False)
        return results

    convolutions = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), pruned := nn.Conv2D(8, 20, 2, stride=2))
    asp.prune_model(pruned)

    def rearranging(images):
        features = convolutions(images)
        return [features @ features.transpose([0, 1, 3, 2]), features.transpose([1, 0, 2, 3])]

    images = normal(2, 3, 11, 40)
    yield from zip(run_as_plan(rearranging, images), rearranging(oarlock.to_tensor(images)), strict=True)
    for rows in (1, 3, 17, 130):
        arrays = normal(rows, 70), np.arange(rows) % 37
        yield from zip(
            run_as_plan(everything, *arrays), everything(*map(oarlock.to_tensor, arrays)), strict=True
        )


@pytest.mark.parametrize("feature", X86)
def test_x86_targets_that_this_host_can_run(feature, monkeypatch):
    if not HOST.has(feature):
        pytest.skip(f"this processor has no {feature}")
    _pool.get_pool()
    monkeypatch.setattr(_machine, "host", lambda: X86[feature])
    for actual, expected in use_every_kernel():
        assert_close(actual, expected)


def test_the_logic_for_wide_vectors_and_many_registers(monkeypatch):
    """AVX-512's tile sizes, with its one intrinsic in portable form, split into this host's vectors."""

    class Wide(Target):
        lanes, registers = 16, 32

        def has(self, feature):
            return False

    _pool.get_pool()
    monkeypatch.setattr(_machine, "host", lambda: Wide(HOST.triple, HOST.cpu, HOST.features))
    for actual, expected in use_every_kernel():
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f"), "%zmm"),
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), "fmla"),
    ],
)
def test_other_targets_compile(target, instruction, monkeypatch):
    assembly, machine = {}, _machine.target_machine(target)

    def assemble(module, function, target):
        assembly[function.rpartition("_")[0]] = machine.emit_assembly(_machine.optimised(module, machine))
        return 0

    target = type("NeverRun", (Target,), {})(
        target.triple, target.cpu, target.features
    )  # its own kernel cache
    monkeypatch.setattr(_pool.get_pool(), "run", lambda commands, start, stop, *rest: stop)
    monkeypatch.setattr(_machine, "host", lambda: target)
    monkeypatch.setattr(_machine, "load", assemble)
    list(use_every_kernel())
    _scheduler.compile_runner(target)
    _scheduler.compile_worker(target)
    assert len(assembly) == 15
    assert all(
        instruction in assembly[name] for name in ("dense_product", "sparse_few_rows", "sparse_many_rows")
    )
