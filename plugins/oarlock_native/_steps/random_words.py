"""The step that draws dropout's words, from keys that `_drawing.py` feeds to the segment."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock.extension.ops import find_op
from oarlock_native._kernels.random_words import random_words
from oarlock_native._lowering.formulas import prod
from oarlock_native._lowering.steps import Step

if TYPE_CHECKING:
    from oarlock.extension.programs import Node
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

RANDOM_WORDS = find_op("oarlock.random_words")
KEYED_WORDS = attrs.evolve(RANDOM_WORDS, traits=(), decomposition=None)
"""The same, with the segment's keys as its input, and the number of its `draw` among them."""


class RandomWordsStep(Step):
    kind = "random words"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op in (RANDOM_WORDS, KEYED_WORDS)

    def launches(self, lowering: Lowering) -> list[Launch]:
        (keys,), (result,) = self.node.inputs, self.node.outputs
        count = prod(lowering.shape(result.spec.shape))
        return [
            random_words(lowering.target).launch(
                lowering.tasks(count / 2, count),
                keys=keys,
                draw=self.node.attributes["draw"],
                count=count,
                result=result,
            )
        ]
