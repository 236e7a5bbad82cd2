"""The bfloat16 GEMM for AMX, with its tile instructions emulated in AVX-512."""

import pytest
import test_mixed_precision as cases

from every_kernel import use_every_kernel
from helpers import assert_close
from oarlock_native._codegen import loading, targets
from oarlock_native._codegen.expressions import F32, I8, Expr, Pointer
from oarlock_native._codegen.targets import Target
from oarlock_native._kernels import amx
from oarlock_native._kernels.pairs import dot
from oarlock_native._runtime import pool

pytestmark = pytest.mark.slow


def in_vectors(f, name, *operands):
    """The instructions as Intel's manual defines them, on tiles that lie on the stack."""
    if name == "ldtilecfg":
        f.tiles = f.stack_memory(8 * 256)
        with f.loop(0, 8 * 256, 16) as index:
            (f.tiles + index).store(f.vector(float("nan")))
    if name in ("ldtilecfg", "tilerelease"):
        return
    with f.loop(0, 16) as row:
        line = f.tiles + (row * 16 + operands[0] * 256)
        if name == "tilezero":
            line.store(f.vector(0))
        elif name == "tdpbf16ps":
            a, b = (f.tiles + tile * 256 for tile in operands[1:])
            with f.loop(0, 16) as k:
                word = (a + (row * 16 + k)).load().splat(16)
                line.store(dot(f.target, word, (b + k * 16).load(16), line.load(16)))
        else:
            memory = (Pointer(f.code, operands[1], I8) + row * Expr(f.code, operands[2])).of(F32)
            source, result = {"tileloadd64": (memory, line), "tilestored64": (line, memory)}[name]
            result.store(source.load(16))


@pytest.fixture
def emulated(monkeypatch):
    if "avx512-bf16" not in targets.processor().instruction_sets:
        pytest.skip("needs AVX-512 BF16")
    pool.get_pool()
    found = targets.processor().limited_to("avx512-bf16")
    target = Target(found.triple, found.cpu, f"{found.features},+amx-bf16")  # no real one, so cached apart
    monkeypatch.setattr(targets, "host", lambda: target)
    monkeypatch.setattr(amx, "do", in_vectors)
    loaded, load = set(), loading.load
    monkeypatch.setattr(loading, "load", lambda name, *rest: loaded.add(name) or load(name, *rest))
    yield
    assert "amx_gemm" in loaded


def test_products_and_convolutions(emulated):
    for first in (False, True):
        for second in (False, True):
            cases.test_products_of_any_size(cases.BFLOAT16, first, second)
        cases.test_an_odd_row_does_not_reach_into_the_next(first)
        cases.test_a_weight_is_rounded_as_it_is_packed_and_keeps_its_own_values(cases.BFLOAT16, first, False)
    for convolution in cases.CONVOLUTIONS:
        cases.test_a_convolution_and_its_gradients(cases.BFLOAT16, *convolution)
    cases.test_a_layer_rounds_its_whole_sum_once(cases.BFLOAT16, 1400)
    for actual, expected in use_every_kernel():
        assert_close(actual, expected)
