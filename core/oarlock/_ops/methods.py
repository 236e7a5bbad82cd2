"""Tensor's methods that need ops or autograd. Importing this module puts them on the class."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from oarlock._kernel.autograd import engine, leaves
from oarlock._kernel.autograd.events import RetainGradient, retaining_link
from oarlock._kernel.base.dtypes import bool_, is_float
from oarlock._kernel.base.state import thread
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import Place, device_name
from oarlock._ops import (
    creation,
    elementwise,
    exchange,
    inplace,
    linalg,
    maths,
    movement,
    random,
    reduction,
    row_sparse,
    slicing,
)
from oarlock._ops.functions import indexing, logic, products, selecting, shaping, sorting, statistics
from oarlock._ops.functions import maths as formulas
from oarlock._ops.places import CUDAPlace
from oarlock._ops.real_paddle import given_to_real_paddle, refuse_real_paddle

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock._kernel.base.hook_lists import HookHandle, HookList
    from oarlock._ops.elementwise import Operand

    Unary = Callable[[Any], Tensor]
    Binary = Callable[[Any, Operand], Tensor]


def _operator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An operator takes no `name=`, so it skips the `named` wrapper."""
    return getattr(function, "__wrapped__", function)


def _reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    bare = _operator(function)
    return lambda self, other: bare(other, self)


def _incomparable(other: object) -> Any:
    refuse_real_paddle(other, kinds=("Tensor",))
    return NotImplemented


