"""Element types. They are NumPy's dtype objects, whatever the backend."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = DType | str | type

bool_: DType = np.dtype("bool")
uint8: DType = np.dtype("uint8")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

_SUPPORTED = {one: one for one in (bool_, uint8, int8, int16, int32, int64, float16, float32, float64)}


def as_dtype(dtype: DTypeLike | None) -> DType:
    """The supported dtype that `dtype` names; `None` means float32."""
    if dtype is None:
        return float32
    try:
        found = np.dtype(dtype)
        return _SUPPORTED[found if found.isnative else found.newbyteorder()]
    except (KeyError, TypeError):
        names = ", ".join(one.name for one in _SUPPORTED)
        raise TypeError(f"dtype {dtype!r} is not supported; use one of {names}") from None


def promote(first: DType, second: DType) -> DType:
    """The dtype in which two tensors combine. As in Paddle, only floats widen by themselves."""
    if first == second:
        return first
    if first.kind == second.kind == "f":
        return first if first.itemsize > second.itemsize else second
    raise TypeError(f"cannot combine tensors of {first} and {second}; convert one with .astype()")


def promote_with_number(dtype: DType, number: object) -> DType:
    """The dtype in which a tensor and a Python number combine: the tensor's, unless the number needs more."""
    if dtype.kind == "f" or isinstance(number, bool | np.bool_):
        return dtype
    if isinstance(number, float | np.floating):
        return float32
    return int64 if dtype.kind == "b" else dtype
