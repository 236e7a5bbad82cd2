"""A card as one of oarlock's devices."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_cuda._finding import card_named
from oarlock_cuda._plain import is_bfloat16, plain_kernels

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_cuda._card import Card
    from oarlock_hookspecs import Array, Kernel

_NUMBERS_KEPT = 1024


class CupyBackend:
    name = "cupy"

    def __init__(self, card: Card) -> None:
        self._card, self.device, self.synchronize = card, card.name, card.synchronize
        self.kernels = {name: self._on_card(kernel) for name, kernel in plain_kernels(card).items()}
        # Every `x * 2` makes a number, and nothing writes to an array that it did not make itself.
        # It goes up as a vector, since CuPy takes a lone -0.0 for zero.
        self._number = functools.lru_cache(_NUMBERS_KEPT)(
            lambda data, dtype: self._upload(np.frombuffer(data, dtype)).reshape(())
        )

    @property
    def aliases(self) -> list[str]:
        default = ["gpu", "cuda"] if card_named("gpu") is self._card else []
        return [f"cuda:{self._card.index}", *default]

    def _on_card(self, kernel: Kernel) -> Kernel:
        def call(*arrays: Array, **attributes: Any) -> Any:
            with self._card:
                return kernel(*arrays, **attributes)

        return call

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return self._upload(array) if array.ndim else self._number(array.tobytes(), array.dtype)

    def _upload(self, array: NDArray[Any]) -> Array:
        with self._card as card:
            if is_bfloat16(array.dtype):
                return card.cupy.array(array.view("int16"), order="C").view(array.dtype)
            return card.cupy.array(array, order="C")

    def to_numpy(self, array: Array) -> NDArray[Any]:
        with self._card:
            bits = (array.view("int16") if is_bfloat16(array.dtype) else array).get()
        values: NDArray[Any] = bits.view(array.dtype)
        return values


backend_for = functools.cache(CupyBackend)