def _for_bools(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        for operand in operands:
            if getattr(operand, "dtype", np.dtype(type(operand))) != bool_:
                raise TypeError("&, |, ^ and ~ take bools only; compare first, or use the logical_ functions")
        return function(*operands)

    return method


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def method(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
        def compute(old: Tensor) -> Tensor:
            result = function(old, *[old if one is self else one for one in arguments], **options)
            return result.astype(old.dtype) if is_float(old.dtype) else result

        return inplace.edit(self, compute)

    return method


def _reshaping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def method(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return inplace.reshape_in_place(self, lambda old: function(old, *arguments, **options))

    return method


class TensorMethods:
    def __init__(self: Any, data: object) -> None:
        self._storage = creation.to_tensor(data, None if hasattr(data, "dtype") else "float32")._storage

    # Gradients

    @property
    def grad(self: Any) -> Tensor | Any:  # not `| None`, which would make every use a type error
        """The accumulated gradient or `None`. In a Program it is symbolic, except in a plan's hook."""
        return leaves.get_grad(self)

    @grad.setter
    def grad(self: Any, grad: Tensor | None) -> None:
        if grad is not None and getattr(grad, "spec", None) != self.spec:
            given = getattr(grad, "spec", type(grad).__name__)
            raise ValueError(f"the gradient of {self.name} must be a Tensor of {self.spec}, not {given}")
        if grad is not None and id(self) in thread.unreached:
            raise RuntimeError(
                f"this plan's backward does not reach {self.name}, so the plan would not use this gradient; "
                "add 0 times its sum to the loss"
            )
        leaves.set_grad(self, grad)

    def gradient(self) -> Any:
        """`.grad` as a NumPy array, or `None`."""
        return None if self.grad is None else self.grad.numpy()

    clear_grad = clear_gradient = leaves.clear_grad
    backward = engine.backward

    def register_hook(self: Any, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
        """Call `hook(grad)` with this tensor's summed gradient. A result replaces the gradient."""
        if self.stop_gradient:
            raise RuntimeError(
                f"{self.name} has stop_gradient=True, so its hook would never fire; set it to False first"
            )
        hooks: HookList = self._gradient_hooks()
        return hooks.add(hook)

    def retain_grads(self: Any) -> None:
        """Keep this interior tensor's gradient in `.grad`, as the hooks registered so far leave it."""
        if not self.stop_gradient and not self.is_leaf and not retaining_link(self._gradient_hooks()):
            self._gradient_hooks().add(RetainGradient(self))

    def register_reduce_hook(self: Any, hook: Callable[[], object]) -> HookHandle:
        """Call `hook()` once in each backward, after this leaf's `.grad` has been updated."""
        if self.stop_gradient or not self.is_leaf:
            raise ValueError(
                f"a reduce hook needs a leaf with stop_gradient=False, and {self.name} is "
                + ("frozen" if self.is_leaf else "the result of an op; use register_hook")
            )
        hooks: HookList = self._own_reduce_hooks()
        return hooks.add(hook)

    # Operators

    __add__: ClassVar[Binary] = _operator(elementwise.add)
    __sub__: ClassVar[Binary] = _operator(elementwise.subtract)
    __mul__: ClassVar[Binary] = _operator(elementwise.multiply)
    __truediv__: ClassVar[Binary] = _operator(elementwise.divide)
    __floordiv__: ClassVar[Binary] = _operator(elementwise.floor_divide)
    __mod__: ClassVar[Binary] = _operator(elementwise.remainder)
    __pow__: ClassVar[Binary] = _operator(maths.pow)
    __matmul__: ClassVar[Binary] = _operator(linalg.matmul)
    __radd__: ClassVar[Binary] = _reflected(elementwise.add)
    __rsub__: ClassVar[Binary] = _reflected(elementwise.subtract)
    __rmul__: ClassVar[Binary] = _reflected(elementwise.multiply)
    __rtruediv__: ClassVar[Binary] = _reflected(elementwise.divide)
    __rfloordiv__: ClassVar[Binary] = _reflected(elementwise.floor_divide)
    __rmod__: ClassVar[Binary] = _reflected(elementwise.remainder)
    __rpow__: ClassVar[Binary] = _reflected(maths.pow)
    __rmatmul__: ClassVar[Binary] = _reflected(linalg.matmul)
    __lt__: ClassVar[Binary] = _operator(elementwise.less_than)
    __le__: ClassVar[Binary] = _operator(elementwise.less_equal)
    __gt__: ClassVar[Binary] = _operator(elementwise.greater_than)
    __ge__: ClassVar[Binary] = _operator(elementwise.greater_equal)
    __and__: ClassVar[Binary] = _for_bools(logic.logical_and)
    __rand__: ClassVar[Binary] = __and__
    __or__: ClassVar[Binary] = _for_bools(logic.logical_or)
    __ror__: ClassVar[Binary] = __or__
    __xor__: ClassVar[Binary] = _for_bools(logic.logical_xor)
    __rxor__: ClassVar[Binary] = __xor__
    __invert__: ClassVar[Unary] = _for_bools(logic.logical_not)
    __neg__: ClassVar[Unary] = _operator(elementwise.neg)
    __abs__: ClassVar[Unary] = _operator(elementwise.abs)
    __pos__: ClassVar[Unary] = _operator(elementwise.clone)
    __setitem__ = indexing.setitem
    __getitem__ = indexing.getitem

    def __eq__(self: Any, other: object) -> Tensor:  # type: ignore[override]
        return elementwise.equal(self, other) if elementwise.is_operand(other) else _incomparable(other)

    def __ne__(self: Any, other: object) -> Tensor:  # type: ignore[override]
        return elementwise.not_equal(self, other) if elementwise.is_operand(other) else _incomparable(other)

    __hash__ = object.__hash__

    # Functions

    add = elementwise.add
    subtract = elementwise.subtract
    multiply = elementwise.multiply
    divide = elementwise.divide
    floor_divide = elementwise.floor_divide
    remainder = mod = elementwise.remainder
    neg = elementwise.neg
    abs = elementwise.abs
    pow = maths.pow
    matmul = linalg.matmul
    where = elementwise.where
    cast = astype = elementwise.cast
    broadcast_to = expand = movement.broadcast_to
    max = amax = reduction.max
    min = amin = statistics.min
    equal = elementwise.equal
    not_equal = elementwise.not_equal
    less_than = elementwise.less_than
    less_equal = elementwise.less_equal
    greater_than = elementwise.greater_than
    greater_equal = elementwise.greater_equal
    maximum = elementwise.maximum
    minimum = elementwise.minimum
    square = elementwise.square
    clone = elementwise.clone
    sqrt = maths.sqrt
    exp = maths.exp
    expm1 = maths.expm1
    log = maths.log
    log1p = maths.log1p
    sin = maths.sin
    cos = maths.cos
    atan2 = maths.atan2
    tanh = maths.tanh
    erf = maths.erf
    sigmoid = maths.sigmoid
    floor = maths.floor
    reciprocal = formulas.reciprocal
    rsqrt = formulas.rsqrt
    log2 = formulas.log2
    log10 = formulas.log10
    logit = formulas.logit
    tan = formulas.tan
    asin = formulas.asin
    acos = formulas.acos
    atan = formulas.atan
    sinh = formulas.sinh
    cosh = formulas.cosh
    ceil = formulas.ceil
    trunc = formulas.trunc
    round = formulas.round
    sign = formulas.sign
    clip = formulas.clip
    scale = formulas.scale
    lerp = formulas.lerp
    nan_to_num = formulas.nan_to_num
    logical_and = logic.logical_and
    logical_or = logic.logical_or
    logical_xor = logic.logical_xor
    logical_not = logic.logical_not
    isnan = logic.isnan
    isinf = logic.isinf
    isfinite = logic.isfinite
    any = logic.any
    all = logic.all
    isclose = logic.isclose
    allclose = logic.allclose
    equal_all = logic.equal_all
    sum = reduction.sum
    mean = reduction.mean
    argmax = reduction.argmax
    cumsum = reduction.cumsum
    cumprod = reduction.cumprod
    argmin = statistics.argmin
    prod = statistics.prod
    median = statistics.median
    var = statistics.var
    std = statistics.std
    logsumexp = statistics.logsumexp
    count_nonzero = statistics.count_nonzero
    norm = statistics.norm
    mm = products.mm
    bmm = products.bmm
    dot = products.dot
    outer = products.outer
    trace = products.trace
    reshape = movement.reshape
    flatten = movement.flatten
    squeeze = movement.squeeze
    unsqueeze = movement.unsqueeze
    transpose = movement.transpose
    split = slicing.split
    flip = slicing.flip
    unbind = shaping.unbind
    unstack = shaping.unstack
    chunk = shaping.chunk
    expand_as = shaping.expand_as
    tile = shaping.tile
    repeat_interleave = shaping.repeat_interleave
    roll = shaping.roll
    moveaxis = shaping.moveaxis
    t = shaping.t
    strided_slice = shaping.strided_slice
    tril = shaping.tril
    triu = shaping.triu
    diagonal = shaping.diagonal
    diag = shaping.diag
    numel = shaping.numel
    gather = selecting.gather
    index_select = selecting.index_select
    gather_nd = selecting.gather_nd
    take_along_axis = selecting.take_along_axis
    index_sample = selecting.index_sample
    put_along_axis = selecting.put_along_axis
    scatter = selecting.scatter
    scatter_nd_add = selecting.scatter_nd_add
    index_add = selecting.index_add
    masked_fill = selecting.masked_fill
    masked_select = selecting.masked_select
    nonzero = selecting.nonzero
    argsort = sorting.argsort
    sort = sorting.sort
    topk = sorting.topk
    unique = sorting.unique

    @property
    def T(self: Any) -> Tensor:
        """The axes in reverse order."""
        return movement.transpose(self, range(self.ndim)[::-1])

    def dim(self: Any) -> int:
        return len(self.spec.shape)

    ndimension = dim

    contiguous = movement.contiguous

    def is_floating_point(self: Any) -> bool:
        return is_float(self.dtype)

    # In place

    set_value = inplace.set_value
    add_ = _in_place(elementwise.add)
    subtract_ = _in_place(elementwise.subtract)
    multiply_ = _in_place(elementwise.multiply)
    divide_ = _in_place(elementwise.divide)
    exp_ = _in_place(maths.exp)
    sqrt_ = _in_place(maths.sqrt)
    tanh_ = _in_place(maths.tanh)
    floor_ = _in_place(maths.floor)
    pow_ = _in_place(maths.pow)
    scale_ = _in_place(formulas.scale)
    clip_ = _in_place(formulas.clip)
    lerp_ = _in_place(formulas.lerp)
    reciprocal_ = _in_place(formulas.reciprocal)
    rsqrt_ = _in_place(formulas.rsqrt)
    ceil_ = _in_place(formulas.ceil)
    round_ = _in_place(formulas.round)
    masked_fill_ = _in_place(selecting.masked_fill)
    scatter_ = _in_place(selecting.scatter)
    index_add_ = _in_place(selecting.index_add)
    put_along_axis_ = _in_place(selecting.put_along_axis)
    tril_ = _in_place(shaping.tril)
    triu_ = _in_place(shaping.triu)
    reshape_ = _reshaping(movement.reshape)
    flatten_ = _reshaping(movement.flatten)
    squeeze_ = _reshaping(movement.squeeze)
    unsqueeze_ = _reshaping(movement.unsqueeze)
    fill_ = _in_place(creation.full_like)
    zero_ = _in_place(creation.zeros_like)
    copy_ = _in_place(lambda old, source, blocking=True: source.clone())
    uniform_ = _in_place(lambda old, min=0.0, max=1.0: random.uniform(old.shape, old.dtype, min, max))
    normal_ = _in_place(lambda old, mean=0.0, std=1.0: random.randn(old.shape, old.dtype) * std + mean)

    @property
    def data(self: Any) -> Tensor:
        """The same as `detach()`. Setting it is `set_value`."""
        detached: Tensor = self.detach()
        return detached

    @data.setter
    def data(self: Any, value: object) -> None:
        inplace.set_value(self, value)

    # Devices and other libraries

    def cpu(self: Any) -> Tensor:
        tensor: Tensor = self.to("cpu")
        return tensor

    def cuda(self: Any, device_id: int | None = None, blocking: bool = True) -> Tensor:
        tensor: Tensor = self.to("gpu" if device_id is None else CUDAPlace(device_id))
        return tensor

    def to(self: Any, *targets: Any, device: Any = None, dtype: Any = None) -> Tensor:
        """This tensor on a device, in a dtype, or both."""
        for target in targets:
            names_dtype = not isinstance(target, Place | str) or re.fullmatch(
                r"bool|b?float\d+|u?int\d+", str(target)
            )
            device, dtype = (device, target) if names_dtype else (target, dtype)
        tensor: Tensor = self if dtype is None else self.astype(dtype)
        stays = device is None or device_name(device) == tensor.place.device
        return tensor if stays else exchange.moved(tensor, device_name(device))

    def _grad_ivar(self) -> NoReturn:
        """Real Paddle's optimizers and gradient clipping ask for this."""
        raise given_to_real_paddle(type(self).__name__)

    _as_rows = row_sparse.as_rows
    __array_function__ = exchange.call_numpy
    __dlpack__ = exchange.to_dlpack

    def __dlpack_device__(self) -> tuple[int, int]:
        return exchange.HOST


for _name, _member in vars(TensorMethods).items():
    if _name not in ("__annotations__", "__dict__", "__doc__", "__module__", "__weakref__"):
        setattr(Tensor, _name, _member)
