"""The ops on split tiles. Only scheduling records them, so each can carry its mask's `tiling`.

Their decompositions run when a kernel declines, and so on real values.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension.ops import Op, Spec, find_op

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock_native._gemm.tiling import Tiling


def _dense(tiles: Spec, *, tiling: Tiling) -> Spec:
    return Spec(tiling.shape, tiles.dtype)


def _tiles(dense: Spec, *_: Spec, tiling: Tiling, **options: Any) -> Spec:
    return Spec(tiling.kept.shape, dense.dtype)


def _expanded(tiles: Tensor, *, tiling: Tiling) -> Tensor:
    return oarlock.to_tensor(tiling.expanded(tiles.numpy()))


def _gathered(dense: Tensor, *, tiling: Tiling) -> Tensor:
    return oarlock.to_tensor(tiling.gathered(dense.broadcast_to(tiling.shape).numpy()))


EXPAND = Op("tiled.expand", _dense, decomposition=_expanded)
GATHER = Op("tiled.gather", _tiles, decomposition=_gathered)
"""Its input has the mask's shape, or one number for each output."""


@functools.cache
def with_tiled_weight(name: str) -> Op:
    """That op, with tiles as its second input. `used` is `tiling`, or else its transpose."""
    op = find_op(name)

    def infer(x: Spec, tiles: Spec, *others: Spec, tiling: Tiling, used: Tiling, **options: Any) -> Any:
        return op.infer(x, _dense(tiles, tiling=tiling), *others, **options)

    def dense(
        x: Tensor, tiles: Tensor, *others: Tensor, tiling: Tiling, used: Tiling, **options: Any
    ) -> Tensor:
        return op(x, _expanded(tiles, tiling=tiling), *others, **options)

    return Op(f"tiled.{name}", infer, decomposition=dense)


@functools.cache
def with_tiled_result(name: str) -> Op:
    """That op, computed at the kept positions alone."""

    def dense(*inputs: Tensor, tiling: Tiling, **options: Any) -> Tensor:
        return _gathered(find_op(name)(*inputs, **options), tiling=tiling)

    return Op(f"kept.{name}", _tiles, decomposition=dense)
