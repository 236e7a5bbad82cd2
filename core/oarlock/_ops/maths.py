"""The elementwise functions that need a kernel of their own. `functions/maths.py` has the rest."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from oarlock._kernel.base.dtypes import float32, is_float, is_narrow
from oarlock._kernel.ir.op import Op, built_in
from oarlock._kernel.ir.tensor import Tensor
from oarlock._ops.arguments import named
from oarlock._ops.creation import zeros_like
from oarlock._ops.elementwise import (
    Operand,
    arithmetic,
    binary,
    cast,
    define,
    floating,
    gradient_op,
    maximum,
    operands,
    square,
    where,
)
from oarlock._ops.precision import in_float32

if TYPE_CHECKING:
    from oarlock._kernel.ir.graph import GradientContext


def as_float(x: Tensor) -> Tensor:
    """As in Paddle, maths takes integers as float32."""
    return cast(x, float32) if isinstance(x, Tensor) and not is_float(x.dtype) else x


def _apply_saving_output(op: Op, x: Tensor) -> Tensor:
    """For an op whose gradient reads its result, which 16 bits may round to 0 or 1."""
    if isinstance(x, Tensor) and x._storage.spec.dtype is float32:
        return op(x)
    x = as_float(x)
    if isinstance(x, Tensor) and not x.stop_gradient and is_narrow(x.dtype):
        return in_float32(like=op.name)(op.__call__)(x)
    return op(x)


def _pow_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    exponent: float = context.attributes["exponent"]
    return grad * exponent * context.input(0) ** (exponent - 1) if exponent else grad * 0


def _base_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    base, exponent = context.input(0), context.input(1)
    return grad * exponent * POWER(base, where(exponent == 0, 1, exponent) - 1)


def _exponent_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    base = context.input(0)
    return grad * context.output() * log(where(base == 0, 1, base))


def _atan2_scale(context: GradientContext, grad: Tensor) -> Tensor:
    return grad / (square(context.input(0)) + square(context.input(1)))


# In the rules, `c` is the context and `g` the gradient of the result.
POW = define("pow", floating, _pow_gradient)
POWER = define("power", arithmetic, _base_gradient, _exponent_gradient, saves="both")
SQRT = define("sqrt", floating, lambda c, g: g * 0.5 / c.output(), saves="outputs")
EXP = define("exp", floating, lambda c, g: g * c.output(), saves="outputs")
EXPM1 = define("expm1", floating, lambda c, g: g * (c.output() + 1), saves="outputs")
LOG = define("log", floating, lambda c, g: g / c.input(0))
LOG1P = define("log1p", floating, lambda c, g: g / (c.input(0) + 1))
SIN: Op = define("sin", floating, lambda c, g: g * COS(c.input(0)))
COS: Op = define("cos", floating, lambda c, g: -g * SIN(c.input(0)))
ATAN2 = define(
    "atan2",
    floating,
    lambda c, g: _atan2_scale(c, g) * c.input(1),
    lambda c, g: _atan2_scale(c, g) * -c.input(0),
)
TANH = define("tanh", floating, lambda c, g: g * (1 - square(c.output())), saves="outputs")
ERF = define("erf", floating, lambda c, g: g * EXP(-square(c.input(0))) * (2 / math.sqrt(math.pi)))
FLOOR = define("floor", floating, lambda c, g: zeros_like(g), saves="nothing")
SIGMOID = define(
    "sigmoid",
    floating,
    lambda c, g: g * c.output() * (1 - c.output()),
    saves="outputs",
    decomposition=in_float32(like="sigmoid")(lambda x: 1 / (1 + EXP(-x))),
)
RELU_GRAD = gradient_op("relu_grad", lambda result, grad: where(result > 0, grad, 0))
RELU = define(
    "relu",
    floating,
    lambda c, g: RELU_GRAD(c.output(), g),
    selects=True,
    saves="outputs",
    decomposition=lambda x: maximum(x, 0),
)


def _leaked(x: Tensor, values: Tensor, slope: float) -> Tensor:
    return where(x < 0, values * slope, values)


LEAKY_RELU = built_in(
    Op(
        "oarlock.leaky_relu",
        floating,
        lambda c, g: [_leaked(c.input(0), g, **c.attributes)],
        saves="copies",
        traits={"inlined"},
        decomposition=lambda x, *, slope: _leaked(x, x, slope),
    )
)


@named
def pow(x: Operand, y: Operand) -> Tensor:
    """`x` to the power of `y`."""
    if isinstance(x, Tensor) and isinstance(y, int | float | np.number):
        if not is_float(x.dtype) and isinstance(y, int | np.integer):
            return POWER(*operands(x, y))
        x = as_float(x)
        if y == 2 or (y == 3 and not is_narrow(x.dtype)):
            return square(x) if y == 2 else square(x) * x
        return POW(x, exponent=float(y))
    return binary(POWER, *operands(x, y, True))


@named
def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return SQRT(as_float(x))


@named
def exp(x: Tensor) -> Tensor:
    """e to the power of `x`."""
    return _apply_saving_output(EXP, x)


@named
def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    return _apply_saving_output(EXPM1, x)


@named
def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return LOG(as_float(x))


@named
def log1p(x: Tensor) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return LOG1P(as_float(x))


@named
def sin(x: Tensor) -> Tensor:
    """The sine."""
    return SIN(as_float(x))


@named
def cos(x: Tensor) -> Tensor:
    """The cosine."""
    return COS(as_float(x))


@named
def atan2(x: Operand, y: Operand) -> Tensor:
    """The angle whose tangent is `x / y`, from -π to π."""
    return binary(ATAN2, *map(as_float, operands(x, y, True)))


@named
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _apply_saving_output(TANH, x)


@named
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return ERF(as_float(x))


@named
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _apply_saving_output(SIGMOID, x)


@named
def floor(x: Tensor) -> Tensor:
    """Rounded down. Its gradient is zero."""
    return FLOOR(x) if is_float(x.dtype) else x.clone()
