"""The dtypes that an op is written in.

Narrow ones are widened around it: so that 16-bit intermediates are float32, and because ONNX defines many
ops neither for bfloat16 nor for small integers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.ops import Spec, is_float
from oarlock.extension.programs import Node

if TYPE_CHECKING:
    from collections.abc import Iterable

    from oarlock.extension.programs import Value

_MOVES = "broadcast_to cast concat copy embedding gather nonzero reshape scatter slice split transpose"
_ONE_STEP = (
    "oarlock.conv2d_transpose "
    "abs add conv2d cos divide equal erf exp floor less_equal less_than log matmul max "
    "max_pool2d maximum minimum multiply neg not_equal pow power relu sigmoid sin sqrt subtract tanh where"
)


def widened(node: Node, *, integers: bool) -> Node:
    """`node` as it would be on wide enough inputs, or `node` itself if they are."""
    name = node.op.name

    def wider(dtype: np.dtype[Any]) -> np.dtype[Any]:
        if dtype.itemsize > 2 or dtype.kind == "b" or (dtype == "float16" and name in _ONE_STEP.split()):
            return dtype
        return np.dtype("float32") if is_float(dtype) else np.dtype("int32") if integers else dtype

    def values(narrow: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(attrs.evolve(one, spec=Spec(one.spec.shape, wider(one.spec.dtype))) for one in narrow)

    if (
        name in _MOVES.split()
        or name.startswith("quant.")
        or all(wider(one.spec.dtype) == one.spec.dtype for one in node.inputs)
    ):
        return node
    return attrs.evolve(node, inputs=values(node.inputs), outputs=values(node.outputs))
