"""The program pass that has a QDQ model's products and convolutions sum integers, and scale the sums."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import oarlock
from oarlock.extension.programs import rewrite_program
from oarlock_quant._integer import BYTES, INTEGER_CONV2D, INTEGER_MATMUL, SATURATE
from oarlock_quant._qdq import BIASED_CONV2D, DEQUANTIZE, GEMM, QUANTIZE, along

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node, Value
    from oarlock.static import Program

_PRODUCTS = ("matmul", "linear", GEMM.name)
_CONVOLUTIONS = ("conv2d", BIASED_CONV2D.name)


class _Source(NamedTuple):
    """A dequantization of 8-bit levels, and the reshapes and transposes after it."""

    node: Node
    moves: tuple[Node, ...]

    @property
    def levels(self) -> Value:
        return self.node.inputs[0]

    @property
    def axis(self) -> int | None:
        """The one that has a scale for each position, if any."""
        is_one = all(math.prod(one.spec.shape) == 1 for one in self.node.inputs[1:])
        return None if is_one else int(self.node.attributes["axis"])


def with_integer_products(program: Program) -> Program | None:
    if any(node.assigned for node in program.nodes):  # levels could change before a later op reads them
        return None
    return rewrite_program(program, _Pass(program).rewrite)


class _Pass:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._makers = {value: node for node in program.nodes for value in node.outputs}

    def rewrite(self, node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
        name, result = node.op.name, None
        if name == "gather" and len(inputs) == 2:
            result = self._look_up(node, inputs[1])
        elif name in (*_PRODUCTS, *_CONVOLUTIONS):
            x, weight = map(self._source, node.inputs[:2])
            if x and weight and x.axis is None and weight.levels.kind == "state":
                form = self._product if name in _PRODUCTS else self._convolution
                result = form(node, x, weight, *inputs[2:])
        elif name == "cast" and node.outputs[0].spec.dtype in BYTES:
            result = self._pooled_levels(node, inputs[0])
        elif "elementwise" in node.op.traits and len(node.outputs) == 1:
            result = self._on_levels(node, inputs)
        return None if result is None else [result]

    def _on_levels(self, node: Node, inputs: list[Tensor]) -> Tensor | None:
        """Each reader dequantizes for itself, so that a residual waits in memory as bytes."""
        sources = [self._source(value) for value in node.inputs]
        own = {
            at: one for at, one in enumerate(sources) if one and not one.moves and one.levels.kind != "state"
        }
        for index, source in own.items():
            inputs[index] = DEQUANTIZE(*self._operands(source), **source.node.attributes)
        return node.op(*inputs, **node.attributes) if own else None

    def _pooled_levels(self, node: Node, pooled: Tensor) -> Tensor | None:
        """Levels are pooled as floats. They come back by an op that compiles, which a plain cast is not."""
        pool, dtype = self._makers.get(node.inputs[0]), node.outputs[0].spec.dtype
        cast = self._makers.get(pool.inputs[0]) if pool and pool.op.name == "max_pool2d" else None
        fits = cast and cast.op.name == "cast" and cast.inputs[0].spec.dtype == dtype
        return SATURATE(pooled, oarlock.zeros([], dtype)) if fits and pooled.dtype == "float32" else None

    def _source(self, value: Value) -> _Source | None:
        moves: tuple[Node, ...] = ()
        while (node := self._makers.get(value)) and node.op.name in ("reshape", "transpose"):
            value, moves = node.inputs[0], (node, *moves)
        is_found = node and node.op.name == DEQUANTIZE.name and node.inputs[0].spec.dtype in BYTES
        return _Source(node, moves) if node and is_found else None

    def _operands(self, source: _Source) -> list[Tensor]:
        return [self._program.var(value.name).detach() for value in source.node.inputs]

    def _moved(self, source: _Source) -> tuple[Tensor, Tensor, Tensor]:
        levels, scale, zero = self._operands(source)
        for move in source.moves:
            levels = move.op(levels, **move.attributes)
        return levels, along(scale, 0, 0), zero

    def _look_up(self, node: Node, ids: Tensor) -> Tensor | None:
        """Only the rows that are read are dequantized."""
        table = self._source(node.inputs[0])
        if table is None or table.moves or table.levels.kind != "state" or node.attributes["axis"]:
            return None
        levels, scales, zeros = self._operands(table)
        rows = node.op(levels, ids, **node.attributes)
        if table.axis != 0:
            return DEQUANTIZE(rows, scales, zeros, axis=table.axis + ids.ndim - 1 if table.axis else 0)
        spread = [along(one, levels.ndim, 0) for one in (scales, zeros.astype("float32"))]
        scales, zeros = (node.op(one, ids, **node.attributes) if one.ndim else one for one in spread)
        return (rows.astype("float32") - zeros) * scales

    def _product(self, node: Node, x: _Source, weight: _Source, *bias: Tensor) -> Tensor | None:
        swaps = [move.attributes.get("order") == (1, 0) for move in weight.moves]
        is_transposed = (len(swaps) + bool(node.attributes.get("transpose_y"))) % 2 == 1
        # A scale for each input cannot be taken out of the sum.
        if not all(swaps) or len(weight.levels.spec.shape) != 2 or weight.axis == int(is_transposed):
            return None
        (levels, scale, zero), (values, scales, zeros) = self._moved(x), self._operands(weight)
        levels = levels.moveaxis(-1, -2) if node.attributes.get("transpose_x") else levels
        sums = INTEGER_MATMUL(levels, zero, values, zeros, transpose_y=is_transposed)
        result = sums.astype("float32") * (scale * along(scales, 1, 0))
        return result + bias[0] if bias else result

    def _convolution(self, node: Node, x: _Source, weight: _Source, *bias: Tensor) -> Tensor | None:
        stored, read = weight.levels.spec.shape, node.inputs[1].spec.shape
        is_moved = stored not in (read, (*read[:2], read[3])) or any(
            move.op.name != "reshape" for move in weight.moves
        )
        x, padding = self._unpadded(x, node.attributes["padding"])
        geometry = {**node.attributes, "padding": padding}
        if is_moved or weight.axis or geometry["groups"] != 1:  # a depthwise one is fastest in floats
            images = DEQUANTIZE(*self._moved(x), axis=0)
            return node.op(images, self._program.var(node.inputs[1].name).detach(), *bias, **geometry)
        (levels, scale, zero), (values, scales, zeros) = self._moved(x), self._operands(weight)
        sums = INTEGER_CONV2D(levels, zero, values, zeros, **geometry)
        result = sums.astype("float32") * along(scale * scales, 3, 0)
        return result + bias[0].reshape([-1, 1, 1]) if bias else result

    def _unpadded(self, x: _Source, padding: Shape) -> tuple[_Source, Shape]:
        """Zeros that are put around an image, which then returns to its own grid, are only more padding."""
        maker, wider = self._makers.get(x.levels), list(padding)
        if x.moves or not maker or maker.op.name != QUANTIZE.name:
            return x, padding
        value = maker.inputs[0]
        while (join := self._makers.get(value)) and join.op.name == "concat" and len(join.inputs) == 3:
            (before, value, after), axis = join.inputs, join.attributes["axis"] % 4
            if axis < 2 or not (self._is_zeros(before) and self._is_zeros(after)):
                return x, padding
            for side, zeros in enumerate((before, after)):
                wider[2 * (axis - 2) + side] += zeros.spec.shape[axis]
        inner = self._source(value)
        is_same = inner and inner.node.inputs[1:] == maker.inputs[1:] == x.node.inputs[1:]
        return (inner, tuple(wider)) if inner and is_same else (x, padding)

    def _is_zeros(self, value: Value) -> bool:
        node = self._makers.get(value)
        return node is not None and node.op.name == "full" and node.attributes["value"] == 0
