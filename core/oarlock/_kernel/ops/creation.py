"""Making tensors: from data, filled with a number, or random."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock._kernel import tensor as tensors
from oarlock._kernel.dtypes import DType, DTypeLike, as_dtype, float32, float64
from oarlock._kernel.op import Op, built_in
from oarlock._kernel.plugins.backends import Place, device_name, open_device
from oarlock._kernel.shapes import Dim, Shape, Size, Spec, as_shape, resolve
from oarlock._kernel.state import process
from oarlock._kernel.static.modes import recording_program
from oarlock._kernel.storage import Storage

if TYPE_CHECKING:
    from collections.abc import Iterable

    from numpy.typing import NDArray

    from oarlock._kernel.tensor import Tensor


def storage_from_numpy(array: NDArray[Any], device: str) -> Storage:
    """Hand `array` over to a device. The caller must not edit it afterwards."""
    spec = Spec(array.shape, as_dtype(array.dtype))
    return Storage(spec, open_device(device).backend.from_numpy(array), device)


def to_tensor(
    data: object, dtype: DTypeLike | None = None, place: Place | str | None = None, stop_gradient: bool = True
) -> Tensor:
    """A tensor with a copy of `data`. Arrays keep their dtype, and Python floats become float32."""
    array = np.array(data, order="C")
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"cannot make a tensor from {type(data).__name__} of {array.dtype}; pass real numbers"
        )
    if dtype is None:
        has_own_dtype = hasattr(data, "dtype") or hasattr(_first_element(data), "dtype")
        dtype = float32 if array.dtype == float64 and not has_own_dtype else array.dtype
    array = array.astype(as_dtype(dtype), copy=False)
    tensor = tensors.Tensor._wrap(storage_from_numpy(array, device_name(place)))
    tensor.stop_gradient = stop_gradient
    return tensor


def _first_element(data: object) -> object:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return data


def _filled(*, shape: Shape, dtype: DType, value: float | Dim) -> Spec:
    return Spec(as_shape(shape), dtype)


def _random(*, shape: Shape, dtype: DType, **distribution: float) -> Spec:
    if dtype.kind != "f":
        raise TypeError(f"random numbers need a floating-point dtype, not {dtype}")
    return Spec(as_shape(shape), dtype)


def _spread_scalar(*, shape: Shape, dtype: DType, value: float | Dim) -> Tensor:
    scalar = FULL(shape=(), dtype=dtype, value=value) if shape else to_tensor(value, dtype)
    return scalar.broadcast_to(shape)


FULL = built_in(Op("full", _filled, decomposition=_spread_scalar))
UNIFORM = built_in(Op("uniform", _random, traits={"random"}))
NORMAL = built_in(Op("normal", _random, traits={"random"}))


def full(shape: Iterable[Size], fill_value: float | Dim, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor with `fill_value` everywhere; float32 unless told otherwise."""
    if isinstance(fill_value, np.generic):
        fill_value = fill_value.item()
    if not isinstance(fill_value, int | float | Dim):
        raise TypeError(f"fill_value must be a number, not {type(fill_value).__name__}")
    return FULL(shape=as_shape(shape), dtype=as_dtype(dtype), value=fill_value)


def full_on(device: str, spec: Spec, value: float | Dim) -> Tensor:
    """`full`, beside a tensor that may not be on the current device."""
    if isinstance(value, Dim) or recording_program() is not None or (spec.shape and device == process.device):
        return FULL(shape=spec.shape, dtype=spec.dtype, value=value)
    array = np.full(resolve(spec.shape, {}), value, spec.dtype) if spec.shape else np.array(value, spec.dtype)
    return tensors.Tensor._wrap(Storage(spec, open_device(device).backend.from_numpy(array), device))


def zeros(shape: Iterable[Size], dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Iterable[Size], dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype)


def zeros_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros in the shape of `x`."""
    return _like(x, 0, dtype)


def ones_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Ones in the shape of `x`."""
    return _like(x, 1, dtype)


def _like(x: Tensor, value: int, dtype: DTypeLike | None) -> Tensor:
    spec = x.spec if dtype is None else Spec(x.spec.shape, as_dtype(dtype))
    return full_on(x._storage.device, spec, value)


def uniform(
    shape: Iterable[Size], dtype: DTypeLike | None = None, min: float = -1.0, max: float = 1.0
) -> Tensor:
    """Random numbers, spread evenly from `min` to `max`."""
    return UNIFORM(shape=as_shape(shape), dtype=as_dtype(dtype), low=float(min), high=float(max))


def rand(shape: Iterable[Size], dtype: DTypeLike | None = None) -> Tensor:
    """Random numbers, spread evenly from 0 to 1."""
    return uniform(shape, dtype, 0.0, 1.0)


def randn(shape: Iterable[Size], dtype: DTypeLike | None = None) -> Tensor:
    """Random numbers from the standard normal distribution."""
    return NORMAL(shape=as_shape(shape), dtype=as_dtype(dtype))
