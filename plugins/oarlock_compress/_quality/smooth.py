"""A smooth stand-in for each kind of output's drift, in oarlock's ops, to search and to train on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import oarlock
from oarlock.nn import functional as F

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock_compress._quality.outputs import Output

_TEMPERATURES = {"choices": 2.0, "tokens": 1.0}  # softening lets confident samples count too
_HIDDEN, _TINY = -1e4, 1e-12


def divergence(output: Output, result: Tensor, original: Tensor, real: Tensor | None) -> Tensor:
    """A batch's mean: the KL divergence of choices and tokens, or else half the squared distance of features.

    `real` is 1.0 at the positions that are no padding.
    """
    if output.kind not in _TEMPERATURES:
        features = [_features(output, one, original, real) for one in (result, original)]
        return (features[0] - features[1]).square().sum() / 2
    found, wanted = (_log_probabilities(output, one, real) for one in (result, original))
    return ((wanted.exp() * (wanted - found)).sum(-1, keepdim=True) * _shares(output, found, real)).sum()


def probe(output: Output, result: Tensor, real: Tensor | None) -> Tensor:
    """A random number whose change, squared, is on average twice the `divergence` of a small change."""
    if output.kind in _TEMPERATURES:
        found = _log_probabilities(output, result, real)
        features = found * (found.detach().exp() * _shares(output, found.detach(), real)).sqrt()
    else:
        features = _features(output, result, result.detach(), real)
    return (features * oarlock.randn(list(features.spec.shape))).sum()


def _finite(result: Tensor, otherwise: float) -> Tensor:
    """A model may hide a score with -inf."""
    result = result.astype("float32")
    return oarlock.where(result.abs() < float("inf"), result, otherwise)


def _log_probabilities(output: Output, result: Tensor, real: Tensor | None) -> Tensor:
    scores = (result.astype("float32") + _TINY).log() if output.is_probability else result.astype("float32")
    scores = scores.clip(min=_HIDDEN)
    if real is not None and output.has_positions and result.ndim == 2:  # the choice is a position
        scores = oarlock.where(real > 0, scores, _HIDDEN)
    temperature = _TEMPERATURES[output.kind]
    return F.log_softmax(scores if temperature == 1 else scores / temperature, -1)


def _shares(output: Output, scores: Tensor, real: Tensor | None) -> Tensor:
    """Each choice's share of the mean."""
    if real is not None and output.has_positions and scores.ndim == 3:
        counted = real.unsqueeze(-1)
    else:
        counted = oarlock.ones_like(scores[..., :1])
    return counted / counted.sum().clip(min=1)


def _features(output: Output, result: Tensor, original: Tensor, real: Tensor | None) -> Tensor:
    result, original = _finite(result, 0), _finite(original, 0)
    if real is not None and output.has_positions:
        real = real.reshape([*real.spec.shape, *[1] * (result.ndim - 2)])
        result, original = result * real, original * real
    if output.kind != "embedding":
        return result / (original.square().sum() + _TINY).sqrt()
    pooled = result.sum(1) if result.ndim == 3 else result
    count = oarlock.ones_like(pooled[..., :1]).sum()
    return pooled / (pooled.square().sum(-1, keepdim=True) * count + _TINY).sqrt()
