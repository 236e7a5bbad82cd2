"""The methods that choose a weight's mask from its inputs. Each works on one `[inputs, outputs]` matrix.

Wanda: Sun, Liu, Bair and Kolter, "A Simple and Effective Pruning Approach for Large Language Models", 2023.
SparseGPT: Frantar and Alistarh, "Massive Language Models Can Be Accurately Pruned in One-Shot", 2023.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from oarlock_asp._algorithms import Mask, mask_1d
from oarlock_asp._calibration.surgeon import prune_group
from oarlock_asp._refit import DAMPING, refitted

if TYPE_CHECKING:
    from oarlock_asp._calibration.statistics import Floats

_BLOCK_GROUPS = 32  # whose errors are propagated to the later inputs in one GEMM
_SOLVE_BLOCK = 128


def wanda(weight: Floats, gram: Floats, keep: int, m: int, paired: bool = False) -> Mask:
    """Score each weight by |W[i, j]| · ‖X[:, i]‖, its magnitude times the norm of its input."""
    norms = np.sqrt(np.diag(gram))
    # Among inputs that the samples never use, magnitude still decides.
    return mask_1d(weight * np.maximum(norms, 1e-9 * norms.max() or 1)[:, None], keep, m, paired)


def sparsegpt(
    weight: Floats, gram: Floats, drift: Floats, keep: int, m: int, paired: bool = False, refits: bool = True
) -> tuple[Mask, Floats, Floats]:
    """Minimise the reconstruction error ‖XŴ - Y_dense‖², pruning group by group and updating the rest.

    The target is W + H⁻¹XᵀD, with H the damped XᵀX, so a layer also corrects the error of earlier ones.
    """
    diagonal = np.diag(gram)
    # The groups with the strongest inputs go first, while most weights are still free to help.
    groups = np.argsort(-diagonal.reshape(-1, m).sum(axis=1), kind="stable")
    order = (groups[:, None] * m + np.arange(m)).reshape(-1)
    # Inputs are scaled to give the Hessian a diagonal of ones, which float32 and the refit both need.
    scale = np.sqrt(diagonal + (DAMPING * diagonal.mean() or 1))[order, None]
    hessian = gram.take(order, 0).take(order, 1)
    hessian /= scale
    hessian /= scale.T
    np.fill_diagonal(hessian, 1)
    # With H = RRᵀ for an upper triangular R, the paper's factor of H⁻¹ is R⁻¹, so no inverse is needed.
    factor = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1].astype(np.float32, order="C")

    target = (weight[order] * scale).astype(np.float32)
    if drift.any():
        target += _cholesky_solve(factor, (drift[order] / scale).astype(np.float32))
    mask, values = _prune_in_order(target, factor, keep, m, paired)
    # The early groups never adapted to the later ones, so the kept weights of each output are refitted.
    if refits:
        values = refitted(values, target, hessian.astype(np.float32), mask)
    back = np.argsort(order)
    values, target = ((one / scale).astype(np.float32)[back] for one in (values, target))
    return mask[back], values, target


def _cholesky_solve(factor: Floats, rhs: Floats) -> Floats:
    """(RRᵀ)⁻¹ times `rhs`, which it overwrites. NumPy has no triangular solver."""
    blocks = [slice(top, top + _SOLVE_BLOCK) for top in range(0, len(factor), _SOLVE_BLOCK)]
    inverses = [np.linalg.inv(factor[block, block]) for block in blocks]
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        rhs[block] = inverse @ (rhs[block] - factor[block, block.stop :] @ rhs[block.stop :])
    for block, inverse in zip(blocks, inverses, strict=True):
        rhs[block] = inverse.T @ (rhs[block] - factor[: block.start, block].T @ rhs[: block.start])
    return rhs


def _prune_in_order(target: Floats, factor: Floats, keep: int, m: int, paired: bool) -> tuple[Mask, Floats]:
    mask, errors = np.empty(target.shape, bool), np.empty_like(target)
    for top in range(0, len(target), _BLOCK_GROUPS * m):
        block = slice(top, top + _BLOCK_GROUPS * m)
        compensation = factor[:top, block].T @ errors[:top]
        for start in range(top, min(block.stop, len(target)), m):
            group = slice(start, start + m)
            inverse = np.linalg.inv(factor[group, group])
            own = compensation[start - top : start - top + m] + factor[top:start, group].T @ errors[top:start]
            weights = target[group] + inverse.T @ own
            mask[group], values = prune_group(weights, inverse.T @ inverse, keep, paired)
            errors[group] = target[group] - values
    return mask, np.where(mask, target - errors, 0)
