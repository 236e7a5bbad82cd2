"""The kernels on other processors than this one."""

import importlib
import pkgutil

import pytest
from llvmlite import binding

import oarlock_native._kernels
from every_kernel import use_every_kernel
from helpers import assert_close, python
from oarlock_native._codegen import builder, llvm, loading, targets
from oarlock_native._codegen.targets import INSTRUCTION_SETS, Target
from oarlock_native._masked.holding import Held
from oarlock_native._runtime import pool, scheduler

pytestmark = pytest.mark.slow

HOST = targets.host()


def names_of_all_kernels():
    for found in pkgutil.iter_modules(oarlock_native._kernels.__path__, "oarlock_native._kernels."):
        members = vars(importlib.import_module(found.name))
        yield from (
            name
            for name, member in members.items()
            if hasattr(member, "__wrapped__") and getattr(member, "__globals__", None) is vars(builder)
        )


def test_every_instruction_set_that_this_host_has(instruction_set):
    for actual, expected in use_every_kernel():
        assert_close(actual, expected)


def test_the_logic_for_wide_vectors_and_many_registers(monkeypatch):
    """AVX-512's tile sizes, with its one intrinsic in portable form, split into this host's vectors."""

    class Wide(Target):
        lanes, registers = 16, 32

        def has(self, feature):
            return False

    pool.get_pool()
    monkeypatch.setattr(targets, "host", lambda: Wide(HOST.triple, HOST.cpu, HOST.features))
    for actual, expected in use_every_kernel():
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (
            Target(
                "x86_64-unknown-linux-gnu",
                "cooperlake",
                "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vnni,+avx512bf16",
            ),
            "%zmm",
        ),
        (
            Target(
                "x86_64-unknown-linux-gnu",
                "sapphirerapids",
                "+" + ",+".join(INSTRUCTION_SETS["amx-bf16"].split()),
            ),
            "%zmm",
        ),
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod,+bf16"), "fmla"),
    ],
)
def test_other_targets_compile(target, instruction, monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    assembly, machine = {}, llvm.target_machine(target)

    def assemble(name, options, target, write):
        assembly[name] = machine.emit_assembly(llvm.optimised(write(name), machine))
        return 0

    target = type("NeverRun", (Target,), {})(
        target.triple, target.cpu, target.features
    )  # its own kernel cache
    monkeypatch.setattr(pool.get_pool(), "run", lambda commands, start, stop, *rest: stop)
    monkeypatch.setattr(pool.get_pool(), "threads", 2)
    monkeypatch.setattr(targets, "host", lambda: target)
    monkeypatch.setattr(loading, "load", assemble)
    # No kernel runs here, so a masked weight would fail the check of its tiles, and stay dense.
    monkeypatch.setattr(
        Held, "gathered_from", lambda weight, tiling: Held(tiling, tiling.gathered(weight.peek()))
    )
    list(use_every_kernel(row_counts=(1, 3, 7, 17, 130, 2100)))  # the last, for a gradient summed in parts
    assemble("run", (), target, lambda symbol: scheduler.write_runner(symbol, target))
    assemble("work", (), target, lambda symbol: scheduler.write_worker(symbol, target))
    unused = set() if target.has("amx-bf16") else {"amx_gemm"}
    unused |= {"sparse_pairs_gemm"} if target.is_arm or target.has("amx-bf16") else set()
    unused |= {"kept_gradient_by_picking"} if target.is_arm else set()
    assert assembly.keys() == {"run", "work", *names_of_all_kernels()} - unused
    assert "amx_gemm" in unused or "tdpbf16ps" in assembly["amx_gemm"]
    assert all(instruction in assembly[name] for name in ("dense_gemm", "sparse_gemv", "sparse_gemm"))
    dot = "sdot" if target.is_arm else "tdpbusd" if target.has("amx-int8") else "vpdpbusd"
    assert dot in assembly["int8_gemm"]


def test_an_instruction_set_is_chosen_by_name_or_refused():
    script = "from oarlock_native._codegen import targets; print(targets.host().instruction_sets)"
    least = HOST.instruction_sets[0]
    assert python(script, OARLOCK_ISA=least).stdout.strip() == str([least])
    assert (
        f"has only {targets.processor().instruction_sets}"
        in python(script, check=False, OARLOCK_ISA="mmx").stderr
    )


@pytest.mark.skipif("amx" not in HOST.instruction_sets, reason="needs AMX")
def test_amx_is_left_out_where_linux_refuses_it():
    """A signal stack that is too small for the tiles is one reason."""
    script = """
import ctypes
memory = ctypes.create_string_buffer(8192)
stack = (ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, len(memory))
assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
from oarlock_native._codegen import targets
print(targets.host().instruction_sets[-1])
"""
    assert python(script).stdout.strip() == "avx512-vnni"
