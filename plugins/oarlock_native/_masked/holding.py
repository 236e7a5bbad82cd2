"""A variable whose values are in tiles. Its dense array is rebuilt only when somebody asks for it.

All this hangs on the storages, as what is derived from their values. So plans share it, and any edit of a
variable or its mask ends it.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension.devices import offload_variable
from oarlock.extension.sparsity import NMPattern
from oarlock_native._codegen import targets
from oarlock_native._gemm.choice import sparse_layout
from oarlock_native._gemm.tiling import Tiling

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock.extension.devices import Storage

Tilings = tuple[Tiling, Tiling | None]


def tilings_of(
    mask: Storage, pattern: NMPattern | None, orders: tuple[tuple[int, ...], ...]
) -> Tilings | None:
    """In the first of `orders` in which the mask has the weight's pattern, or else 2:4; and transposed."""

    def find() -> Tilings | None:
        values = np.asarray(mask.peek())
        if not values.size or (layout := sparse_layout(pattern or NMPattern(2, 4))) is None:
            return None
        for order in orders:
            if tiling := Tiling.of(values, order, layout, target):
                return tiling, tiling.transposed(values)
        return None

    target = targets.host()
    return mask.derived((target, pattern, orders), find)


class Held:
    def __init__(self, tiling: Tiling, tiles: NDArray[np.float32]) -> None:
        self.tiling, self.tiles = tiling, tiles
        self._spare: NDArray[Any] | None = None
        self._is_dense = True  # whether the variable may have an array

    @classmethod
    def of(cls, variable: Storage, tiling: Tiling) -> Held | None:
        """`None` if it has values outside the mask, as after a `set_value`. The next step masks those."""
        return variable.derived(tiling, functools.partial(cls.gathered_from, variable, tiling))

    @classmethod
    def gathered_from(cls, variable: Storage, tiling: Tiling) -> Held | None:
        values = np.asarray(variable.peek())
        tiles = tiling.gathered(values)
        # This also compiles the way back, before anything depends on it.
        return cls(tiling, tiles) if np.array_equal(tiling.expanded(tiles), values) else None

    def before_run(self, variable: Storage) -> None:
        """If the array has been read since the last run, it may be again. Its memory is kept for that."""
        array = offload_variable(variable, self._restore) if self._is_dense else None
        self._spare, self._is_dense = array if variable.exclusive else None, False

    def after_run(self, variable: Storage, tiles: NDArray[np.float32]) -> None:
        self.tiles = tiles
        if self._is_dense:  # another thread has read it meanwhile
            self.before_run(variable)
        variable.edited()
        variable.derived(self.tiling, lambda: self)

    def _restore(self) -> NDArray[np.float32]:
        spare, self._spare, self._is_dense = self._spare, None, True
        return self.tiling.expanded(self.tiles, spare)
