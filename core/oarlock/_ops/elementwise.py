"""Elementwise arithmetic, comparison and selection, with broadcasting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np

from oarlock._kernel.base.dims import Dim, larger
from oarlock._kernel.base.dtypes import (
    DType,
    DTypeLike,
    as_dtype,
    bool_,
    finfo,
    float32,
    float64,
    is_float,
    is_narrow,
)
from oarlock._kernel.base.shapes import Requirement, Shape, Spec, broadcast_shapes
from oarlock._kernel.base.state import overriding, process, thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir.op import Op, built_in
from oarlock._kernel.ir.primitives import COPY, full_on
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import BUILT_IN
from oarlock._ops.arguments import named
from oarlock._ops.creation import to_tensor
from oarlock._ops.precision import run_widened, widened
from oarlock._ops.promotion import promote, promote_with_number
from oarlock._ops.real_paddle import refuse_real_paddle

if TYPE_CHECKING:
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock_hookspecs import Array

Operand: TypeAlias = "Tensor | float | Dim | np.generic | np.ndarray[Any, Any]"
Partial: TypeAlias = "Callable[[GradientContext, Tensor], Tensor] | None"

_NUMBERS = (int, float, Dim, np.generic)
_PROMOTION = Op("promotion", list)  # never run; see `converting_inputs`


def is_operand(item: object) -> TypeGuard[Operand]:
    return isinstance(item, (Tensor, np.ndarray, *_NUMBERS))


def operands(x: Operand, y: Operand, exact: bool = False) -> tuple[Tensor, Tensor]:
    """Two tensors of one dtype, from tensors, arrays or numbers.

    With `exact`, an operand that would be rounded to 16 bits is given as float32, for `binary`.
    """
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        if x._storage.spec.dtype is y._storage.spec.dtype:
            return x, y
        if (convert := thread.converter) is not None and x.ndim and y.ndim:
            with overriding(thread, converter=None):
                x, y = convert(_PROMOTION, (x, y))
        dtype = promote(x.dtype, y.dtype, (not x.ndim, not y.ndim))
        other = float32 if exact and is_narrow(dtype) else dtype
        return x if x.dtype == dtype else cast(x, other), y if y.dtype == dtype else cast(y, other)
    if (type(y) is float or type(y) is int) and isinstance(x, Tensor):
        dtype, device = x._storage.spec.dtype, x._storage.device
        if (dtype is float32 or dtype is float64) and not (thread.records or process.static_mode):
            spec, array = _number(y or repr(y), dtype, device, process.plugin_stamp)
            return x, Tensor._wrap(Storage(spec, array, device))
    if not isinstance(x, Tensor) and isinstance(y, Tensor):
        return operands(y, x, exact)[::-1]
    if not isinstance(x, Tensor) or not is_operand(y):
        refuse_real_paddle(x, y)
        raise TypeError(
            f"expected a Tensor with a Tensor, array or number, but got {type(x).__name__} and "
            f"{type(y).__name__}; use oarlock.to_tensor"
        )
    if isinstance(y, np.ndarray):
        if is_float(x.dtype) <= is_float(y.dtype):
            return operands(x, to_tensor(y, None, x.place), exact)
        return x, to_tensor(y, float32 if exact and is_narrow(x.dtype) else x.dtype, x.place)
    number: Any = y.item() if isinstance(y, np.generic) else y
    dtype = promote_with_number(x.dtype, number)
    x = x if dtype is x.dtype else cast(x, dtype)
    if dtype.itemsize == 2 and exact and is_narrow(dtype) and not _fits_16_bits(number):
        dtype = float32
    return x, full_on(x._storage.device, Spec((), dtype), number)


@functools.lru_cache(256)
def _number(value: float | str, dtype: DType, device: str, plugins: int) -> tuple[Spec, Array]:
    """An eager operand. A zero comes as text, since its two signs would be one key."""
    storage = full_on(device, Spec((), dtype), float(value) if isinstance(value, str) else value)._storage
    return storage.spec, storage.array


def _fits_16_bits(number: object) -> bool:
    return isinstance(number, int) and -256 <= number <= 256


def binary(op: Op, x: Tensor, y: Tensor) -> Tensor:
    """`op(x, y)`. A scalar is not rounded to a 16-bit operand's dtype; only the result is."""
    convert = thread.converter
    if x._storage.spec.dtype is y._storage.spec.dtype and convert is None:
        return op(x, y)
    with overriding(thread, converter=None):
        if x.dtype != y.dtype:
            narrow = x if is_narrow(x.dtype) else y
            dtype = (narrow if convert is None else convert(op, (narrow,))[0]).dtype
        else:
            converted = (x, y) if convert is None else convert(op, (x, y))
            dtype = converted[0].dtype
            x, y = (
                old if is_narrow(dtype) and not old.ndim and old.dtype == float32 else new
                for old, new in zip((x, y), converted, strict=True)
            )
        if x.dtype == y.dtype == dtype:
            return op(x, y)
        result = op(widened(x), widened(y))
        return cast(result, dtype) if is_float(result.dtype) else result


