"""Rounding a matrix `[inputs, outputs]` to int8, with a scale for each output.

GPTQ: Frantar, Ashkboos, Hoefler and Alistarh, "Accurate Post-Training Quantization for Generative
Pre-trained Transformers", 2023.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]

LARGEST = 127
_DAMPING = 0.01  # of the Hessian's mean diagonal, as in the paper
_BLOCK = 64  # inputs whose errors reach the later ones in one GEMM
_VALUES_AT_ONCE = 1 << 22


def scales_of(weight: Floats) -> NDArray[np.float32]:
    peaks = np.maximum(weight.max(axis=0), -weight.min(axis=0))
    scales: NDArray[np.float32] = np.maximum(peaks / LARGEST, np.finfo("float32").smallest_normal)
    return scales.astype(np.float32)


def nearest(weight: Floats) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = scales_of(weight)
    levels = weight / scales
    return np.rint(levels, out=levels).astype(np.int8), scales


def compensated(weight: Floats, gram: Floats, scales: NDArray[np.float32]) -> NDArray[np.int8]:
    """Round input by input, and let the later ones make up for the error in XW. `gram` is XᵀX.

    Zeros stay zero. An output for which that does no better than the nearest levels gets those.
    """
    diagonal = np.diag(gram)
    order = np.argsort(-diagonal, kind="stable")  # the strongest first, while most others can still help
    hessian = gram.take(order, 0).take(order, 1)
    hessian /= diagonal.mean() or 1
    hessian[np.diag_indices_from(hessian)] += _DAMPING
    # With H = RRᵀ for an upper triangular R, the loss is ‖RᵀE‖², and row i of RᵀE has errors up to i alone.
    factor = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    strengths = np.diag(factor).astype(np.float32)
    shares = (factor / strengths).T.astype(np.float32, order="C")
    del hessian, factor
    levels = np.empty(weight.shape, np.int8)
    width = max(_VALUES_AT_ONCE // len(weight), 1)
    for start in range(0, len(scales), width):
        part = slice(start, start + width)
        target = (weight[order, part] / scales[part]).astype(np.float32, copy=False)
        candidates = _in_order(target, shares), np.rint(target)
        losses = [strengths**2 @ np.square(shares @ (target - one)) for one in candidates]
        levels[order, part] = np.where(losses[0] < losses[1], *candidates)
    return levels


def _in_order(target: Floats, shares: Floats) -> Floats:
    levels, errors = np.empty_like(target), np.empty_like(target)
    above = np.where(target == 0, np.float32(0), np.float32(LARGEST))
    below = -above
    for top in range(0, len(target), _BLOCK):
        wanted = target[top : top + _BLOCK] + shares[top : top + _BLOCK, :top] @ errors[:top]
        for row, own in enumerate(wanted, top):
            own += shares[row, top:row] @ errors[top:row]
            np.minimum(np.maximum(np.rint(own), below[row]), above[row], out=levels[row])
            errors[row] = target[row] - levels[row]
    return levels
