"""Images that are joined for a convolution alone, as a U-Net's are, go straight to their padded place."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import attrs

from oarlock.extension.ops import Op, Spec
from oarlock_native._kernels.windows import place_images
from oarlock_native._lowering.commands import Inside
from oarlock_native._lowering.formulas import prod
from oarlock_native._lowering.steps import Step

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_ASSEMBLE = Op("native.assemble", lambda *parts, shape, corners, padding: Spec(shape, parts[0].dtype))
"""Each input at its corner, within a frame of zeros. Images have their channels last."""


def with_joins_in_place(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """The joins that this bypasses are left for the schedule to drop."""
    readers = Counter([*outputs, *(value for node in nodes for value in node.inputs)])
    joins = {
        node.outputs[0]: node
        for node in nodes
        if node.op.name == "concat"
        and readers[node.outputs[0]] == 1
        and node.outputs[0].spec.dtype == "float32"
    }

    def parts(value: Value, corner: Shape) -> Iterator[tuple[Value, Shape]]:
        if value not in joins:
            yield value, corner
            return
        axis = joins[value].attributes["axis"] % len(corner)
        for part in joins[value].inputs:
            yield from parts(part, corner)
            corner = (*corner[:axis], corner[axis] + part.spec.shape[axis], *corner[axis + 1 :])

    result = []
    for node in nodes:
        is_dense = node.op.name in ("conv2d", "oarlock.packed_conv2d") and node.attributes["groups"] == 1
        if is_dense and node.inputs[0] in joins and node.attributes["padding"] != (0, 0, 0, 0):
            joined, padding = node.inputs[0], node.attributes["padding"]
            (images, height, width, channels), (top, bottom, left, right) = joined.spec.shape, padding
            shape = (images, top + height + bottom, left + width + right, channels)
            padded = attrs.evolve(joined, name=f"{joined.name}'", spec=Spec(shape, joined.spec.dtype))
            values, corners = zip(*parts(joined, (0, top, left, 0)), strict=True)
            options = {"shape": shape, "corners": corners, "padding": padding}
            result.append(
                attrs.evolve(
                    joins[joined], op=_ASSEMBLE, inputs=values, outputs=(padded,), attributes=options
                )
            )
            unpadded = {**node.attributes, "padding": (0, 0, 0, 0)}
            node = attrs.evolve(node, inputs=(padded, *node.inputs[1:]), attributes=unpadded)
        result.append(node)
    return result


class AssembleStep(Step):
    kind = "copy"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op is _ASSEMBLE

    def launches(self, lowering: Lowering) -> list[Launch]:
        (result,), options = self.node.outputs, self.node.attributes
        images, height, width, channels = whole = lowering.shape(result.spec.shape)
        top, bottom, left, right = lowering.shape(options["padding"])
        parts: list[Any] = [
            (value, lowering.shape(corner), lowering.shape(value.spec.shape))
            for value, corner in zip(self.node.inputs, options["corners"], strict=True)
        ]
        parts += [
            (None, (0, y, 0, 0), (images, count, width, channels))
            for y, count in ((0, top), (height - bottom, bottom))
        ]
        parts += [
            (None, (0, 0, x, 0), (images, height, count, channels))
            for x, count in ((0, left), (width - right, right))
        ]
        strides = [prod(whole[axis + 1 :]) for axis in range(4)]
        return [
            place_images(lowering.target, source is None).launch(
                lowering.tasks(prod(shape) / 2, prod(shape[:2])),
                source=source,
                result=Inside(
                    result, 4 * sum(at * stride for at, stride in zip(corner, strides, strict=True))
                ),
                **dict(zip(("images", "height", "width", "channels"), shape, strict=True)),
                **{f"stride{axis}": strides[axis] for axis in range(3)},
            )
            for source, corner, shape in parts
        ]
