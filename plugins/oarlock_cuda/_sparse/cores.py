"""Chooses, for each shape, between sparse tensor cores and cuBLAS: by checking, and then by timing."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

import attrs
import numpy as np

from oarlock_cuda._backend import backend_for
from oarlock_cuda._fallback import CheckFailed, Fallback
from oarlock_cuda._libraries.cusparselt import CusparseLt
from oarlock_cuda._sparse.product import SparseProduct, compress
from oarlock_cuda._sparse.trial import Trial

if TYPE_CHECKING:
    from collections.abc import Hashable

    from oarlock.extension import Storage
    from oarlock_cuda._card import Card
    from oarlock_cuda._compiler import CudaCompiler
    from oarlock_cuda._planning.products import Gemm
    from oarlock_hookspecs import Array

_SHAPES_KEPT = 512


def is_two_of_four(card: Card, storage: Storage, axis: int) -> bool:
    """The values decide, on the card. Patterns such as 1:4 and 1:2 are 2:4 as well."""

    def holds() -> bool:
        with card:
            plain, inputs = backend_for(card).kernels, storage.array.shape[axis]
            used = plain["cast"](storage.array, dtype=np.dtype("bool")).swapaxes(0, axis)
            if inputs < 4 or not used.size:
                return False
            groups = used[: inputs // 4 * 4].reshape(inputs // 4, 4, -1).sum(1)
            return 0 < int(groups.max()) <= 2 and int(used[inputs // 4 * 4 :].sum(0).max()) <= 2

    return storage.derived(("cuda 2:4", axis), holds)


class SparseCores:
    """To be called under the card's lock."""

    def __init__(self, compiler: CudaCompiler) -> None:
        self._compiler, self._card, self._backend = compiler, compiler.card, backend_for(compiler.card)
        self.fallback = Fallback(f"2:4 weights are multiplied as dense ones on {self._card.name}")
        self._searches = Fallback("some 2:4 products use cuSPARSELt's default kernel, and not its fastest")
        self._winners: dict[Hashable, SparseProduct | None] = {}

    @functools.cached_property
    def _binding(self) -> CusparseLt:
        if (capability := int(self._card.cupy.cuda.Device(self._card.index).compute_capability)) < 80:
            raise CheckFailed(
                f"sparse tensor cores need compute capability 8.0, and it has {capability / 10}"
            )
        return CusparseLt(self._card)

    def faster_product(
        self, gemm: Gemm, storage: Storage, axis: int, replays: bool
    ) -> tuple[SparseProduct, Array] | None:
        """The sparse product and the compressed weight, if the weight is 2:4 and that is faster."""
        if self.fallback.is_taken or not is_two_of_four(self._card, storage, axis):
            return None
        is_forced = bool(os.environ.get("OARLOCK_ALWAYS_SPARSE"))
        key = (
            attrs.evolve(gemm, left=attrs.evolve(gemm.left, offset=gemm.left.offset % 8)),
            replays,
            is_forced,
        )
        if key in self._winners and self._winners[key] is None:
            return None

        def weight() -> Array:
            return self._card.packed(self._backend.kernels["cast"](storage.array, dtype=gemm.dtype))

        try:
            compressed = storage.derived(
                ("cusparselt", axis, gemm.dtype), lambda: compress(self._card, self._binding, weight(), axis)
            )
            if key not in self._winners:
                trial = Trial(self._compiler, key[0], weight(), axis, compressed)
                checked = trial.checked_product(self._binding, self._searches)
                self._winners[key] = checked if is_forced or trial.is_faster(checked, replays) else None
        except Exception as error:
            self.fallback.take(error)
            return None
        winner = self._winners[key]
        if len(self._winners) > _SHAPES_KEPT:
            del self._winners[next(iter(self._winners))]
        return None if winner is None else (winner, compressed)
