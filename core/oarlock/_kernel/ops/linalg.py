"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock._kernel.arguments import named
from oarlock._kernel.op import Op, built_in
from oarlock._kernel.ops.elementwise import operands, unbroadcast
from oarlock._kernel.ops.movement import flatten, squeeze, unsqueeze
from oarlock._kernel.shapes import Spec, broadcast_shapes, same_size

if TYPE_CHECKING:
    from oarlock._kernel.autograd.graph import GradientContext
    from oarlock._kernel.tensor import Tensor


def _product(x: Spec, y: Spec, *, transpose_x: bool = False, transpose_y: bool = False) -> Spec:
    if len(x.shape) < 2 or len(y.shape) < 2:
        raise ValueError(f"a matrix product needs at least two axes on each side, but got {x} and {y}")
    if x.dtype != y.dtype:
        raise TypeError(f"cannot multiply {x} by {y}; give them one dtype with .astype()")
    rows, inner = x.shape[:-3:-1] if transpose_x else x.shape[-2:]
    other_inner, columns = y.shape[:-3:-1] if transpose_y else y.shape[-2:]
    if same_size(inner, other_inner) is None:
        raise ValueError(f"cannot multiply {x} by {y}: the inner sizes are {inner} and {other_inner}")
    return Spec((*broadcast_shapes(x.shape[:-2], y.shape[:-2]), rows, columns), x.dtype)


def _affine(x: Spec, weight: Spec, bias: Spec) -> Spec:
    if len(weight.shape) != 2 or bias != Spec(weight.shape[1:], weight.dtype):
        raise ValueError(f"expected a weight [inputs, outputs] and a bias [outputs], not {weight} and {bias}")
    return _product(x, weight)


def _matmul_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    flip_x, flip_y = (context.attributes.get(name, False) for name in ("transpose_x", "transpose_y"))
    x_shape, y_shape = (spec.shape for spec in context.input_specs[:2])
    grad_x = grad_y = None
    if context.needs(0):
        y = context.input(1)
        grad_x = matmul(y, grad, flip_y, True) if flip_x else matmul(grad, y, False, not flip_y)
        grad_x = unbroadcast(grad_x, x_shape)
    if context.needs(1):
        x = context.input(0)
        if len(y_shape) == 2 < len(x_shape) and not flip_x:
            x, grad = flatten(x, 0, -2), flatten(grad, 0, -2)  # one product, where a batch would be summed
        grad_y = matmul(grad, x, True, flip_x) if flip_y else matmul(x, grad, not flip_x, False)
        grad_y = unbroadcast(grad_y, y_shape)
    return [grad_x, grad_y]


def _linear_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    grad_bias = unbroadcast(grad, context.input_specs[2].shape) if context.needs(2) else None
    return [*_matmul_gradient(context, grad), grad_bias]


MATMUL = built_in(Op("matmul", _product, _matmul_gradient))
LINEAR = built_in(
    Op("linear", _affine, _linear_gradient, decomposition=lambda x, weight, bias: matmul(x, weight) + bias)
)


@named
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """The matrix product over the last two axes, broadcasting the others. Vectors are taken as NumPy does."""
    x, y = operands(x, y)
    if y.ndim == 1:
        return squeeze(matmul(x, unsqueeze(y, -1), transpose_x), -1)
    if x.ndim == 1:
        return squeeze(matmul(unsqueeze(x, 0), y, False, transpose_y), -2)
    return MATMUL(x, y, transpose_x=bool(transpose_x), transpose_y=bool(transpose_y))
