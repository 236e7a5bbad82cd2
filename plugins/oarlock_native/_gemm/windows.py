"""Windows of images with their channels last, which a GEMM reads through two tables of offsets."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from oarlock_native._gemm.dense import dense_launch
from oarlock_native._gemm.operands import Offsets, Weight, config_for
from oarlock_native._kernels import grouped
from oarlock_native._kernels.depthwise import TILE_ROWS, depthwise_gemm
from oarlock_native._kernels.pairs import STRIP, pair_images
from oarlock_native._kernels.windows import PADDED_AT_ONCE, fill_grid, pad_images
from oarlock_native._lowering.formulas import Int, largest, prod
from oarlock_native._runtime.memory import ceil_div

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._gemm.config import GemmConfig
    from oarlock_native._gemm.operands import Gemm
    from oarlock_native._lowering.steps import Lowering

_NARROW_TILE_ROWS = 8


class Range(NamedTuple):
    """Like `range`, for numbers that may be formulas."""

    start: Int
    length: Int
    step: Int


def is_grouped(node: Node) -> bool:
    return bool(node.attributes["groups"] != 1)


def _group_sizes(node: Node) -> tuple[Any, Any]:
    """How many channels a group of a convolution, or of one of its gradients, reads and writes."""
    weight = node.outputs[0] if node.op.name == "conv2d_weight_grad" else node.inputs[1]
    sizes = weight.spec.shape[1], weight.spec.shape[0] // node.attributes["groups"]
    return sizes[::-1] if node.op.name == "conv2d_input_grad" else sizes


def is_depthwise(node: Node) -> bool:
    """Whether a convolution, or one of its gradients, has a group for each input and each output channel."""
    return is_grouped(node) and _group_sizes(node) == (1, 1)


def weight_layout(
    lowering: Lowering, weight: Value, order: tuple[int, ...]
) -> tuple[tuple[Int, ...], Weight]:
    """A convolution's weight's four sizes, and it as a constant B. A 1-D one may come without its height."""
    shape = lowering.shape(weight.spec.shape)
    if len(shape) == 4:
        return shape, Weight(weight, order)
    return (*shape[:2], 1, shape[2]), Weight(weight, tuple(min(axis, 2) for axis in order if axis != 2))


def is_supported(node: Node) -> bool:
    is_fixed = all(isinstance(one, int) for one in (*node.attributes["stride"], *node.attributes["dilation"]))
    has_groups = not is_grouped(node) or all(isinstance(one, int) and one for one in _group_sizes(node))
    return is_fixed and has_groups and config_for(node) is not None


@functools.cache
def for_few_channels(config: GemmConfig) -> GemmConfig:
    """For results of one vector a pixel. Their tile is taller, to have as many sums under way."""
    dense = attrs.evolve(
        config.dense,
        tile=lambda form, M, panels: (_NARROW_TILE_ROWS, 1),
        gemm=lambda *options: config.dense.gemm(*options, 1),
    )
    return attrs.evolve(config, dense=dense)


def window_gemm(lowering: Lowering, node: Node, gemm: Gemm) -> Launch:
    if not is_grouped(node):
        return dense_launch(lowering, gemm)
    rows = gemm.batch * gemm.M
    if not is_depthwise(node):
        units = gemm.batch * ceil_div(gemm.M, grouped.UNIT_ROWS)
        tasks = lowering.tasks(rows * gemm.K * gemm.N / 16, units)
        kernel = grouped.grouped_gemm(lowering.target, *_group_sizes(node))
        return kernel.launch(tasks, b=gemm.b, **gemm.arguments())
    tasks = lowering.tasks(rows * gemm.K * gemm.N / 8, ceil_div(rows, TILE_ROWS))
    return depthwise_gemm(lowering.target).launch(tasks, b=gemm.b, **gemm.arguments())


class Windows(NamedTuple):
    """An A of `M` windows with `K` elements each, and the launches that fill its tables."""

    offsets: Offsets
    M: Int
    K: Int
    launches: list[Launch]


@attrs.frozen
class Padded:
    """Images with zeros around them, and the launches that fill them. A word has `depth` channels."""

    buffer: Hashable
    launches: list[Launch]
    shape: tuple[Int, ...]
    before: Sequence[Int]
    depth: int = 1

    @classmethod
    def spanning(
        cls, lowering: Lowering, source: Value, starts: Sequence[Int], stops: Sequence[Int]
    ) -> Padded:
        """`source`, such that the pixels from `starts` up to `stops` can be read, down and across."""
        *pixels, channels = lowering.shape(source.spec.shape)
        depth = 4 // source.spec.dtype.itemsize
        return cls(source, [], (*pixels, channels // depth), (0, 0), depth).grown(lowering, starts, stops)

    @classmethod
    def in_pairs(cls, lowering: Lowering, source: Value) -> Padded:
        """Half as many images, whose words have one element of each of two bfloat16 images."""
        images, *pixels = lowering.shape(source.spec.shape)
        pairs, size = ceil_div(images, 2), prod(pixels)
        result, tasks = (
            lowering.temporary(4 * pairs * size),
            lowering.tasks(pairs * size / 4, pairs * ceil_div(size, STRIP)),
        )
        launch = pair_images(lowering.target).launch(
            tasks, source=source, result=result, images=images, size=size
        )
        return cls(result, [launch], (pairs, *pixels), (0, 0))

    def grown(self, lowering: Lowering, starts: Sequence[Int], stops: Sequence[Int]) -> Padded:
        images, *size, channels = self.shape
        before = [largest(-start, 0) for start in starts]
        height, width = (before[axis] + largest(size[axis], stops[axis]) for axis in (0, 1))
        if [height, width] == size:
            return attrs.evolve(self, before=before)
        count = prod(shape := (images, height, width, channels))
        launch = pad_images(lowering.target).launch(
            lowering.tasks(count / 2, ceil_div(count, PADDED_AT_ONCE)),
            source=self.buffer,
            result=(result := lowering.temporary(4 * count)),
            images=images,
            height=size[0],
            padded_height=height,
            top=before[0],
            length=size[1] * channels,
            padded_length=width * channels,
            left=before[1] * channels,
        )
        return Padded(result, [*self.launches, launch], shape, before, self.depth)

    def windows(
        self, lowering: Lowering, corners: Sequence[Range], taps: Sequence[Range], groups: int = 1
    ) -> Windows:
        """A row for each image and corner; an element for each tap and channel of the first group."""
        images, height, width, channels = self.shape
        line, summed = width * channels, channels // groups
        origin = self.before[0] * line + self.before[1] * channels
        rows, M, fill_rows = _grid(
            lowering, 0, (Range(0, images, 1), *corners), (height * line, line, channels)
        )
        ks, K, fill_ks = _grid(lowering, origin, (*taps, Range(0, summed, 1)), (line, channels, 1))
        run = summed * (taps[1].length if taps[1].step == 1 == groups else 1)
        return Windows(Offsets(rows, ks, run), M, K * self.depth, [fill_rows, fill_ks])


def _grid(
    lowering: Lowering, origin: Int, axes: Sequence[Range], strides: Sequence[Int]
) -> tuple[Hashable, Int, Launch]:
    """A table of the offsets along three axes, its length, and the launch that fills it."""
    count = prod(axis.length for axis in axes)
    arguments: dict[str, Int] = {}
    for number, (axis, stride) in enumerate(zip(axes, strides, strict=True)):
        origin += axis.start * stride
        arguments |= {f"count{number}": axis.length, f"step{number}": axis.step * stride}
    table, tasks = lowering.temporary(8 * count), lowering.tasks(count, axes[0].length * axes[1].length)
    return table, count, fill_grid(lowering.target).launch(tasks, result=table, start=origin, **arguments)


def forward_windows(
    lowering: Lowering,
    node: Node,
    positions: Sequence[Int],
    window: Sequence[Int],
    options: Mapping[str, Any],
    images: Padded | None = None,
) -> tuple[Padded, Windows]:
    """The windows that a convolution takes from the node's first input, or from `images` made of that."""
    size, before, after = (
        lowering.shape(node.inputs[0].spec.shape)[1:3],
        options["padding"][::2],
        options["padding"][1::2],
    )
    corners = [Range(0, positions[axis], options["stride"][axis]) for axis in (0, 1)]
    taps = [Range(-before[axis], window[axis], options["dilation"][axis]) for axis in (0, 1)]
    stops = [size[axis] + after[axis] for axis in (0, 1)]
    starts = [one.start for one in taps]
    padded = (
        images.grown(lowering, starts, stops)
        if images
        else Padded.spanning(lowering, node.inputs[0], starts, stops)
    )
    return padded, padded.windows(lowering, corners, taps, node.attributes["groups"])
