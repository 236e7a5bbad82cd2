"""The methods that choose a weight's mask from its inputs. Each works on one `[inputs, outputs]` matrix.

Wanda: Sun, Liu, Bair and Kolter, "A Simple and Effective Pruning Approach for Large Language Models", 2023.
SparseGPT: Frantar and Alistarh, "Massive Language Models Can Be Accurately Pruned in One-Shot", 2023.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from oarlock_asp._algorithms import Mask, mask_1d

if TYPE_CHECKING:
    from oarlock_asp._calibration.statistics import Floats

_DAMPING = 0.01  # of the Hessian's mean diagonal, as in the paper; holds weights near their trained values
_BLOCK_GROUPS = 32  # whose errors reach the later inputs in one product
_SOLVED_AT_ONCE = 128
_REFIT_STEPS = 16


def wanda(weight: Floats, gram: Floats, keep: int, m: int) -> Mask:
    """Score each weight by its magnitude times the norm of its input."""
    norms = np.sqrt(np.diag(gram))
    # Among inputs that the samples never use, magnitude still decides.
    return mask_1d(weight * np.maximum(norms, 1e-9 * norms.max() or 1)[:, None], keep, m)


def sparsegpt(weight: Floats, gram: Floats, drift: Floats, keep: int, m: int) -> tuple[Mask, Floats, Floats]:
    """Prune group after group, each time moving the remaining weights to make up for the loss.

    The aim is the dense model's results, so a layer also makes up for the layers before it.
    """
    diagonal = np.diag(gram)
    # The groups with the strongest inputs go first, while most weights are still free to help.
    groups = np.argsort(-diagonal.reshape(-1, m).sum(axis=1), kind="stable")
    order = (groups[:, None] * m + np.arange(m)).reshape(-1)
    # Inputs are scaled to give the Hessian a diagonal of ones, which float32 and the refit both need.
    scale = np.sqrt(diagonal + (_DAMPING * diagonal.mean() or 1))[order, None]
    hessian = gram.take(order, 0).take(order, 1)
    hessian /= scale
    hessian /= scale.T
    np.fill_diagonal(hessian, 1)
    # With H = RRᵀ for an upper triangular R, the paper's factor of H⁻¹ is R⁻¹, so no inverse is needed.
    factor = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1].astype(np.float32, order="C")

    target = (weight[order] * scale).astype(np.float32)
    if drift.any():
        target += _solved(factor, (drift[order] / scale).astype(np.float32))
    mask, values = _prune_in_order(target, factor, keep, m)
    values = _refitted(values, mask, target, hessian.astype(np.float32))
    back = np.argsort(order)
    values, target = ((one / scale).astype(np.float32)[back] for one in (values, target))
    return mask[back], values, target


def _solved(factor: Floats, known: Floats) -> Floats:
    """(RRᵀ)⁻¹ times `known`, which it overwrites. NumPy has no solver for triangles."""
    blocks = [slice(top, top + _SOLVED_AT_ONCE) for top in range(0, len(factor), _SOLVED_AT_ONCE)]
    inverses = [np.linalg.inv(factor[block, block]) for block in blocks]
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        known[block] = inverse @ (known[block] - factor[block, block.stop :] @ known[block.stop :])
    for block, inverse in zip(blocks, inverses, strict=True):
        known[block] = inverse.T @ (known[block] - factor[: block.start, block].T @ known[: block.start])
    return known


def _prune_in_order(target: Floats, factor: Floats, keep: int, m: int) -> tuple[Mask, Floats]:
    mask, errors = np.empty(target.shape, bool), np.empty_like(target)
    for top in range(0, len(target), _BLOCK_GROUPS * m):
        block = slice(top, top + _BLOCK_GROUPS * m)
        owed = factor[:top, block].T @ errors[:top]
        for start in range(top, min(block.stop, len(target)), m):
            group = slice(start, start + m)
            inverse = np.linalg.inv(factor[group, group])
            own = owed[start - top : start - top + m] + factor[top:start, group].T @ errors[top:start]
            mask[group], values = _prune_group(target[group] + inverse.T @ own, inverse.T @ inverse, keep)
            errors[group] = target[group] - values
    return mask, np.where(mask, target - errors, 0)


def _prune_group(weights: Floats, inverse_hessian: Floats, keep: int) -> tuple[Mask, Floats]:
    """For each output, remove the weight that costs least once the others have adapted, and again."""
    m, outputs = weights.shape
    each, kept = np.arange(outputs), np.ones(weights.shape, bool)
    inverse = np.repeat(inverse_hessian[:, :, None], outputs, axis=2)
    for _ in range(m - keep):
        diagonal = np.einsum("iio->io", inverse)
        chosen = np.divide(weights**2, diagonal, out=np.full_like(weights, np.inf), where=kept).argmin(axis=0)
        column = inverse[:, chosen, each]
        share = column / diagonal[chosen, each]
        weights = weights - share * weights[chosen, each]
        inverse = inverse - share[:, None] * column
        kept[chosen, each] = False
    return kept, np.where(kept, weights, 0)


def _refitted(values: Floats, mask: Mask, target: Floats, hessian: Floats) -> Floats:
    """Conjugate gradients on the kept weights, since the early groups never adapted to the later ones."""

    def ratio(above: Floats, below: Floats) -> Floats:
        result: Floats = np.divide(above, below, out=np.zeros_like(above), where=below > 0)
        return result

    direction = residual = mask * (hessian @ (target - values))
    size = (residual**2).sum(axis=0)
    for _ in range(_REFIT_STEPS):
        curved = mask * (hessian @ direction)
        step = ratio(size, (direction * curved).sum(axis=0))
        values, residual = values + step * direction, residual - step * curved
        size, previous = (residual**2).sum(axis=0), size
        direction = residual + ratio(size, previous) * direction
    return values