def _compare(op: Op, x: Operand, y: Operand) -> Tensor:
    if isinstance(y, float) and isinstance(x, Tensor) and x._storage.spec.dtype.itemsize == 2:
        y = _round_to_dtype(y, x.dtype)
    elif isinstance(x, float) and isinstance(y, Tensor) and y._storage.spec.dtype.itemsize == 2:
        x = _round_to_dtype(x, y.dtype)
    first, second = operands(x, y, True)
    return binary(op, first, second)


def _round_to_dtype(number: float, dtype: DType) -> float:
    """A 16-bit 0.1 equals 0.1. But a number out of the dtype's range does not become 0 or infinite."""
    if is_narrow(dtype):
        limits = finfo(dtype)
        if float(limits.smallest_normal) <= math.fabs(number) <= float(limits.max):
            return float(dtype.type(number))
    return number


def unbroadcast(grad: Tensor, shape: Shape) -> Tensor:
    """Sum `grad` over the axes along which a tensor of `shape` was broadcast."""
    wide = grad._storage.spec.shape
    if wide == shape:
        return grad
    if 1 in shape and len(wide) > len(shape) and is_narrow(grad.dtype):  # it may take two sums
        return cast(unbroadcast(widened(grad), shape), grad.dtype)
    if added := len(wide) - len(shape):
        grad = BUILT_IN["sum"](grad, axes=tuple(range(added)), keepdim=False)
    if wide[added:] == shape:
        return grad
    if stretched := [axis for axis, size in enumerate(shape) if size == 1 and wide[added + axis] != 1]:
        grad = grad.sum(axis=stretched, keepdim=True)
    pairs = zip(shape, wide[added:], strict=True)
    if thread.free_sizes_broadcast and any(isinstance(size, Dim) and size != got for size, got in pairs):
        return SUM_TO(grad, shape=shape)
    return grad


def _infer_sum_to(x: Spec, *, shape: Shape) -> Spec:
    if thread.requirements is not None:
        pairs = zip(shape, x.shape, strict=True)
        thread.requirements.extend(Requirement(*pair, kind="broadcast") for pair in pairs if len({*pair}) > 1)
    return Spec(shape, x.dtype)


