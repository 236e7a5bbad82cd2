"""Generated code stays inside its buffers: each has memory beside it that may not be touched."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from every_kernel import use_every_kernel
from helpers import assert_close
from oarlock.extension.programs import resolve
from oarlock_native import _frame
from oarlock_native._gemm import tiling, weights
from oarlock_native._lowering.formulas import value_of
from oarlock_native._lowering.steps import Temporary


def guarded(array, at_end):
    """A copy that ends, or starts, at a forbidden page."""
    page, usable = mmap.PAGESIZE, -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), "uint8")
    for offset in (0, page + usable):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    start = page + (usable - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_kernels_stay_inside_their_buffers(at_end, monkeypatch):
    kept = []

    def junk(shape, dtype="uint8"):
        """All bits set, which is NaN, so that reading what was never written shows too."""
        kept.append(array := guarded(np.empty(shape, dtype), at_end))
        array.reshape(-1).view("uint8")[:] = 255
        return array

    class GuardedNumpy:
        empty = staticmethod(junk)

        def __getattr__(self, name):
            return getattr(np, name)

    def give_each_buffer_its_own_memory(frame, start):
        return [
            junk(value_of(one.size, frame._values)).ctypes.data
            if isinstance(one, Temporary)
            else junk(resolve(one.spec.shape, frame._sizes), one.spec.dtype).ctypes.data
            for one in frame.lowered.arena
        ]

    monkeypatch.setattr(_frame, "np", GuardedNumpy())
    monkeypatch.setattr(_frame.Frame, "_arena_addresses", give_each_buffer_its_own_memory)
    for module in (weights, tiling):
        monkeypatch.setattr(module, "aligned_bytes", junk)
    for actual, expected in use_every_kernel(lambda array: guarded(array, at_end), (1, 3, 7, 13, 67, 1100)):
        assert_close(actual, expected)
