"""More inputs to distil on. The dense model answers any input, so they only need to be like the real ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension.ops import is_float
from oarlock_compress._samples.inputs import token_input

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_asp.samples import MaskInput
    from oarlock_compress._samples.batching import Arrays


def augmented(
    batch: Arrays, others: Arrays, mask: MaskInput | None, strength: float, random: np.random.Generator
) -> Arrays:
    """Tokens are replaced by those of `others`, floats are mixed with theirs, and images also move.

    `strength` is the greatest share of a sample that comes from the others.
    """
    changed = {}
    if (name := token_input(batch)) is not None:
        real, others_real = [mask.real(one) if mask else None for one in (batch, others)]
        changed[name] = _with_other_tokens(batch[name], others[name], real, others_real, strength, random)
    for name, array in batch.items():
        if (
            is_float(array.dtype)
            and array.size
            and "mask" not in name.lower()
            and name != (mask and mask.name)
        ):
            shares = random.uniform(0, strength, (len(array), *[1] * (array.ndim - 1))).astype(np.float32)
            mixed = array + shares * (others[name] - array) if others[name].shape == array.shape else array
            changed[name] = (_moved(mixed, random) if array.ndim == 4 else mixed).astype(array.dtype)
    return batch | changed


def _with_other_tokens(
    ids: NDArray[Any],
    others: NDArray[Any],
    real: NDArray[np.bool_] | None,
    others_real: NDArray[np.bool_] | None,
    strength: float,
    random: np.random.Generator,
) -> NDArray[Any]:
    """A text keeps the tokens that mark its ends. Without a mask, each column keeps to its own values."""
    drawn = random.random(ids.shape) < random.uniform(0, strength, (len(ids), 1))
    if real is None or others_real is None or real.shape != ids.shape:
        return np.where(drawn, others, ids) if others.shape == ids.shape else ids
    inner, pool = (one & np.roll(one, 1, 1) & np.roll(one, -1, 1) for one in (real, others_real))
    inner[:, [0, -1]] = pool[:, [0, -1]] = False
    return np.where(drawn & inner, random.choice(others[pool], ids.shape), ids) if pool.any() else ids


def _moved(images: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """Shifted by up to an eighth along the last two axes, and perhaps mirrored, unless one holds channels."""
    if min(images.shape[2:]) < 16:
        return images
    reach = [size // 8 for size in images.shape[2:]]
    padded = np.pad(images, [(0, 0), (0, 0), *((one, one) for one in reach)], mode="reflect")
    (top, left), (height, width) = (random.integers(2 * one + 1) for one in reach), images.shape[2:]
    return padded[..., top : top + height, left : left + width][..., :: random.choice([1, -1])]
