"""The step for a convolution: its weight times panels of its windows, which is the result as it is stored."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension import convolution_weight, resolve
from oarlock_native._commands import Inside, run_once
from oarlock_native._kernels.dense import PANEL_VECTORS
from oarlock_native._kernels.windows import pack_windows
from oarlock_native._memory import aligned_bytes, ceil_div, round_up
from oarlock_native._products.choice import SparseOrDense, sparse_layout
from oarlock_native._products.dense import multiply_panels
from oarlock_native._products.sparse import multiply_transposed, packed_bytes, panel_rows, sparse_packing

if TYPE_CHECKING:
    from collections.abc import Mapping

    from numpy.typing import NDArray

    from oarlock.extension import Group, Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._kernels.sparse_layout import Layout
    from oarlock_native._lowering import Lowering

_BYTES_AT_ONCE = 1 << 20  # of windows; small images go in groups that stay in the cache
_LARGEST_PLANE = 1 << 30  # positions are 32-bit


class ConvolutionStep:
    """`conv2d` in one group. A pruned weight that the plan does not train gets the sparse kernel."""

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            node.op.name == "conv2d"
            and node.inputs[0].spec.dtype == "float32"
            and node.attributes["groups"] == 1
        )

    def __init__(self, group: Group, mutable: frozenset[Value]) -> None:
        self.group = group
        (self._node,) = group.nodes
        self._is_constant = convolution_weight(self._node) is not None and self._node.inputs[1] not in mutable
        self._choice = SparseOrDense("convolution", "positions", self._node.inputs[1])

    def _layout(self, state: Mapping[Value, Storage]) -> Layout | None:
        weight = self._node.inputs[1]
        layout = sparse_layout(state[weight], 1) if self._is_constant and weight in state else None
        # A short last group would run into the next place in the window.
        return layout if layout and state[weight].spec.shape[1] % layout.m == 0 else None

    def label(self, state: Mapping[Value, Storage]) -> str:
        return self._choice.label(self._layout(state))

    def launches(self, lowering: Lowering) -> list[Launch]:
        node = self._node
        (images, *image), weight, result = (
            lowering.shape(value.spec.shape) for value in node.inputs + node.outputs
        )
        if not math.prod(result):
            return []
        if max(math.prod(image[1:]), math.prod(result[2:])) >= _LARGEST_PLANE:
            raise ValueError(
                f"an image of {image[1:]} is too large for the compiled convolution; cut it into tiles"
            )
        return self._choice.launches(
            lowering,
            self._layout(lowering.state),
            key=(*image, *weight, *result[2:], *resolve(node.attributes, lowering.sizes).values()),
            size=math.prod(result[2:]),
            build=lambda lowering, layout, trial: self._launches(lowering, layout, 1 if trial else images),
        )

    def _launches(self, lowering: Lowering, layout: Layout | None, images: int) -> list[Launch]:
        node, target = self._node, lowering.target
        (_, channels, height, breadth), (outputs, _, *window), (_, _, down, across) = (
            lowering.shape(value.spec.shape) for value in node.inputs + node.outputs
        )
        positions, places = down * across, math.prod(window)
        depth = channels * places
        if layout is None:
            width, padded_depth = PANEL_VECTORS * target.lanes, depth
        else:
            width, padded_depth = (
                min(round_up(positions, target.lanes), panel_rows(target)),
                round_up(depth, layout.depth),
            )
        panels, attributes = ceil_div(positions, width), resolve(node.attributes, lowering.sizes)
        image_bytes = 4 * panels * width * padded_depth
        together = min(max(_BYTES_AT_ONCE // max(image_bytes, 1), 1), images)
        windows = lowering.temporary(together * image_bytes)
        geometry = {
            f"{name}{axis}": attributes[name][axis * (2 if name == "padding" else 1)]
            for name in ("stride", "dilation", "padding")
            for axis in (0, 1)
        }
        geometry |= {"channels": channels, "height": height, "breadth": breadth, "positions": positions}
        geometry |= {"across": across, "places": places, "window_across": window[1], "width": width}
        geometry |= (
            {"channel_step": 1, "place_step": channels}
            if self._is_constant
            else {"channel_step": places, "place_step": 1}
        )

        weight, launches = self._weight(lowering, layout, outputs, depth), []
        for first in range(0, images, together):
            count, result = (
                min(together, images - first),
                Inside(node.outputs[0], 4 * first * outputs * positions),
            )
            source = Inside(node.inputs[0], 4 * first * channels * height * breadth)
            shared = {
                "result": result,
                "bias": result,
                "bias_count": 0,
                "depth": depth,
                "padded_depth": padded_depth,
            }
            launches.append(
                pack_windows(target, finite_only=layout is not None).launch(
                    lowering.tasks(count * positions * depth / 4, count * panels),
                    source=source,
                    packed=windows,
                    images=count,
                    padded_depth=padded_depth,
                    **geometry,
                )
            )
            if layout is None:
                shared |= {"left": weight, "packed": windows, "rows": outputs, "columns": positions}
                launches.append(multiply_panels(lowering, shared, flip_left=False, stacks=count, left_step=0))
            else:
                shared |= {"left": windows, "packed": weight, "rows": positions, "columns": outputs}
                shared["chunks"] = padded_depth // layout.depth
                launches.append(
                    multiply_transposed(lowering, layout, shared, width, stacks=count, stays_transposed=True)
                )
        return launches

    def _weight(self, lowering: Lowering, layout: Layout | None, outputs: int, depth: int) -> object:
        """A constant one has its channels last, so that its groups are neighbours in either kernel."""
        if not self._is_constant:
            return self._node.inputs[1]
        storage = lowering.state[self._node.inputs[1]]

        def build() -> NDArray[Any]:
            matrix = np.ascontiguousarray(np.moveaxis(storage.array, 1, -1))
            if layout is None:
                return matrix
            packed = aligned_bytes(packed_bytes(lowering.target, layout, depth, outputs))
            run_once(
                sparse_packing(lowering, layout, depth, outputs, flipped=True, source=matrix, packed=packed)
            )
            return packed

        return lowering.derived(storage, ("windows", layout), build)
