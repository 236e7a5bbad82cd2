"""The products and convolutions that can run in int8, and the weights that they read."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.ops import is_float
from oarlock.extension.recurrent import recurrent_products
from oarlock_quant._epilogue import Epilogue, epilogue_of
from oarlock_quant._ops import LONGEST_SUM

if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock_quant._dataflow import Dataflow

_IN_A_LOOP = "a recurrent layer multiplies its state by it, which has no int8 kernel"


@attrs.frozen(eq=False)
class Matrix:
    """A weight as the int8 ops take it: `[inputs, outputs]`, or `[outputs, channels, height, width]`.

    Attributes:
        owners: The model's parameters that it is computed from.
        gain: What the ops after it multiply each output by.
    """

    name: str
    owners: tuple[Tensor, ...]
    shape: tuple[int, ...]
    operand: Value
    is_transposed: bool
    gain: NDArray[np.float64]

    @property
    def channels(self) -> int:
        return self.shape[len(self.shape) > 2]

    def values(self, flow: Dataflow) -> NDArray[np.float32]:
        """With the gain folded in."""
        array = flow.evaluated(self.operand).numpy().astype(np.float32, copy=False)
        array = (array.swapaxes(-1, -2) if self.is_transposed else array).reshape(self.shape)
        gain = self.gain.astype(np.float32).reshape(-1, *[1] * 3 * (len(self.shape) > 2))
        array = array if (gain == 1).all() else array * gain
        if not np.isfinite(array).all():
            raise ValueError(
                f"{self.name} holds NaN or infinity, which int8 cannot; exclude it, or reload it"
            )
        return array


@attrs.frozen(eq=False)
class Site:
    """One product or convolution, with what is folded into it.

    Attributes:
        source: Its data. Sites that read the same data have the same one.
        reads_columns: Whether a product sums over the last axis but one of `source`.
        gives_columns: Whether its outputs lie along the last axis but one, as in `weight @ x`.
        addend: A bias that is computed at run time or is not finite, and so is not folded.
    """

    node: Node
    source: Value
    matrix: Matrix
    epilogue: Epilogue
    reads_columns: bool
    gives_columns: bool
    addend: Value | None

    @property
    def geometry(self) -> dict[str, Any]:
        """A convolution's; a product has none."""
        names = ("stride", "dilation", "padding") if len(self.matrix.shape) > 2 else ()
        return {name: self.node.attributes[name] for name in names}

    def operand(self, source: Tensor) -> Tensor:
        """The data as a layer takes it: in float32, and with a product's sum along the last axis."""
        x = source.astype("float32")
        return _swapped(x) if self.reads_columns else x

    def result(self, product: Tensor, read: Callable[[Value], Tensor]) -> Tensor:
        """What `epilogue.last` gives, from the product with its bias."""
        result = _swapped(product) if self.gives_columns else product
        result = result if self.addend is None else result + read(self.addend).astype("float32")
        for move in self.epilogue.moves:
            result = move.op(result, **move.attributes)
        return result.astype(self.epilogue.last.outputs[0].spec.dtype)


def _swapped(x: Tensor) -> Tensor:
    return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


