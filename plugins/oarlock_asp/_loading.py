"""The masks of a model that comes pruned from a file."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np

from oarlock.extension import find_pattern, storage_of
from oarlock_asp._masks import LOADED, store_compactly
from oarlock_asp._weights import weights_of

if TYPE_CHECKING:
    from oarlock.jit import TranslatedLayer

_LEAST_DENSITY = 0.45  # an unmarked weight with more zeros, such as an identity, is only 2:4 by chance


def adopt_zeros(layer: TranslatedLayer) -> None:
    """Take each pruned weight's zeros as its mask."""
    for weight in weights_of(layer):
        parameter, storage = weight.parameter, storage_of(weight.parameter)
        if storage.pattern is None and weight.axis is not None and LOADED not in parameter.annotations:
            found = find_pattern(storage, weight.axis)  # pruned by another tool
            storage.pattern = found if found and np.mean(parameter.numpy() != 0) >= _LEAST_DENSITY else None
        if (pattern := storage.pattern) is None:
            continue
        kept = parameter.numpy() != 0
        if pattern.violations(kept):
            warnings.warn(
                f"{weight.names[-1]} is no longer {pattern}, so it trains and saves dense", stacklevel=2
            )
            storage.pattern, kept[...] = None, True
        elif not kept.any():  # a weight that starts as zeros must still be able to learn
            first_of_groups = np.arange(kept.shape[pattern.axis]) % pattern.m < pattern.keep
            np.moveaxis(kept, pattern.axis, 0)[first_of_groups] = True
        store_compactly(parameter, kept)
        parameter.annotations[LOADED] = True
