"""Describing a model's inputs, and generating synthetic ones."""

from __future__ import annotations

import itertools
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension.ops import Dim, is_float

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock.static import InputSpec

USUAL_LENGTH = 128  # for a free size that is not the first axis
_NOT_TOKENS = re.compile("mask|position|type|segment", re.IGNORECASE)


def describe_inputs(specs: Sequence[InputSpec]) -> str:
    return ", ".join(f"{spec.name}: {spec.dtype}{list(spec.shape)}" for spec in specs)


def token_input(batch: Mapping[str, NDArray[Any]]) -> str | None:
    """The name of the input that holds a text's token ids, if one could."""
    matrices = (name for name, array in batch.items() if array.ndim == 2 and array.dtype.kind in "iu")
    return next((name for name in matrices if not _NOT_TOKENS.search(name)), None)


def cache_sizes(model: TranslatedLayer) -> tuple[set[str], set[str], list[Any]]:
    """Of a decoder, which returns its cache grown by the new tokens.

    They are the free sizes of the cache, those of the new tokens, and the sums that the outputs have.
    """
    shapes = [spec.shape for spec in model.input_spec]
    old, new = (
        {one for shape in shapes if (len(shape) > 2) == is_cache for one in shape[1:] if isinstance(one, Dim)}
        for is_cache in (True, False)
    )
    grown = {size for value in model.output_values() for size in value.spec.shape}
    pairs = [
        (past, tokens)
        for past, tokens in itertools.product(old, new)
        if past + tokens in grown and past != tokens
    ]
    return (
        {str(past) for past, _ in pairs},
        {str(tokens) for _, tokens in pairs},
        [sum(pair) for pair in pairs],
    )


def decoding_sizes(model: TranslatedLayer, given: Mapping[str, int]) -> dict[str, int]:
    """`given`, and for a decoder the sizes of one step: a new token, a cache, and a mask that covers both."""
    past, tokens, _ = cache_sizes(model)
    if not past:
        return dict(given)
    masks = [spec.shape[-1] for spec in model.input_spec if spec.shape and "mask" in str(spec.name).lower()]
    totals = {str(size) for size in masks if isinstance(size, Dim)} - past - tokens
    new, total, old = (
        next((given[name] for name in names if name in given), None) for names in (tokens, totals, past)
    )
    new = 1 if new is None else new
    old = old if old is not None else USUAL_LENGTH if total is None else max(total - new, 0)
    return (
        dict.fromkeys(tokens, new) | dict.fromkeys(past, old) | dict.fromkeys(totals, old + new) | dict(given)
    )


def synthetic_inputs(specs: Sequence[InputSpec], batch: int, sizes: Mapping[str, int]) -> list[NDArray[Any]]:
    """Random floats, ids of 0 and masks of 1. Free sizes not in `sizes` are `batch` if first, else 128."""
    free = {
        size.name: axis for spec in specs for axis, size in enumerate(spec.shape) if isinstance(size, Dim)
    }
    if unknown := [name for name in sizes if name not in free]:
        raise ValueError(f"the model has no free size {unknown[0]!r}; it takes {describe_inputs(specs)}")
    chosen = {name: USUAL_LENGTH if axis else batch for name, axis in free.items()} | dict(sizes)
    random, inputs = np.random.default_rng(0), []
    for spec in specs:
        shape: list[Any] = [chosen[size.name] if isinstance(size, Dim) else size for size in spec.shape]
        is_mask = "mask" in str(spec.name).lower()
        values = (
            random.standard_normal(shape) if is_float(spec.dtype) and not is_mask else np.full(shape, is_mask)
        )
        inputs.append(values.astype(spec.dtype))
    return inputs
