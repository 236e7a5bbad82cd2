"""The products and convolutions that read a variable, and how each lays out its weight and its data."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.recurrent import Stage, recurrent_products
from oarlock_asp._views import FOREIGN, Views

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from numpy.typing import NDArray

    from oarlock.extension.programs import Node, Value
    from oarlock.static import Program
    from oarlock_asp._views import View

_TRANSPOSES = ("transpose_x", "transpose_y")
_CONVOLUTIONS = ("conv2d", "oarlock.conv2d_transpose")
_REORDERINGS = ("reshape", "transpose", "broadcast_to", "slice", "split", "concat", "gather")


@attrs.frozen(eq=False, slots=False)
class Use:
    """One operand of `node` shows a variable.

    Whatever the op, the weight is *arranged* as `[groups, outputs, channels, window]`. A product has a window
    of 1, and a group for each matrix of a stack. A transposed convolution is the product that gives each
    pixel its patch, so it has an output for each place in the patch and each channel.
    """

    node: Node
    side: int
    view: View

    @property
    def source(self) -> Value:
        """The data."""
        return self.node.inputs[1 - self.side]

    @property
    def is_convolution(self) -> bool:
        return self.node.op.name in _CONVOLUTIONS

    @property
    def is_transposed(self) -> bool:
        """Whether it is a transposed convolution."""
        return self.node.op.name == "oarlock.conv2d_transpose"

    @property
    def reads_columns(self) -> bool:
        """Whether a product sums over the last axis but one of the data."""
        return not self.is_convolution and not self._sums_last_axis(1 - self.side)

    @property
    def is_as_stored(self) -> bool:
        """Whether the operand is the whole variable, in its own order, and no stack of matrices."""
        is_single = self.is_convolution or len(self.view.variable.spec.shape) == 2
        is_single &= not self.is_transposed or self.node.attributes["groups"] == 1
        return is_single and not self.view.passes(*_REORDERINGS)

    def _sums_last_axis(self, side: int) -> bool:
        return bool(self.node.attributes.get(_TRANSPOSES[side])) == bool(side)

    def _whole(self, operand: NDArray[Any]) -> NDArray[Any]:
        if self.is_transposed:
            groups, (channels, outputs, *window) = self.node.attributes["groups"], operand.shape
            split = operand.reshape(groups, channels // groups, outputs, math.prod(window))
            return split.transpose(0, 3, 2, 1).reshape(
                groups, math.prod(window) * outputs, channels // groups, 1
            )
        if self.is_convolution:
            groups, (outputs, channels, *window) = self.node.attributes["groups"], operand.shape
            return operand.reshape(groups, outputs // groups, channels, math.prod(window))
        matrices = operand if self._sums_last_axis(self.side) else operand.swapaxes(-1, -2)
        return matrices.reshape(math.prod(matrices.shape[:-2]), *matrices.shape[-2:], 1)

    @functools.cached_property
    def _layout(self) -> tuple[tuple[int, ...], list[Any]]:
        """The operand's shape, and what the variable has of each arranged axis."""
        shape: Any = self.view.variable.spec.shape
        if not self.view.passes(*_REORDERINGS):
            return shape, [slice(None)] * 4
        positions = self.view.positions()
        own = self._whole(positions) != FOREIGN
        taken = [own.any(tuple({0, 1, 2, 3} - {axis})) for axis in range(4)]
        return positions.shape, [slice(None) if one.all() else one for one in taken]

    def arranged(self, operand: NDArray[Any]) -> NDArray[Any]:
        """The variable's part of something with the operand's shape."""
        return _taken(self._whole(operand), enumerate(self._layout[1]))

    def positions(self) -> NDArray[np.integer[Any]]:
        """Where each arranged element is in the flattened variable."""
        return self.arranged(self.view.positions())

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the arranged weight."""
        return self.arranged(np.broadcast_to(False, self._layout[0])).shape

    @functools.cached_property
    def axis(self) -> int | None:
        """The variable's axis along which the channels are neighbours, if it has one."""
        shape: Any = self.view.variable.spec.shape
        if not self.view.passes(*_REORDERINGS):
            return (
                int(not self.is_transposed)
                if self.is_convolution
                else len(shape) - 2 + self._sums_last_axis(self.side)
            )
        first = np.array(np.unravel_index(self.positions()[0, 0, :2, 0], shape))
        steps = abs(first[:, -1] - first[:, 0])
        return int(steps.argmax()) if steps.sum() == 1 else None

    def is_sound(self) -> bool:
        """Whether the variable fills a block of the operand, and is more than a vector."""
        shape, declared = self._layout[0], self.node.inputs[self.side].spec.shape
        matrix = slice(None) if self.is_convolution else slice(-2, None)
        if shape[matrix] != declared[matrix] or not math.prod(shape):
            return False
        if self.view.passes("concat") and not (math.prod(self.shape) and self.positions().min() > FOREIGN):
            return False
        return len(self.view.variable.spec.shape) > 1 or min(self.shape[1:3]) > 1

    def rows(self, data: NDArray[Any]) -> NDArray[Any]:
        """`[groups, any axes of rows, window, channels]`, from `source` or a convolution's windows."""
        if self.is_convolution:
            (images, channels, *window, down, across), groups = data.shape, self.node.attributes["groups"]
            split = data.reshape(images, groups, channels // groups, math.prod(window), down * across)
            rows = split.transpose(1, 0, 4, 3, 2)
        else:
            rows = self._by_matrix(data.swapaxes(-1, -2) if self.reads_columns else data)[..., None, :]
        groups, _, channels, window = self._layout[1]
        return _taken(rows, [(0, groups), (-2, window), (-1, channels)])

    def results(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """`[groups, any axes of rows, outputs]`, from what the node gives."""
        if self.is_convolution:
            (images, channels, down, across), groups = outputs.shape, self.node.attributes["groups"]
            return outputs.reshape(images, groups, channels // groups, down * across).transpose(1, 0, 3, 2)
        return self._by_matrix(outputs if self.side else outputs.swapaxes(-1, -2))

    def _by_matrix(self, array: NDArray[Any]) -> NDArray[Any]:
        stack = self._layout[0][:-2]
        array = np.broadcast_to(array, np.broadcast_shapes(array.shape[:-2], stack) + array.shape[-2:])
        axes = [axis - len(stack) - 2 for axis, size in enumerate(stack) if size != 1]
        leading = np.moveaxis(array, axes, range(len(axes)))
        return leading.reshape(math.prod(stack), *leading.shape[len(axes) :])


@attrs.frozen(eq=False, slots=False)
class RecurrentUse(Use):
    """A recurrence multiplies its own states by the operand. `source` only has a row for each of them."""

    stage: Stage

    @property
    def source(self) -> Value:
        return self.node.inputs[0]

    @property
    def reads_columns(self) -> bool:
        return False

    def _sums_last_axis(self, side: int) -> bool:
        return self.stage.is_transposed


def _taken(array: NDArray[Any], choices: Iterable[tuple[int, Any]]) -> NDArray[Any]:
    for axis, choice in choices:
        array = array[(*[slice(None)] * (axis % array.ndim), choice)]
    return array


def weight_uses(program: Program, nodes: Sequence[Node]) -> list[Use]:
    """The products and convolutions among `nodes` that read a variable of `program` as their weight.

    Each has its `node`, and the variable as `view.variable`. The nodes may be those of a plan's steps.
    """
    return uses_in(nodes, Views(program, nodes))


def uses_in(nodes: Iterable[Node], views: Views) -> list[Use]:
    """In order. Of two operands that both show variables, the right one is the weight."""
    uses = []
    for node in nodes:
        if node.role == "forward" and node.op.name in ("matmul", "linear", *_CONVOLUTIONS):
            side = int(node.op.name in _CONVOLUTIONS or bool(views.of(node.inputs[1])))
            uses += [Use(node, side, view) for view in views.of(node.inputs[side])]
        for side, stage in recurrent_products(node) if node.role == "forward" else ():
            uses += [RecurrentUse(node, side, view, stage) for view in views.of(node.inputs[side])]
    return [use for use in uses if use.is_sound()]
