"""The int8 weights of a model that has been quantized."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock_quant._dataflow import Dataflow
from oarlock_quant._fitting import pattern_of
from oarlock_quant._integer import BYTES, INTEGER_CONV2D, INTEGER_MATMUL
from oarlock_quant._ops import INT8_CONV2D, INT8_LINEAR
from oarlock_quant._qdq import DEQUANTIZE

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock.jit import TranslatedLayer
    from oarlock.static import Program

_OWN = (INT8_LINEAR.name, INT8_CONV2D.name)
_INTEGER = (INTEGER_MATMUL.name, INTEGER_CONV2D.name)


@attrs.frozen(eq=False)
class Int8Weight:
    """
    Attributes:
        name: That of the float weight which it stands for.
        shape: That of the dense weight.
        values: All of it, or the kept half.
        pattern: "dense", "2:4" or "paired".
        zeros: Its zero points, if it has any, to broadcast against `values`.
    """

    name: str
    shape: tuple[int, ...]
    values: Tensor
    pattern: str
    zeros: Any = 0

    def density(self) -> float:
        """The share of the dense weight that is not zero."""
        return np.count_nonzero(self.values.numpy() != self.zeros) / max(math.prod(self.shape), 1)


def int8_operand(node: Node) -> str | None:
    """The name of the variable that holds the values of an int8 product or convolution."""
    has_weight = node.op.name in (*_OWN, *_INTEGER) and node.inputs[2].kind == "state"
    return node.inputs[2].name if has_weight else None


def int8_weights(model: TranslatedLayer) -> list[Int8Weight]:
    """In the order of use. Those that another tool made may be uint8."""
    program, found = model.program(), {}
    paths = {tensor: path for path, tensor in model.state_dict().items()}
    sources: dict[Value, Value] = {}  # for rows that are looked up, and the like: their variable
    for node in program.nodes:
        for position, value in enumerate(node.inputs):
            source = sources.get(value, value)
            if source.kind != "state" or source.spec.dtype not in BYTES or source in found:
                continue
            tensor, op = program.var(source.name), node.op.name
            shape: Any = source.spec.shape
            path = paths.get(tensor, source.name)
            name, _, role = path.rpartition(":")
            if op in _OWN and position == 2:
                found[source] = Int8Weight(
                    name or role, node.attributes["shape"], tensor, node.attributes["pattern"]
                )
            elif name and role == "rows":
                found[source] = Int8Weight(name, shape, tensor, "dense")
            elif op in ("gather", "reshape", "transpose") and not position:
                sources[node.outputs[0]] = source
            elif len(shape) > 1 and (
                position in (0, 2) if op in _INTEGER else op == DEQUANTIZE.name and not position
            ):
                zeros = _zeros(program, node, position)
                is_ours = name and role == "values" and len(shape) in (2, 4)  # of a QDQ model
                pattern = pattern_of(tensor.numpy()) if is_ours else "dense"
                found[source] = Int8Weight(name if is_ours else path, shape, tensor, pattern, zeros)
    return list(found.values())


def _zeros(program: Program, node: Node, position: int) -> Any:
    """The zero points of that input, or 0 if they are computed."""
    levels, zeros = node.inputs[position], node.inputs[2 if node.op is DEQUANTIZE else position + 1]
    if zeros.kind != "state":
        return 0
    numbers = program.var(zeros.name).numpy()
    if numbers.size == 1 or levels.kind != "state":
        return numbers.flat[0]
    is_last = node.op is INTEGER_MATMUL and not node.attributes["transpose_y"]
    trailing = len(levels.spec.shape) - 1 - node.attributes.get("axis", 0)
    return numbers if is_last or numbers.ndim > 1 else numbers.reshape(-1, *[1] * trailing)


def _dequantized_weights(model: TranslatedLayer) -> list[str]:
    """The names of those that another tool's QDQ model keeps in 8 bits, or rounds to them."""
    flow, found = Dataflow(model), []
    is_rounded: set[Value] = set()
    for node in flow.program.nodes:
        rounded = [
            value
            for value in node.inputs
            if value in is_rounded or (flow.is_constant(value) and value.spec.dtype.name in ("int8", "uint8"))
        ]
        if node.op.name in ("matmul", "linear", "conv2d"):
            # Beside a parameter, such numbers are only a mask.
            found += [one for value in rounded if not flow.weights(value) for one in flow.variables(value)]
        elif rounded:
            is_rounded.update(filter(flow.is_constant, node.outputs))
    return [flow.name(one) for one in found if one.ndim > 1]


def require_floats(model: TranslatedLayer) -> None:
    """Refuse a model that is quantized already."""
    if names := [one.name for one in int8_weights(model)] or _dequantized_weights(model):
        raise ValueError(
            f"the model is quantized already: {names[0]} has 8 bits. Start from the original model, "
            "whose weights are floats"
        )
