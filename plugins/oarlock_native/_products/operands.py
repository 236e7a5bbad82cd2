"""A product's operands, and where its packed right operand lives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

from oarlock_native._commands import run_once
from oarlock_native._memory import aligned_bytes

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    from numpy.typing import NDArray

    from oarlock.extension import Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering


@attrs.frozen
class Product:
    """`result[rows, columns] = left[rows, depth] @ right[depth, columns] + bias`, for each of `stacks`."""

    left: Value
    right: Value
    bias: Value | None
    result: Value
    rows: int
    depth: int
    columns: int
    flip_right: bool
    stacks: int = 1

    def arguments(self) -> dict[str, Any]:
        """What every product kernel takes. Without a bias, any buffer will do, as none of it is read."""
        bias = {"bias": self.bias or self.result, "bias_count": self.columns if self.bias else 0}
        return {
            "rows": self.rows,
            "depth": self.depth,
            "columns": self.columns,
            "result": self.result,
            **bias,
        }

    def packed_right(
        self, lowering: Lowering, form: Hashable, size: int, pack: Callable[..., Launch]
    ) -> tuple[object, list[Launch]]:
        """The packed right operand, and the launches that fill it. A constant weight is packed only once."""
        if self.right.kind != "state" or self.right in lowering.mutable or len(self.right.spec.shape) > 2:
            temporary = lowering.temporary(size)
            return temporary, [pack(source=self.right, packed=temporary)]
        storage = lowering.state[self.right]

        def build() -> NDArray[Any]:
            packed = aligned_bytes(size)
            run_once(pack(source=storage.array, packed=packed))
            return packed

        return lowering.derived(storage, (form, self.flip_right), build), []
