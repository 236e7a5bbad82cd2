"""What a stored tensor is to the model. ONNX does not say what was trained, so this goes by its use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock.extension.ops import is_float
from oarlock_onnx._flow import LOOK_UPS, MOVES, NORMALISATIONS, PRODUCTS, Flow

if TYPE_CHECKING:
    from collections.abc import Iterator

    import onnx
    from numpy.typing import NDArray

_OF_NORMALISATION = ("embedding", "weight", "bias", "running_mean", "running_var")
_OF_RECURRENCE = {1: "weight_ih", 2: "weight_hh", 3: "bias", 7: "peepholes"}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sum")


class Role(NamedTuple):
    name: str
    reader: onnx.NodeProto

    @property
    def trains(self) -> bool:
        return not self.name.startswith("running")


def role_of(flow: Flow, name: str, array: NDArray[Any]) -> Role | None:
    """`None` for masks, constants, and whatever else is neither learnt nor a running statistic."""
    if not is_float(array.dtype) or not array.size:
        return None
    roles = [
        Role(role, node)
        for node, position, is_computed in _uses(flow, name, array, is_computed=False)
        if (role := _role_at(flow, node, position, array)) and not (is_computed and _is_fixed(array))
    ]
    return min(roles, key=lambda role: role.trains, default=None)  # a statistic must never drift


def is_copy(flow: Flow, node: onnx.NodeProto) -> bool:
    """torch's exporter stores equal tensors once, and an `Identity` for each other. That ties no biases."""
    if node.op_type != "Identity" or len(flow.shapes.get(node.input[0], (0, 0))) > 1:
        return False
    readers = [reader for reader, _ in flow.readers[node.input[0]]]
    return any(reader.op_type != "Identity" for reader in readers) or readers[0].output != node.output


def _uses(
    flow: Flow, name: str, array: NDArray[Any], *, is_computed: bool
) -> Iterator[tuple[onnx.NodeProto, int, bool]]:
    """Where a stored tensor is put to work, and whether arithmetic on other stored ones came first."""
    for node, position in flow.readers[name]:
        op, meets_data = node.op_type, any(result in flow.stages for result in node.output)
        moves = op == "Concat" or (position == 0 and (op in MOVES or op in LOOK_UPS))
        computes = op in _ARITHMETIC and (position == 0 or op not in ("Sub", "Div"))
        if meets_data or not (moves or computes):
            yield node, position, is_computed
        elif not is_copy(flow, node):
            for result in node.output:
                yield from _uses(flow, result, array, is_computed=is_computed or computes)


def _role_at(flow: Flow, node: onnx.NodeProto, position: int, array: NDArray[Any]) -> str | None:
    op, is_table = node.op_type, sum(size > 1 for size in array.shape) > 1
    following = [reader for reader, _ in flow.ends(node.output[0])]
    if op in PRODUCTS:
        if position == 2 and op != "Einsum":
            return None if _is_mask(array) else "bias"
        are_frequencies = not is_table and {reader.op_type for reader in following} == {"Sin", "Cos"}
        return None if are_frequencies else "weight"
    if op in NORMALISATIONS:
        # Exporters give ones and zeros to a normalisation whose real scale comes after it.
        is_filler = position < 3 and _is_uniform(array) and [one.op_type for one in following] == ["Mul"]
        return None if is_filler or (position == 0 and _is_fixed(array)) else _OF_NORMALISATION[position]
    if op in ("RNN", "GRU", "LSTM"):
        is_learnt_state = position in (5, 6) and not _is_uniform(array)
        return "initial_state" if is_learnt_state else _OF_RECURRENCE.get(position)
    if op == "PRelu":
        return "weight" if position == 1 else None
    if op in LOOK_UPS:
        return "embedding" if array.ndim > 1 and not _is_fixed(array) else None
    if op in ("Concat", "Where"):  # a class token or a mask token
        return None if _is_uniform(array) or _is_fixed(array) else "embedding"
    if op in ("Add", "Sub", "Mul", "Sum"):
        other = next((name for name in node.input if name in flow.stages), None)
        if other is not None and array.size == 1:
            return "bias" if op == "Add" and flow.widths.get(other) == 1 else None
        if other is not None and not _is_fixed(array):
            return _role_in_arithmetic(flow, node, position, flow.stages[other], following, is_table)
    return None


def _role_in_arithmetic(
    flow: Flow,
    node: onnx.NodeProto,
    position: int,
    stage: str,
    following: list[onnx.NodeProto],
    is_table: bool,
) -> str | None:
    is_input = stage in ("input", "centred")
    if node.op_type == "Mul":
        scales_branch = not (is_input or is_table) and any(  # on its way into a residual sum
            one.op_type == "Add" and all(name in flow.stages for name in one.input) for one in following
        )
        return "weight" if stage in ("normalised", "deviation") or scales_branch else None
    if node.op_type == "Sub":
        return "bias" if position == 0 and stage == "scaled" else None  # shift - mean * scale
    if stage in ("product", "scaled", "normalised", "embedded") and not is_table:
        return "bias"
    is_statistic = is_input and any(one.op_type in ("Mul", "Div") for one in following)
    return "embedding" if is_table and not is_statistic else None


def _is_uniform(array: NDArray[Any]) -> bool:
    return bool(array.min() == array.max())


def _is_fixed(array: NDArray[Any]) -> bool:
    """Whether the values show it to be a constant, though it is used as a learnt tensor could be."""
    return array.size == 1 or _is_mask(array) or _is_sinusoid(array)


def _is_mask(array: NDArray[Any]) -> bool:
    """Zeros, among ones or among numbers that a softmax takes for minus infinity."""
    zeros = array == 0
    if zeros.all() or not zeros.any():
        return not np.isfinite(array).all()
    return bool((zeros | (array == 1)).all() or (zeros | (array <= -100)).all())


def _is_sinusoid(array: NDArray[Any]) -> bool:
    """A table of positions in which each column is a wave: a row's neighbours sum to a multiple of it."""
    table = array.squeeze()
    if table.ndim != 2 or len(table) < 4 or _is_uniform(table):
        return False
    rows = table[:64].astype("float64")
    middle, around = rows[1:-1], rows[:-2] + rows[2:]
    multiple = (middle * around).sum(0) / np.maximum((middle * middle).sum(0), 1e-30)
    peak = abs(rows).max()
    return bool(0.5 < peak < 1.01 and abs(around - multiple * middle).max() < 0.02 * peak)