def _decompose_sum_to(x: Tensor, *, shape: Shape) -> Tensor:
    """Reshapes each axis to [repeats, size] and sums the first; repeats is 1 unless it was broadcast."""
    pairs = [
        (1 if wide == size else wide // larger(size, 1), size)
        for wide, size in zip(x.spec.shape, shape, strict=True)
    ]
    cut = BUILT_IN["reshape"](x, shape=tuple(size for pair in pairs for size in pair))
    return BUILT_IN["sum"](cut, axes=tuple(range(0, cut.ndim, 2)), keepdim=False)


SUM_TO = built_in(
    Op(
        "oarlock.sum_to",
        _infer_sum_to,
        lambda context, grad: [grad.broadcast_to(context.input_specs[0].shape)],
        saves="nothing",
        decomposition=_decompose_sum_to,
    )
)
"""Sums along those free sizes of `shape` that a run makes 1."""


def same_type(*specs: Spec) -> Spec:
    result = specs[0]
    for spec in specs[1:]:
        if spec.dtype != result.dtype:
            raise TypeError(f"expected one dtype, but got {result.dtype} and {spec.dtype}; use .astype()")
        if spec.shape != result.shape:
            result = Spec(broadcast_shapes(result.shape, spec.shape), result.dtype)
    return result


def arithmetic(*specs: Spec) -> Spec:
    if specs[0].dtype.kind == "b":
        raise TypeError("arithmetic needs numbers, but the tensor is bool; convert it with .astype()")
    return same_type(*specs)


def floating(*specs: Spec, **attributes: object) -> Spec:
    if not is_float(specs[0].dtype):
        raise TypeError(f"expected floating-point numbers, but got {specs[0].dtype}; use .astype('float32')")
    return same_type(*specs)


def _infer_comparison(x: Spec, y: Spec) -> Spec:
    return Spec(same_type(x, y).shape, bool_)


def _infer_where(condition: Spec, x: Spec, y: Spec) -> Spec:
    if condition.dtype != bool_:
        raise TypeError(f"a condition must be bool, not {condition.dtype}; compare it with something")
    return same_type(x, y, Spec(condition.shape, x.dtype))


def define(
    name: str, infer: Callable[..., Spec], *partials: Partial, selects: bool = False, **options: Any
) -> Op:
    """An elementwise op, from one gradient function for each input.

    For 16-bit tensors the gradients compute in float32, unless the op only `selects` elements.
    """

    computes = options.get("saves") != "nothing" and not selects

    def gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
        if computes and grad._storage.spec.dtype.itemsize == 2:
            return run_widened(gradient, context, grad)
        return [
            unbroadcast(partial(context, grad), context.input_specs[index].shape)
            if partial is not None and context.needs(index)
            else None
            for index, partial in enumerate(partials)
        ]

    return built_in(Op(name, infer, gradient if partials else None, traits={"elementwise"}, **options))


def gradient_op(name: str, parts: Callable[..., Tensor]) -> Op:
    """A gradient rule as one eager op, which `parts(saved, grad, **attributes)` computes."""

    def infer(saved: Spec, grad: Spec, **attributes: object) -> Spec:
        return Spec(broadcast_shapes(saved.shape, grad.shape), grad.dtype)

    return built_in(Op(name, infer, traits={"inlined"}, decomposition=parts))


def _identity_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    return grad


def _negated_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    return -grad


def _true_branch_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    return where(context.input(0), grad, 0)


def _false_branch_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    return where(context.input(0), 0, grad)


def _abs_gradient(context: GradientContext, grad: Tensor) -> Tensor:
    return where(context.input(0) > 0, grad, where(context.input(0) < 0, -grad, 0))


def _extremum_gradient(winner: Tensor, loser: Tensor, grad: Tensor) -> Tensor:
    """A tie splits the gradient in half."""
    return where(winner == loser, grad * 0.5, where(winner > loser, grad, 0))


# In the rules, `c` is the context and `g` the gradient of the result.
ADD = define("add", arithmetic, _identity_gradient, _identity_gradient, saves="nothing")
SUBTRACT = define("subtract", arithmetic, _identity_gradient, _negated_gradient, saves="nothing")
MULTIPLY = define("multiply", arithmetic, lambda c, g: g * c.input(1), lambda c, g: g * c.input(0))
DIVIDE = define(
    "divide", floating, lambda c, g: g / c.input(1), lambda c, g: -g * (c.input(0) / c.input(1)) / c.input(1)
)
MAXIMUM = define(
    "maximum",
    arithmetic,
    lambda c, g: _extremum_gradient(c.input(0), c.input(1), g),
    lambda c, g: _extremum_gradient(c.input(1), c.input(0), g),
)
MINIMUM = define(
    "minimum",
    arithmetic,
    lambda c, g: _extremum_gradient(c.input(1), c.input(0), g),
    lambda c, g: _extremum_gradient(c.input(0), c.input(1), g),
)
WHERE = define("where", _infer_where, None, _true_branch_gradient, _false_branch_gradient, selects=True)
EQUAL = define("equal", _infer_comparison)
NOT_EQUAL = define("not_equal", _infer_comparison)
LESS_THAN = define("less_than", _infer_comparison)
LESS_EQUAL = define("less_equal", _infer_comparison)

CAST = define(
    "cast",
    lambda x, *, dtype: Spec(x.shape, dtype),
    lambda c, g: cast(g, c.input_specs[0].dtype),
    saves="nothing",
)
NEG = define("neg", arithmetic, _negated_gradient, saves="nothing")
ABS = define("abs", arithmetic, _abs_gradient, selects=True)
SQUARE = define("square", arithmetic, lambda c, g: g * (c.input(0) * 2), decomposition=lambda x: x * x)
FLOOR_DIVIDE = define("floor_divide", arithmetic)
REMAINDER = define("remainder", arithmetic, _identity_gradient, lambda c, g: -g * (c.input(0) // c.input(1)))


@named
def add(x: Operand, y: Operand) -> Tensor:
    """`x + y`. For bools, either."""
    x, y = operands(x, y, True)
    return WHERE(x, x, y) if x._storage.spec.dtype is bool_ else binary(ADD, x, y)


@named
def subtract(x: Operand, y: Operand) -> Tensor:
    """`x - y`."""
    return binary(SUBTRACT, *operands(x, y, True))


@named
def multiply(x: Operand, y: Operand) -> Tensor:
    """`x * y`. For bools, both."""
    x, y = operands(x, y, True)
    return WHERE(x, y, x) if x._storage.spec.dtype is bool_ else binary(MULTIPLY, x, y)


@named
def divide(x: Operand, y: Operand) -> Tensor:
    """`x / y`. Integers are divided as float32."""
    x, y = operands(x, y, True)
    return (
        binary(DIVIDE, x, y)
        if is_float(x._storage.spec.dtype)
        else DIVIDE(cast(x, float32), cast(y, float32))
    )


@named
def maximum(x: Operand, y: Operand) -> Tensor:
    """The larger of each pair, or NaN if either is. A tie splits the gradient."""
    return MAXIMUM(*operands(x, y))


@named
def minimum(x: Operand, y: Operand) -> Tensor:
    """The smaller of each pair, or NaN if either is. A tie splits the gradient."""
    return MINIMUM(*operands(x, y))


@named
def where(condition: Tensor, x: Operand | None = None, y: Operand | None = None) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere. With neither, `nonzero(condition, as_tuple=True)`."""
    if x is None or y is None:
        if x is not y:
            raise ValueError("where needs both x and y, or neither")
        positions: Any = condition.nonzero(as_tuple=True)
        return positions  # type: ignore[no-any-return]
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        x = to_tensor(x)
    return WHERE(condition, *operands(x, y))


@named
def equal(x: Operand, y: Operand) -> Tensor:
    """`x == y`."""
    return _compare(EQUAL, x, y)


@named
def not_equal(x: Operand, y: Operand) -> Tensor:
    """`x != y`."""
    return _compare(NOT_EQUAL, x, y)


@named
def less_than(x: Operand, y: Operand) -> Tensor:
    """`x < y`."""
    return _compare(LESS_THAN, x, y)


@named
def less_equal(x: Operand, y: Operand) -> Tensor:
    """`x <= y`."""
    return _compare(LESS_EQUAL, x, y)


@named
def greater_than(x: Operand, y: Operand) -> Tensor:
    """`x > y`."""
    return less_than(y, x)


@named
def greater_equal(x: Operand, y: Operand) -> Tensor:
    """`x >= y`."""
    return less_equal(y, x)


@named
def clone(x: Tensor) -> Tensor:
    """A copy that gradients flow through."""
    return COPY(x)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` as another dtype, or `x` itself if it has that dtype already."""
    try:
        wanted: DType = as_dtype(dtype)
    except TypeError:
        refuse_real_paddle(dtype)
        raise
    return x if x.dtype == wanted else CAST(x, dtype=wanted)


@named
def neg(x: Tensor) -> Tensor:
    """`-x`."""
    return NEG(x)


@named
def abs(x: Tensor) -> Tensor:
    """The absolute value. Its gradient at zero is zero."""
    return ABS(x)


@named
def square(x: Tensor) -> Tensor:
    """`x * x`."""
    return SQUARE(x)


@named
def floor_divide(x: Operand, y: Operand) -> Tensor:
    """`x // y`, rounded down."""
    return binary(FLOOR_DIVIDE, *[one.detach() for one in operands(x, y, True)])


@named
def remainder(x: Operand, y: Operand) -> Tensor:
    """`x % y`, with the sign of `y`."""
    return binary(REMAINDER, *operands(x, y, True))
