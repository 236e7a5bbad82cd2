"""What both libraries compute on a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from training_cases import Case

PRODUCTS_IN_A_CALL = 10  # queued together, so that waiting for the last is not what is timed


def batches_on_the_card(case: Case, upload: Callable[[np.ndarray], Any]) -> Iterator[list[Any]]:
    first = itertools.islice(case.batches(), case.distinct_batches)
    return itertools.cycle([list(map(upload, batch)) for batch in first])


def operands(rows: int, inputs: int, outputs: int, pruned: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Each group of four inputs keeps a random two."""
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape, np.float32) for shape in ((rows, inputs), (inputs, outputs)))
    if pruned:
        pairs = np.array([mask for mask in itertools.product([False, True], repeat=4) if sum(mask) == 2])
        weight *= (
            pairs[random.integers(0, 6, (inputs // 4, outputs), np.uint8)]
            .swapaxes(1, 2)
            .reshape(inputs, outputs)
        )
    return x, weight
