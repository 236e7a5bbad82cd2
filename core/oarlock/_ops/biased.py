"""A convolution with its bias as one eager op, so that a compiler sees 16-bit operands and rounds once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.dtypes import float32, is_narrow
from oarlock._kernel.base.shapes import Spec
from oarlock._kernel.base.state import overriding, thread
from oarlock._kernel.ir.op import Op, built_in
from oarlock._ops.precision import in_float32, run_widened, widened
from oarlock._ops.windows import CONV, conv_gradient

if TYPE_CHECKING:
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor


def _infer(x: Spec, weight: Spec, bias: Spec, **options: Any) -> Spec:
    if x.dtype != weight.dtype:
        x, weight = (Spec(one.shape, float32) if is_narrow(one.dtype) else one for one in (x, weight))
    result = CONV.infer(x, weight, **options)
    assert isinstance(result, Spec)
    return result


@in_float32(like="conv2d")
def _parts(x: Tensor, weight: Tensor, bias: Tensor, options: dict[str, Any]) -> Tensor:
    return CONV(x, weight, **options) + bias.reshape([-1, 1, 1])


def _decompose(x: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
    if (convert := thread.converter) is None:
        return _parts(x, weight, bias, options)
    with overriding(thread, converter=None):
        return BIASED_CONV(*convert(CONV, [x, weight, bias]), **options)


def _by_operand(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    by_bias = widened(grad).sum([0, 2, 3]).astype(grad.dtype) if context.needs(2) else None
    return [*conv_gradient(context, grad), by_bias]


def _gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    is_mixed = any(spec.dtype != grad.dtype for spec in context.input_specs)
    return run_widened(_by_operand, context, grad) if is_mixed else _by_operand(context, grad)


BIASED_CONV = built_in(
    Op("oarlock.biased_conv2d", _infer, _gradient, traits={"inlined"}, decomposition=_decompose)
)
