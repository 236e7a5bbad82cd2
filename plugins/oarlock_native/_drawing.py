"""A segment's random ops get their seeds as one more input, which each run fills in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.devices import next_seed, words_key
from oarlock.extension.ops import Spec
from oarlock.extension.programs import Value
from oarlock_native._steps.random_words import KEYED_WORDS, RANDOM_WORDS

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock.extension.devices import Segment


def with_keys_fed(segment: Segment) -> tuple[Segment, int]:
    """The segment with `next_keys` as its last input, if it draws; and how often it does."""
    draws = {node: n for n, node in enumerate(one for one in segment.nodes if one.op is RANDOM_WORDS)}
    if not draws:
        return segment, 0
    keys = Value("keys", Spec((len(draws), 2), np.dtype("uint32")), "result", next(iter(draws)).origin)
    nodes = tuple(
        attrs.evolve(node, op=KEYED_WORDS, inputs=(keys,), attributes={"draw": draws[node]})
        if node in draws
        else node
        for node in segment.nodes
    )
    return attrs.evolve(segment, nodes=nodes, inputs=(*segment.inputs, keys)), len(draws)


def next_keys(draws: int) -> NDArray[Any]:
    first = next_seed(draws)
    return np.array([words_key(first + draw) for draw in range(draws)], "uint32")
