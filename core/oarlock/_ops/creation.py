"""Creating tensors: from data, from a constant, or from a range."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock._kernel.base.dims import Dim, Size, as_size, larger
from oarlock._kernel.base.dtypes import (
    DType,
    DTypeLike,
    as_dtype,
    bool_,
    float32,
    float64,
    int32,
    int64,
    is_float,
    is_real,
)
from oarlock._kernel.base.shapes import Spec, as_shape, require_sizes
from oarlock._kernel.base.state import current_device
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir.modes import recording_program
from oarlock._kernel.ir.op import Op, built_in
from oarlock._kernel.ir.primitives import FULL, full_on
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import BUILT_IN, Place, device_name, open_device
from oarlock._ops.arguments import named
from oarlock._ops.real_paddle import refuse_real_paddle

if TYPE_CHECKING:
    from collections.abc import Iterable

_USUAL_DTYPES = frozenset({float32, float64, int32, int64, bool_})


@functools.lru_cache(1024)
def _spec_of(shape: tuple[int, ...], dtype: DType) -> Spec:
    """Each batch gets the same object, which is then quick to find among the checked calls."""
    return Spec(shape, as_dtype(dtype))


def to_tensor(
    data: object, dtype: DTypeLike | None = None, place: Place | str | None = None, stop_gradient: bool = True
) -> Tensor:
    """A tensor with a copy of `data`. Arrays keep their dtype; lists are int64, or the default dtype."""
    program = recording_program()
    if type(data) is np.ndarray and dtype is None and place is None and data.dtype in _USUAL_DTYPES:
        device, tensor = current_device(), object.__new__(Tensor)
        spec = _spec_of(data.shape, data.dtype)
        tensor._storage = Storage(spec, open_device(device).backend.from_numpy(data.copy()), device)
        if program is not None:
            tensor._storage.literal_of = program._id
    elif program is not None and _is_symbolic(data):
        tensor = _from_symbols(data)
        tensor = tensor if dtype is None else tensor.astype(dtype).detach()
    else:
        array = np.array(data, order="C")
        if not is_real(array.dtype):
            raise TypeError(
                f"cannot make a tensor from {type(data).__name__} of {array.dtype}; pass real numbers"
            )
        if dtype is None and (hasattr(data, "dtype") or _all_tensors(data)):
            dtype = array.dtype
        elif dtype is None and not is_float(array.dtype):
            dtype = bool_ if array.dtype == bool_ else int64
        try:
            spec, device = Spec(array.shape, as_dtype(dtype)), device_name(place)
        except (TypeError, ValueError):
            refuse_real_paddle(dtype, place)
            raise
        storage = Storage(
            spec, open_device(device).backend.from_numpy(array.astype(spec.dtype, copy=False)), device
        )
        if program is not None:
            storage.literal_of = program._id
        tensor = Tensor._wrap(storage)
    tensor.stop_gradient = stop_gradient
    return tensor


def _all_tensors(data: object) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(isinstance(one, Tensor) for one in data)


def _is_symbolic(data: object) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_is_symbolic, data))
    return isinstance(data, Dim | Tensor)


def _from_symbols(data: Any) -> Tensor:
    if isinstance(data, list | tuple):
        parts = [to_tensor(item).unsqueeze(0) for item in data]
        return BUILT_IN["concat"](*parts, axis=0)
    return full([], data, int64) if isinstance(data, Dim) else data.detach().clone()


COUNT = built_in(Op("count", lambda *, size: Spec(require_sizes(as_shape(size)), int64)))
"""0, 1, 2 and so on."""


@named
def full(shape: Iterable[Size], fill_value: float | Dim | Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor with `fill_value` everywhere, in the default dtype unless that is a bool."""
    if isinstance(fill_value, np.generic):
        fill_value = fill_value.item()
    dtype = bool_ if dtype is None and isinstance(fill_value, bool) else as_dtype(dtype)
    if isinstance(fill_value, Tensor):
        return fill_value.detach().reshape([]).astype(dtype).broadcast_to(as_shape(shape))
    if not isinstance(fill_value, int | float | Dim):
        raise TypeError(f"fill_value must be a number, not {type(fill_value).__name__}")
    value = as_size(fill_value) if isinstance(fill_value, Dim) else fill_value
    return FULL(shape=as_shape(shape), dtype=dtype, value=value)


@named
def zeros(shape: Iterable[Size], dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


@named
def ones(shape: Iterable[Size], dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype)


@named
def full_like(x: Tensor, fill_value: float, dtype: DTypeLike | None = None) -> Tensor:
    """`fill_value` in the shape of `x`."""
    spec = x.spec if dtype is None else Spec(x.spec.shape, as_dtype(dtype))
    if type(fill_value) not in (int, float):
        return full(spec.shape, fill_value, spec.dtype)
    return full_on(x._storage.device, spec, fill_value)


@named
def zeros_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros in the shape of `x`."""
    return full_like(x, 0, dtype)


@named
def ones_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Ones in the shape of `x`."""
    return full_like(x, 1, dtype)


def _as_number(item: Any) -> Any:
    if isinstance(item, Tensor) and item._storage.known is not None:
        return item._storage.known
    return item.item() if hasattr(item, "item") else item


@named
def arange(start: Any = 0, end: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Tensor:
    """The range [start, end) in steps of `step`; int64 if all three are integers or free sizes."""
    start, end = (0, start) if end is None else (start, end)
    start, end, step = map(_as_number, (start, end, step))
    if not step:
        raise ValueError("arange needs a step other than 0")
    if any(isinstance(one, float) for one in (start, end, step)):
        counted = COUNT(size=max(0, math.ceil((end - start) / step))).astype(float64)
        return (counted * float(step) + float(start)).astype(as_dtype(dtype))
    counted = COUNT(size=larger(-((as_size(start) - as_size(end)) // step), 0))
    counted = counted if step == 1 else counted * step
    counted = counted if as_size(start) == 0 else counted + start
    return counted.astype(int64 if dtype is None else dtype)


@named
def linspace(start: float, stop: float, num: int, dtype: DTypeLike | None = None) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, both included."""
    return to_tensor(np.linspace(float(start), float(stop), int(num)), as_dtype(dtype))


@named
def eye(num_rows: Size, num_columns: Size | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Ones on the diagonal, and zeros elsewhere."""
    columns = arange(num_rows if num_columns is None else num_columns)
    return (arange(num_rows).unsqueeze(1) == columns).astype(as_dtype(dtype))
