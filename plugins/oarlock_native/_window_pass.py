"""The program pass that keeps images in the convolutions' layout.

Zeros around an image become the padding of the convolution that reads it, and the sums of unfolded windows,
as in dilated average pooling, become a depthwise convolution.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension.ops import find_op
from oarlock.extension.programs import rewrite_program

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock.static import Program

_LONGEST_SUM = 1 << 12  # a convolution keeps a running sum in float32, which drifts


def with_windows_as_convolutions(program: Program) -> Program | None:
    if not any(_takes_padding(node) or node.op.name == "unfold" for node in program.nodes):
        return None
    makers = {value: node for node in program.nodes for value in node.outputs}
    unpadded = {node: _unpadded(node, makers) for node in program.nodes if _takes_padding(node)}
    folded = {node: pair for node, pair in unpadded.items() if pair[0] is not node.inputs[0]}
    pools = {node: makers[node.inputs[0]] for node in program.nodes if _sums_windows(node, makers)}

    def rewrite(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node in pools:
            options, images = dict(pools[node].attributes), program.var(pools[node].inputs[0].name).detach()
            del options["fill"]
            ones = oarlock.ones([images.spec.shape[1], 1, *options.pop("window")], "float32")
            return [find_op("conv2d")(images, ones, groups=images.spec.shape[1], **options)]
        if node in folded:
            source, padding = folded[node]
            return [
                node.op(
                    program.var(source.name).detach(), *inputs[1:], **{**node.attributes, "padding": padding}
                )
            ]
        return None

    return rewrite_program(program, rewrite) if folded or pools else None


def _sums_windows(node: Node, makers: Mapping[Value, Node]) -> bool:
    windows = makers.get(node.inputs[0]) if node.op.name == "sum" else None
    if (
        windows is None
        or windows.op.name != "unfold"
        or node.attributes != {"axes": (2, 3), "keepdim": False}
    ):
        return False
    images, options = windows.inputs[0], windows.attributes
    sizes = (images.spec.shape[1], *options["window"], *options["stride"], *options["dilation"])
    is_fixed = all(isinstance(size, int) and size > 0 for size in sizes)
    is_short = is_fixed and math.prod(options["window"]) <= _LONGEST_SUM
    return is_short and images.kind != "state" and images.spec.dtype == "float32" and options["fill"] == 0


def _takes_padding(node: Node) -> bool:
    """Padding would change how an int8 convolution with a window of one pixel is quantized."""
    return node.op.name == "conv2d" or (
        node.op.name == "quant.conv2d" and node.attributes["shape"][2:] != (1, 1)
    )


def _unpadded(convolution: Node, makers: Mapping[Value, Node]) -> tuple[Value, tuple[Any, ...]]:
    source, padding = convolution.inputs[0], list(convolution.attributes["padding"])
    while (join := makers.get(source)) and join.op.name == "concat" and len(join.inputs) == 3:
        (before, middle, after), axis = join.inputs, join.attributes["axis"] % 4
        if (
            axis < 2
            or middle.kind == "state"
            or not all(_is_zeros(makers.get(one)) for one in (before, after))
        ):
            break
        for side, zeros in enumerate((before, after)):
            padding[2 * (axis - 2) + side] += zeros.spec.shape[axis]
        source = middle
    return source, tuple(padding)


def _is_zeros(node: Node | None) -> bool:
    return node is not None and node.op.name == "full" and node.attributes["value"] == 0
