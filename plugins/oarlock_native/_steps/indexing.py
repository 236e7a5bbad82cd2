"""The steps that follow integer positions. For one out of range, the backend's kernel raises its error."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock_native._kernels.indexing import gather_rows, one_hot
from oarlock_native._lowering import Step
from oarlock_native._steps.movement import is_in_words, words_from

if TYPE_CHECKING:
    from oarlock.extension import Node
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering

_INDEX_TYPES = ("int32", "int64")


class OneHotStep(Step):
    kind = "one-hot"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "one_hot" and node.inputs[0].spec.dtype.name in _INDEX_TYPES

    def launches(self, lowering: Lowering) -> list[Launch]:
        (labels,), (result,) = self.node.inputs, self.node.outputs
        *leading, classes = lowering.shape(result.spec.shape)
        rows, kernel = math.prod(leading), one_hot(lowering.target, labels.spec.dtype.name)
        tasks = lowering.tasks(rows * classes, rows)
        return [kernel.launch(tasks, labels=labels, result=result, rows=rows, classes=classes)]


class GatherStep(Step):
    """`gather` along one axis, as for an embedding."""

    kind = "gather"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name != "gather" or len(node.inputs) != 2:
            return False
        return is_in_words(node.inputs[0]) and node.inputs[1].spec.dtype.name in _INDEX_TYPES

    def launches(self, lowering: Lowering) -> list[Launch]:
        (source, indices), axis = self.node.inputs, self.node.attributes["axis"]
        shape, count = lowering.shape(source.spec.shape), math.prod(lowering.shape(indices.spec.shape))
        outer, words = math.prod(shape[:axis]), words_from(lowering, source, axis + 1)
        if not outer:  # there is nothing to copy, but the positions are still checked
            outer, words = 1, 0
        launch = gather_rows(lowering.target, indices.spec.dtype.name).launch(
            lowering.tasks(outer * count * (words / 2 + 20), outer * count),
            source=source,
            indices=indices,
            result=self.node.outputs[0],
            outer=outer,
            count=count,
            length=shape[axis],
            words=words,
            wrap=shape[axis] if self.node.attributes["wraps"] else 0,
        )
        return [launch]
