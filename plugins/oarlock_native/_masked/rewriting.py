"""A segment's nodes, with some masked variables in tiles.

It goes backwards from what is needed. An assignment to such a variable needs its source in tiles alone, and
so do the elementwise ops before it, back to the gradient. If anything else reads one of those values, as a
fetch or a norm does, that stays dense, and its tiles are gathered from it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from oarlock.extension.ops import Spec, find_op
from oarlock_native._gemm.choice import pays_in_training
from oarlock_native._masked.finding import FLOATS, is_weight_gradient, origins, weight_order
from oarlock_native._steps.loops import LoopStep
from oarlock_native._steps.tiled_ops import EXPAND, GATHER, with_tiled_result, with_tiled_weight

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.devices import Segment
    from oarlock.extension.ops import Op, Shape
    from oarlock.extension.programs import Node, Value
    from oarlock_native._gemm.tiling import Tiling
    from oarlock_native._masked.finding import Masked

_FLOAT32 = np.dtype("float32")
_CHANNELS_AT_ONCE = 8  # the kept gradient of a convolution transposes its windows in runs of at least these


class Tiled(NamedTuple):
    """Masked variables, with the tiles of their mask and, if that is 2-D, of its transpose."""

    masked: Masked
    tiling: Tiling
    transposed: Tiling | None


class NeedsPrunedValues(Exception):
    """Something reads a variable before its mask has been applied."""

    def __init__(self, masked: Masked) -> None:
        self.masked = masked


def _result(model: Value, shape: Shape, dtype: Any, suffix: str = "'") -> Value:
    return attrs.evolve(model, name=model.name + suffix, spec=Spec(shape, dtype), kind="result")


class Rewriter:
    """
    Attributes:
        twins: For each masked variable, and each mask, the variable that has its tiles.
    """

    def __init__(self, segment: Segment, chosen: Sequence[Tiled]) -> None:
        self._held = {variable: one for one in chosen for variable in one.masked.variables}
        self._origins = origins(segment.nodes)
        self._computed = {value for node in segment.nodes for value in node.outputs}
        self.twins = {
            value: attrs.evolve(
                _result(value, one.tiling.kept.shape, value.spec.dtype, ".kept"), kind="state"
            )
            for one in chosen
            for value in (one.masked.mask, *one.masked.variables)
        }
        self._tiling_of = {
            value: one.tiling for one in chosen for value in (one.masked.mask, *one.masked.variables)
        }
        self._dense = set(segment.outputs)  # the values that later nodes read as they are
        self._wanted: dict[Value, dict[Tiling, Value]] = {}  # and those that they read in tiles
        parts = []
        for node in reversed(segment.nodes):
            self._node, self._emitted = node, list["Node"]()
            self._rewrite(node)
            parts.append(self._emitted)
        self.nodes = [node for part in reversed(parts) for node in part]

    def _rewrite(self, node: Node) -> None:
        if node.assigned and (held := self._held.get(node.assigned)):
            inputs = tuple(self._tiles(value, held.tiling) for value in node.inputs)
            self._emitted.append(attrs.evolve(node, inputs=inputs))
            return
        wanted = [(value, *pair) for value in node.outputs for pair in self._wanted.pop(value, {}).items()]
        is_dense = bool(node.assigned) or not self._dense.isdisjoint(node.outputs)
        if not is_dense and all(self._can_tile(node, tiling) for _, tiling, _ in wanted):
            for _, tiling, tiles in wanted:
                self._compute_tiles(node, tiling, tiles)
            return
        if not self._multiply_tiles(node):
            inputs = tuple(map(self._as_dense, node.inputs))
            self._emitted.append(node if inputs == node.inputs else attrs.evolve(node, inputs=inputs))
        for value, tiling, tiles in wanted:
            if value in self._origins:  # a cast of a weight is quicker to repeat
                self._compute_tiles(node, tiling, tiles)
            else:
                self._gather(value, tiling, tiles)

    @staticmethod
    def _can_tile(node: Node, tiling: Tiling) -> bool:
        if is_weight_gradient(node):
            has_runs = len(tiling.shape) == 2 or tiling.shape[1] % _CHANNELS_AT_ONCE == 0
            return has_runs and node.outputs[0].spec.shape == tiling.shape
        dtypes = {value.spec.dtype.name for value in node.inputs if value.spec.shape}
        return LoopStep.supports(node) and dtypes <= {*FLOATS, "bool"}

    def _compute_tiles(self, node: Node, tiling: Tiling, tiles: Value) -> None:
        if is_weight_gradient(node):
            inputs = [self._as_dense(value) for value in node.inputs]
            self._emit_in_float32(
                with_tiled_result(node.op.name), inputs, tiles, **node.attributes, tiling=tiling
            )
            return
        inputs = [
            self._tiles(value, tiling) if value.spec.shape else self._as_dense(value) for value in node.inputs
        ]
        if any(value.spec.shape for value in inputs) and node.op.name != "broadcast_to":
            self._emit(node.op, inputs, tiles, **node.attributes)
            return
        if node.op.name != "broadcast_to":
            inputs = [self._emit(node.op, inputs, _result(tiles, (), tiles.spec.dtype), **node.attributes)]
        self._emit(find_op("broadcast_to"), inputs, tiles, shape=tiles.spec.shape)

    def _multiply_tiles(self, node: Node) -> bool:
        """Emit a product with its weight in tiles, if the mask has its pattern along the summed axis."""
        if (order := weight_order(node)) is None:
            return False
        x, weight, *others = node.inputs
        held = self._held.get(self._origins.get(weight, weight))
        if held is None or (node, weight) not in held.masked.exact:
            return False
        used = next((one for one in (held.tiling, held.transposed) if one and one.order == order), None)
        if used is None or not pays_in_training(used.K, used.N):
            return False
        inputs = [self._as_dense(x), self._tiles(weight, held.tiling), *map(self._as_dense, others)]
        options = {**node.attributes, "tiling": held.tiling, "used": used}
        self._emit_in_float32(with_tiled_weight(node.op.name), inputs, node.outputs[0], **options)
        return True

    def _as_dense(self, value: Value) -> Value:
        if (held := self._held.get(value)) is None:
            self._dense.add(value)
            return value
        if (self._node, value) not in held.masked.exact:
            raise NeedsPrunedValues(held.masked)
        return self._emit(EXPAND, [self.twins[value]], _result(value, *value.spec), tiling=held.tiling)

    def _tiles(self, value: Value, tiling: Tiling) -> Value:
        if self._tiling_of.get(value) is tiling:
            return self.twins[value]
        tiles = _result(value, tiling.kept.shape, value.spec.dtype, ".kept")
        if value in self._computed:
            return self._wanted.setdefault(value, {}).setdefault(tiling, tiles)
        return self._gather(self._as_dense(value), tiling, tiles)

    def _gather(self, value: Value, tiling: Tiling, tiles: Value) -> Value:
        shape = (1,) * (len(tiling.shape) - len(value.spec.shape)) + value.spec.shape
        one_line = tuple(size if axis == tiling.order[-1] else 1 for axis, size in enumerate(tiling.shape))
        if value.spec.shape != tiling.shape and shape != one_line:
            whole = _result(value, tiling.shape, value.spec.dtype)
            value = self._emit(find_op("broadcast_to"), [value], whole, shape=tiling.shape)
        return self._emit_in_float32(GATHER, [value], tiles, tiling=tiling)

    def _emit_in_float32(self, op: Op, inputs: Sequence[Value], result: Value, **attributes: Any) -> Value:
        """The kernels on tiles have no other type. The casts fuse into the loops on either side."""
        cast = find_op("cast")
        inputs = [
            value
            if value.spec.dtype == _FLOAT32
            else self._emit(cast, [value], _result(value, value.spec.shape, _FLOAT32), dtype=_FLOAT32)
            for value in inputs
        ]
        if result.spec.dtype == _FLOAT32:
            return self._emit(op, inputs, result, **attributes)
        wide = self._emit(op, inputs, _result(result, result.spec.shape, _FLOAT32), **attributes)
        return self._emit(cast, [wide], result, dtype=result.spec.dtype)

    def _emit(self, op: Op, inputs: Sequence[Value], result: Value, /, **attributes: Any) -> Value:
        self._emitted.append(
            attrs.evolve(self._node, op=op, inputs=tuple(inputs), outputs=(result,), attributes=attributes)
        )
        return result