class Sites:
    """
    Attributes:
        found: In the order in which they run.
        refusals: For a parameter that some op must read as floats: why.
    """

    def __init__(self, flow: Dataflow, weights: Collection[Tensor]) -> None:
        self.found: list[Site] = []
        self.refusals: dict[Tensor, str] = {}
        self._flow, self._weights = flow, set(weights)
        self._matrices: dict[object, Matrix] = {}
        self._names: Counter[str] = Counter()
        for node in flow.program.nodes:
            if node.op.name in ("matmul", "linear", "conv2d") and not flow.is_constant(node.outputs[0]):
                self._visit(node)
            elif node.op.name == "oarlock.conv2d_transpose":
                reason = "a transposed convolution, which has no int8 kernel"
                self.refusals.update(dict.fromkeys(flow.weights(node.inputs[1]), reason))
            for place, _ in recurrent_products(node):
                self.refusals.update(dict.fromkeys(flow.weights(node.inputs[place]), _IN_A_LOOP))

    def _visit(self, node: Node) -> None:
        flow = self._flow
        side = int(node.op.name == "conv2d" or flow.is_constant(self._unbroadcast(node.inputs[1])))
        operand, source = self._unbroadcast(node.inputs[side]), node.inputs[1 - side]
        if not (owners := flow.weights(operand)) or self._weights.isdisjoint(owners):
            return
        reason = _fault_of_convolution(node) if node.op.name == "conv2d" else _fault(node, operand, source)
        if absent := [one for one in owners if one not in self._weights]:
            reason = f"it is joined with {flow.name(absent[0])}, which stays float"
        if reason is None:
            self.found.append(self._site(node, side, operand, tuple(owners)))
        else:
            self.refusals.update(dict.fromkeys(owners, reason))

    def _unbroadcast(self, value: Value) -> Value:
        """The matrix of which an export makes a copy for each sample."""
        maker = self._flow.makers.get(value)
        is_copies = maker is not None and maker.op.name == "broadcast_to"
        if maker is not None and is_copies and maker.inputs[0].spec.shape[-2:] == value.spec.shape[-2:]:
            return maker.inputs[0]
        return value

    def _is_finite(self, constant: Value) -> bool:
        return bool(np.isfinite(self._flow.evaluated(constant).numpy()).all())

    def _site(self, node: Node, side: int, operand: Value, owners: tuple[Tensor, ...]) -> Site:
        flow, rank = self._flow, len(node.outputs[0].spec.shape)
        shape: Any = operand.spec.shape
        axis, is_transposed, reads_columns = 1, False, False
        if node.op.name != "conv2d":
            flips = [bool(node.attributes.get(name)) for name in ("transpose_x", "transpose_y")]
            is_transposed, reads_columns = flips[side] == bool(side), flips[1 - side] == bool(side)
            shape, axis = shape[:-3:-1] if is_transposed else shape[-2:], rank - 2 + side
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        if bias is not None and not (side and flow.is_constant(bias) and self._is_finite(bias)):
            count = shape[1]
            addend, epilogue = bias, Epilogue(node, np.ones(count), np.zeros(count))
        else:
            addend, epilogue = None, epilogue_of(flow, node, axis, bias)
        key = (flow.first(operand), is_transposed, epilogue.gain.tobytes())
        if key not in self._matrices:
            self._names[name := flow.name(owners[0])] += 1
            name = name if self._names[name] == 1 else f"{name}#{self._names[name]}"
            self._matrices[key] = Matrix(name, owners, shape, operand, is_transposed, epilogue.gain)
        source = flow.first(node.inputs[1 - side])
        return Site(node, source, self._matrices[key], epilogue, reads_columns, not side, addend)


def _fault(node: Node, operand: Value, source: Value) -> str | None:
    shape: Any = operand.spec.shape
    if len(shape) < 2:
        return "a product reads it as a vector"
    if math.prod(shape[:-2]) != 1 or source.spec.shape[:-2] != node.outputs[0].spec.shape[:-2]:
        return "a product reads it as a stack of matrices"
    inputs = math.prod(shape) // (node.outputs[0].spec.shape[-1 if source is node.inputs[0] else -2] or 1)
    return _fault_of_size(operand, inputs)


def _fault_of_convolution(node: Node) -> str | None:
    image, weight = node.inputs
    if node.attributes["groups"] != 1:
        return "a grouped or depthwise convolution, which has no int8 kernel"
    shape: Any = weight.spec.shape
    is_pointwise = shape[2:] == (1, 1) and node.attributes["padding"] == (0, 0, 0, 0)
    if not is_pointwise and (_is_sequence(image) or _is_sequence(node.outputs[0])):
        return "a convolution over a sequence, where padding would change the int8 scale"
    return _fault_of_size(weight, math.prod(shape[1:]))


def _is_sequence(image: Value) -> bool:
    """Whether it extends, or is free, along one of its two spatial axes alone."""
    height, width = image.spec.shape[2:]
    return (height == 1) != (width == 1) or isinstance(height, int) != isinstance(width, int)


def _fault_of_size(weight: Value, inputs: int) -> str | None:
    if not is_float(weight.spec.dtype) or 0 in weight.spec.shape:
        return "it is empty, or holds integers"
    return f"a sum of over {LONGEST_SUM:,} products could overflow" if inputs > LONGEST_SUM else None
