"""Normalisation."""

from __future__ import annotations

from collections.abc import Sequence

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import converting_inputs, find_op, in_float32, named, require_choice, widened
from oarlock.extension.programs import by_mode

_LAYER_NORM, _BATCH_NORM = map(find_op, ("layer_norm", "batch_norm"))


def _channel_axis(x: Tensor, data_format: str) -> int:
    require_choice("data_format", data_format, "NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")
    if x.ndim < 2:
        raise ValueError(f"expected an input with a batch and channels, but its shape is {x.shape}")
    return 1 if data_format[1] == "C" else x.ndim - 1


def _channel_mean(x: Tensor, axis: int) -> Tensor:
    """In two steps over neighbouring axes, which is quicker and more accurate than one."""
    x = x.mean(range(axis + 1, x.ndim)) if axis + 1 < x.ndim else x
    return x.mean(range(axis))


@named
def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
) -> Tensor:
    """Standardise each channel, then scale it by `weight` and shift it by `bias`.

    In training it uses the batch's mean and biased variance, and moves the running ones towards them:
    `running = momentum * running + (1 - momentum) * batch`. `use_global_stats` uses the running ones anyway.
    """
    axis = _channel_axis(x, data_format)
    with converting_inputs(None):  # statistics keep their precision under AMP
        old_mean, old_variance = widened(running_mean), widened(running_var)
        wide = x.astype(old_mean.dtype) if x.dtype.itemsize == 2 else x
        scale = oarlock.ones_like(old_mean) if weight is None else widened(weight)
        shift = oarlock.zeros_like(old_mean) if bias is None else widened(bias)

        def by_running() -> Tensor:
            return _BATCH_NORM(wide, old_mean, old_variance, scale, shift, axis=axis, epsilon=epsilon)

        def by_batch() -> Tensor:
            mean = _channel_mean(wide, axis)
            variance = _channel_mean((wide - mean.reshape([-1] + [1] * (x.ndim - axis - 1))).square(), axis)
            result = _BATCH_NORM(wide, mean, variance, scale, shift, axis=axis, epsilon=epsilon)
            with oarlock.no_grad():
                for running, batch in ((running_mean, mean), (running_var, variance)):
                    moved = widened(running) * momentum + batch * (1 - momentum)
                    oarlock.assign(moved.astype(running.dtype), running)
            return result

        result = by_mode(by_batch, by_running) if training and not use_global_stats else by_running()
        return result.astype(x.dtype)


@named
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardise over the last axes, then scale by `weight` and shift by `bias`, which may be flat."""
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    scale = oarlock.ones(shape, x.dtype) if weight is None else weight
    shift = oarlock.zeros(shape, scale.dtype) if bias is None else bias
    if not (
        isinstance(scale, Tensor)
        and isinstance(shift, Tensor)
        and scale.spec.shape == shift.spec.shape == shape
    ):
        scale, shift = (one if one.shape == shape else one.reshape(shape) for one in (scale, shift))
    return _LAYER_NORM(x, scale, shift, epsilon=epsilon)


@named
@in_float32(like="layer_norm")
def group_norm(
    x: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """Standardise each sample's groups of channels, then scale and shift each channel."""
    axis = _channel_axis(x, data_format)
    first = x.moveaxis(axis, 1)
    if num_groups < 1 or first.shape[1] % num_groups:
        raise ValueError(f"{num_groups} groups do not divide {first.shape[1]} channels")
    groups = first.reshape([0, num_groups, -1])
    centred = groups - groups.mean(-1, keepdim=True)
    result = (centred * (centred.square().mean(-1, keepdim=True) + epsilon).rsqrt()).reshape(first.shape)
    spread = [-1] + [1] * (x.ndim - 2)
    result = result if weight is None else result * weight.reshape(spread)
    return (result if bias is None else result + bias.reshape(spread)).moveaxis(1, axis)


@named
@in_float32(like="sum")
def normalize(x: Tensor, p: float = 2, axis: int = 1, epsilon: float = 1e-12) -> Tensor:
    """`x` divided by its `p`-norm along `axis`, or by `epsilon` if that is larger."""
    return x / x.norm(p, axis, keepdim=True).maximum(epsilon)


@in_float32(like="sum")
def cosine_similarity(x1: Tensor, x2: Tensor, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between `x1` and `x2` along `axis`."""
    product = x1 * x2
    first, second = (one.expand_as(product).square().sum(axis) for one in (x1, x2))
    return product.sum(axis) / (first * second).clip(eps * eps).sqrt()
