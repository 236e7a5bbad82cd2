"""A product's operands, however they are stored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from oarlock_native._commands import run_once
from oarlock_native._memory import aligned_bytes

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    from numpy.typing import NDArray

    from oarlock.extension import Storage
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering


class Offsets(NamedTuple):
    """A left operand that is read at `rows[row] + levels[level]`. Levels are neighbours in runs of `run`."""

    rows: NDArray[np.int64]
    levels: NDArray[np.int64]
    run: int


class Constant(NamedTuple):
    """A right operand that the plan never changes, with its axes in `order`. It is packed only once."""

    storage: Storage
    order: tuple[int, ...]

    def packed(self, lowering: Lowering, form: Hashable, size: int, pack: Callable[..., Launch]) -> object:
        if lowering.is_trial:
            return lowering.temporary(size)

        def build() -> NDArray[Any]:
            packed = aligned_bytes(size)
            run_once(pack(source=np.transpose(self.storage.array, self.order), packed=packed))
            return packed

        return self.storage.derived((lowering.target, self.order, form), build)


@attrs.frozen(kw_only=True)
class Product:
    """`result[rows, columns] = left[rows, depth] @ right[depth, columns] + bias`, for each of `stacks`."""

    left: Hashable
    right: Hashable | Constant
    result: Hashable
    rows: int
    depth: int
    columns: int
    bias: Hashable | None = None
    epilogue: Launch | None = None
    flip_left: bool = False
    flip_right: bool = False
    offsets: Offsets | None = None
    stacks: int = 1
    left_step: int = 0  # from one stack's left operand to the next

    def arguments(self) -> dict[str, Any]:
        """What every product kernel takes. Without a bias, any buffer will do, as none of it is read."""
        names = ("left", "result", "rows", "depth", "columns", "epilogue", "stacks", "left_step")
        arguments = {name: getattr(self, name) for name in names}
        if self.offsets:
            arguments |= {"row_offsets": self.offsets.rows, "level_offsets": self.offsets.levels}
        return arguments | {"bias": self.bias or self.result, "bias_count": self.columns if self.bias else 0}
