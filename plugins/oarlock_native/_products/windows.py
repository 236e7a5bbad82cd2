"""Windows of images with their channels last, which products read through two tables of offsets."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock_native._kernels.channelwise import TILE_ROWS, channelwise_product
from oarlock_native._kernels.windows import pad_images
from oarlock_native._memory import ceil_div
from oarlock_native._products.dense import dense_launch
from oarlock_native._products.operands import Offsets

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock.extension import Node, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering
    from oarlock_native._products.operands import Product


def is_depthwise(node: Node) -> bool:
    """Whether a convolution, or one of its gradients, has a group for each input and each output channel."""
    weight = node.outputs[0] if node.op.name == "conv2d_weight_grad" else node.inputs[1]
    return bool(node.attributes["groups"] != 1 and weight.spec.shape[:2] == (node.attributes["groups"], 1))


def is_supported(node: Node) -> bool:
    return node.inputs[0].spec.dtype == "float32" and (node.attributes["groups"] == 1 or is_depthwise(node))


def window_product(lowering: Lowering, node: Node, product: Product) -> Launch:
    if not is_depthwise(node):
        return dense_launch(lowering, product)
    rows = product.stacks * product.rows
    tasks = lowering.tasks(rows * product.depth * product.columns / 8, ceil_div(rows, TILE_ROWS))
    return channelwise_product(lowering.target).launch(tasks, right=product.right, **product.arguments())


@attrs.frozen
class Padded:
    """Images with zeros around them, and the launches that fill them."""

    buffer: Hashable
    launches: list[Launch]
    shape: tuple[int, ...]
    before: Sequence[int]

    @classmethod
    def spanning(
        cls, lowering: Lowering, source: Value, starts: Sequence[int], stops: Sequence[int]
    ) -> Padded:
        """`source`, such that the pixels from `starts` up to `stops` can be read, down and across."""
        images, *size, channels = shape = lowering.shape(source.spec.shape)
        before = [max(-start, 0) for start in starts]
        height, breadth = (before[axis] + max(size[axis], stops[axis]) for axis in (0, 1))
        if [height, breadth] == size:
            return cls(source, [], shape, before)
        count = math.prod(shape := (images, height, breadth, channels))
        launch = pad_images(lowering.target).launch(
            lowering.tasks(count / 2, images * height),
            source=source,
            result=(result := lowering.temporary(4 * count)),
            images=images,
            height=size[0],
            padded_height=height,
            top=before[0],
            words=size[1] * channels,
            padded_words=breadth * channels,
            left=before[1] * channels,
        )
        return cls(result, [launch], shape, before)

    def windows(self, corners: Sequence[range], taps: Sequence[range], *, depthwise: bool) -> Offsets:
        """A row for each image and corner, with a level for each tap, and each channel unless `depthwise`."""
        images, height, breadth, channels = self.shape
        line, summed = breadth * channels, 1 if depthwise else channels
        rows = _grid((range(images), height * line), (corners[0], line), (corners[1], channels))
        levels = _grid((taps[0], line), (taps[1], channels), (range(summed), 1))
        origin = self.before[0] * line + self.before[1] * channels
        return Offsets(rows, levels + origin, summed * (len(taps[1]) if taps[1].step == 1 else 1))


def _grid(*axes: tuple[range, int]) -> NDArray[np.int64]:
    """The offsets along some axes, each given as its places and their step, in order."""
    offsets = np.zeros((), np.int64)
    for places, step in axes:
        offsets = np.add.outer(offsets, np.arange(places.start, places.stop, places.step) * step)
    return offsets.ravel()


def forward_windows(
    lowering: Lowering,
    node: Node,
    positions: Sequence[int],
    window: Sequence[int],
    options: Mapping[str, Any],
) -> tuple[Padded, Offsets]:
    """The windows that a convolution takes from the node's first input."""
    corners, taps, before = [], [], options["padding"][::2]
    for axis, (stride, dilation) in enumerate(zip(options["stride"], options["dilation"], strict=True)):
        corners.append(range(0, positions[axis] * stride, stride))
        taps.append(range(-before[axis], window[axis] * dilation - before[axis], dilation))
    stops = [max(corners[axis], default=0) + max(taps[axis], default=0) + 1 for axis in (0, 1)]
    padded = Padded.spanning(lowering, node.inputs[0], [one.start for one in taps], stops)
    return padded, padded.windows(corners, taps, depthwise=is_depthwise(node))
