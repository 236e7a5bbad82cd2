"""The composite ops behind `nn.functional`. Each stays one node, so that a backend can fuse it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock._kernel.base.shapes import Spec, same_spec
from oarlock._kernel.base.state import thread
from oarlock._kernel.ir.op import Op, built_in
from oarlock._ops.elementwise import define, floating, gradient_op, square, unbroadcast, where
from oarlock._ops.gathering import GATHER
from oarlock._ops.maths import erf, exp, sqrt
from oarlock._ops.precision import gradient_in_float32, in_float32
from oarlock._ops.row_sparse import RowSparseTensor

if TYPE_CHECKING:
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor


def _normal_cdf(x: Tensor) -> Tensor:
    return erf(x * math.sqrt(0.5)) * 0.5 + 0.5


@in_float32(like="gelu")
def _decompose_gelu(x: Tensor) -> Tensor:
    return x * _normal_cdf(x)


@in_float32(like="gelu")
def _decompose_gelu_grad(x: Tensor, grad: Tensor) -> Tensor:
    return grad * (_normal_cdf(x) + x * exp(square(x) * -0.5) * math.sqrt(0.5 / math.pi))


GELU_GRAD = gradient_op("gelu_grad", _decompose_gelu_grad)
GELU = define("gelu", floating, lambda c, g: GELU_GRAD(c.input(0), g), decomposition=_decompose_gelu)


def _infer_layer_norm(x: Spec, weight: Spec, bias: Spec, *, epsilon: float) -> Spec:
    trailing = Spec(x.shape[len(x.shape) - len(weight.shape) :], floating(x).dtype)
    if weight != bias or not weight.shape or not same_spec(trailing, weight):
        raise ValueError(f"cannot normalise {x} with {weight} and {bias}: both must match its last axes")
    return x


def _standardise(x: Tensor, axes: range, epsilon: float) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(axes, keepdim=True)
    scale = 1 / sqrt(square(centred).mean(axes, keepdim=True) + epsilon)
    return centred * scale, scale


@in_float32(like="layer_norm")
def _decompose_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return _standardise(x, range(-weight.ndim, 0), epsilon)[0] * weight + bias


@in_float32(like="layer_norm")
def _decompose_layer_norm_grad(x: Tensor, weight: Tensor, grad: Tensor, *, epsilon: float) -> list[Tensor]:
    shape, axes = weight.spec.shape, range(-weight.ndim, 0)
    standard, scale = _standardise(x, axes, epsilon)
    scaled = grad * weight
    along = (scaled * standard).mean(axes, keepdim=True)
    return [
        (scaled - scaled.mean(axes, keepdim=True) - standard * along) * scale,
        unbroadcast(grad * standard, shape),
        unbroadcast(grad, shape),
    ]


def _layer_norm_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return LAYER_NORM_GRAD.apply(context.input(0), context.input(1), grad, **context.attributes)


LAYER_NORM_GRAD = built_in(
    Op(
        "layer_norm_grad",
        lambda x, weight, grad, *, epsilon: [x, weight, weight],
        traits={"inlined"},
        decomposition=_decompose_layer_norm_grad,
    )
)
LAYER_NORM = built_in(
    Op("layer_norm", _infer_layer_norm, _layer_norm_gradient, decomposition=_decompose_layer_norm)
)


def _infer_batch_norm(x: Spec, *per_channel: Spec, axis: int, epsilon: float) -> Spec:
    channels = Spec((x.shape[axis],), floating(x).dtype)
    for spec in per_channel:
        if not same_spec(spec, channels):
            raise ValueError(
                f"{x} has {x.shape[axis]} channels on axis {axis}, but is normalised with {spec}"
            )
    return x


@in_float32(like="batch_norm")
def _decompose_batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, *, axis: int, epsilon: float
) -> Tensor:
    spread, scale = [-1] + [1] * (x.ndim - axis - 1), weight / sqrt(variance + epsilon)
    return (x - mean.reshape(spread)) * scale.reshape(spread) + bias.reshape(spread)


@gradient_in_float32
def _batch_norm_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    x, mean, variance, weight = map(context.input, range(4))
    axis, inverse = context.attributes["axis"], 1 / sqrt(variance + context.attributes["epsilon"])
    spread = [-1] + [1] * (x.ndim - axis - 1)

    def by_channel(each: Tensor) -> Tensor:
        return (each.sum(range(axis + 1, x.ndim)) if len(spread) > 1 else each).sum(range(axis))

    scale, total, along = weight * inverse, by_channel(grad), by_channel(grad * (x - mean.reshape(spread)))
    return [
        grad * scale.reshape(spread),
        -total * scale,
        along * scale * square(inverse) * -0.5,
        along * inverse,
        total,
    ]


BATCH_NORM = built_in(
    Op("batch_norm", _infer_batch_norm, _batch_norm_gradient, decomposition=_decompose_batch_norm)
)
"""With a given mean and variance for each channel."""


def _infer_embedding(weight: Spec, ids: Spec, *, padding: int | None, sparse: bool) -> Spec:
    if len(weight.shape) != 2 or ids.dtype.kind not in "iu":
        raise TypeError(f"an embedding takes integer ids and a table with two axes, not {ids} and {weight}")
    return Spec((*ids.shape, weight.shape[1]), weight.dtype)


def _zero_padding_rows(rows: Tensor, ids: Tensor, padding: int | None) -> Tensor:
    return rows if padding is None else where((ids != padding).unsqueeze(-1), rows, 0)


def _decompose_embedding(weight: Tensor, ids: Tensor, *, padding: int | None, sparse: bool) -> Tensor:
    return _zero_padding_rows(GATHER(weight, ids, axis=0, wraps=False), ids, padding)


def _embedding_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    ids, shape = context.input(1), context.input_specs[0].shape
    values = _zero_padding_rows(grad, ids, context.attributes["padding"]).reshape([-1, shape[1]])
    rows = RowSparseTensor(ids.flatten(), values, shape)
    # The gradient stays row-sparse only for a leaf, and only if no second derivative is wanted.
    stays_sparse = context.attributes["sparse"] and context._leads_to_leaf(0) and not thread.grad_enabled
    return [rows if stays_sparse else rows.to_dense(), None]


EMBEDDING = built_in(
    Op("embedding", _infer_embedding, _embedding_gradient, decomposition=_decompose_embedding)
)
