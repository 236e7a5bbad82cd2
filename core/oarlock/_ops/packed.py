"""Products and convolutions whose weight is packed: its kept values and their positions are the operands.

Each op has the attributes of the packing: those of `NMPattern`, and the dense weight's `shape`. The arrays
are laid out as `PackedWeight` has them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import attrs

from oarlock._kernel.base.dtypes import uint8
from oarlock._kernel.base.shapes import Spec
from oarlock._kernel.ir.op import Op, built_in
from oarlock._ops.creation import arange, to_tensor, zeros
from oarlock._ops.elementwise import where
from oarlock._ops.functions.shaping import moveaxis
from oarlock._ops.linalg import LINEAR, MATMUL
from oarlock._ops.sparsity import NMPattern, weight_use
from oarlock._ops.windows import CONV, CONV_TRANSPOSE

if TYPE_CHECKING:
    from oarlock._kernel.ir.program import Node, Value
    from oarlock._kernel.ir.tensor import Tensor


def _unpacked(values: Spec, indices: Spec, *, shape: tuple[int, ...], **fields: Any) -> Spec:
    pattern = NMPattern(**fields)
    if (values.shape, indices.shape) != pattern.packed_shapes(shape) or indices.dtype != uint8:
        raise ValueError(f"{values} and {indices} are not a packed {pattern} weight of shape {list(shape)}")
    return Spec(shape, values.dtype)


def _product(x: Spec, values: Spec, indices: Spec, *bias: Spec, **packing: Any) -> Spec:
    weight = _unpacked(values, indices, **packing)
    if len(weight.shape) != 2:
        raise ValueError(f"a product's packed weight is a matrix, not {weight}")
    weight = Spec(weight.shape[::-1], weight.dtype) if packing["axis"] else weight
    return cast("Spec", (LINEAR if bias else MATMUL).infer(x, weight, *bias))


def _product_parts(x: Tensor, values: Tensor, indices: Tensor, *bias: Tensor, **packing: Any) -> Tensor:
    weight = UNPACK(values, indices, **packing)
    if bias:
        return LINEAR(x, weight.T if packing["axis"] else weight, *bias)
    return MATMUL(x, weight, transpose_x=False, transpose_y=bool(packing["axis"]))


def _packing(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take them out of a convolution's attributes, which leaves those of `conv2d`."""
    return {
        name: attributes.pop(name) for name in ("keep", "m", "axis", "paired", "shape") if name in attributes
    }


def _convolved(x: Spec, values: Spec, indices: Spec, **attributes: Any) -> Spec:
    return cast("Spec", CONV.infer(x, _unpacked(values, indices, **_packing(attributes)), **attributes))


def _convolution_parts(x: Tensor, values: Tensor, indices: Tensor, **attributes: Any) -> Tensor:
    return CONV(x, UNPACK(values, indices, **_packing(attributes)), **attributes)


def _unpack_parts(values: Tensor, indices: Tensor, *, shape: tuple[int, ...], **fields: Any) -> Tensor:
    pattern = NMPattern(**fields)
    (groups, keep, *others), bits, m, axis = values.shape, pattern.index_bits, pattern.m, pattern.axis
    stored = pattern.positions_shape(pattern.packed_shapes(shape)[0])
    stream = (indices.unsqueeze(1) // to_tensor([1 << bit for bit in range(8)], uint8) % 2).reshape([-1])
    digits = stream[: math.prod(stored) * bits].reshape([groups, 1, *stored[1:], bits])
    positions = (digits * to_tensor([1 << bit for bit in range(bits)], uint8)).sum(-1)
    if pattern.paired:
        positions = positions[:, :, :, arange(others[0]) // 2]
    members = arange(m).reshape([m, *[1] * (1 + len(others))])
    dense = zeros([], values.dtype)
    for slot in range(keep):
        dense = where((positions == members)[:, :, slot], values[:, slot : slot + 1], dense)
    return moveaxis(dense.reshape([groups * m, *others])[: shape[axis]], 0, axis)


UNPACK = built_in(Op("oarlock.unpack", _unpacked, decomposition=_unpack_parts))
"""The dense weight."""
PACKED_LINEAR = built_in(Op("oarlock.packed_linear", _product, decomposition=_product_parts))
"""`x @ weight`, plus a bias if there is one. With `axis=1` the weight is `[outputs, inputs]`."""
PACKED_CONV2D = built_in(Op("oarlock.packed_conv2d", _convolved, decomposition=_convolution_parts))
"""`conv2d`, whose attributes it has too."""


def packed_form(node: Node, pattern: NMPattern, values: Value, indices: Value) -> Node | None:
    """`node` as a packed op, if it is a product or a convolution that sums along the pattern's axis."""
    use = weight_use(node)
    if use is None or use[1] != pattern.axis or node.attributes.get("transpose_x"):
        return None
    if node.op is CONV_TRANSPOSE:  # a compiler finds the pattern in its dense values
        return None
    source, weight, *bias = node.inputs
    op, own = (PACKED_CONV2D, node.attributes) if node.op is CONV else (PACKED_LINEAR, {})
    attributes = {**own, **attrs.asdict(pattern), "shape": weight.spec.shape}
    return attrs.evolve(node, op=op, inputs=(source, values, indices, *bias), attributes=attributes)


class PackedOperands(NamedTuple):
    """A node's packed weight."""

    values: Value
    indices: Value
    pattern: NMPattern
    shape: tuple[int, ...]


def packed_operands(node: Node) -> PackedOperands | None:
    """The weight of a packed product or convolution; `None` for any other node."""
    if node.op is not PACKED_LINEAR and node.op is not PACKED_CONV2D:
        return None
    shape = (fields := _packing(dict(node.attributes))).pop("shape")
    return PackedOperands(node.inputs[1], node.inputs[2], NMPattern(**fields), shape)
