"""Element types. They are NumPy's dtype objects, whatever the backend."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from oarlock._kernel.state import process

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = DType | str | type

bool_: DType = np.dtype("bool")
uint8: DType = np.dtype("uint8")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

_FLOATS = frozenset({bfloat16, float16, float32, float64})
_SUPPORTED = {
    one: one for one in (bool_, uint8, int8, int16, int32, int64, bfloat16, float16, float32, float64)
}


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a floating-point type. Its `kind` does not tell for bfloat16."""
    return dtype in _FLOATS


def is_real(dtype: DType) -> bool:
    return dtype.kind in "biuf" or dtype == bfloat16


def as_dtype(dtype: DTypeLike | None) -> DType:
    """The supported dtype that `dtype` names; `None` means the default one."""
    try:
        found = np.dtype(process.default_dtype if dtype is None else dtype)
        return _SUPPORTED[found if found.isnative else found.newbyteorder()]
    except (KeyError, TypeError):
        names = ", ".join(one.name for one in _SUPPORTED)
        raise TypeError(f"dtype {dtype!r} is not supported; use one of {names}") from None


def get_default_dtype() -> str:
    """The dtype of new parameters, and of tensors made from Python floats."""
    return process.default_dtype


def set_default_dtype(d: DTypeLike) -> None:
    """Choose the dtype of new parameters, and of tensors made from Python floats."""
    if not is_float(as_dtype(d)):
        raise TypeError(f"the default dtype must be a floating-point one, not {as_dtype(d)}")
    process.default_dtype = as_dtype(d).name


def finfo(dtype: DTypeLike) -> Any:
    """The limits of a floating-point dtype: `min`, `max`, `eps` and so on."""
    return ml_dtypes.finfo(as_dtype(dtype))


def iinfo(dtype: DTypeLike) -> Any:
    """The limits of an integer dtype."""
    return np.iinfo(as_dtype(dtype))


def _rank(dtype: DType) -> int:
    return 2 if dtype in _FLOATS else int(dtype.kind != "b")


def _wider(first: DType, second: DType) -> DType:
    if _rank(first) != _rank(second):
        return max(first, second, key=_rank)
    if first.itemsize == second.itemsize:
        return float32 if first in _FLOATS else int16
    return first if first.itemsize > second.itemsize else second


def promote(first: DType, second: DType, scalars: tuple[bool, bool] = (False, False)) -> DType:
    """The dtype in which two tensors combine, as in Paddle.

    Only floats widen by themselves. A tensor without axes counts as a number, and combines with anything.
    """
    if first == second:
        return first
    if scalars[0] != scalars[1] and _rank(first) == _rank(second):
        return second if scalars[0] else first
    if any(scalars) or (first in _FLOATS and second in _FLOATS):
        return _wider(first, second)
    raise TypeError(f"cannot combine tensors of {first} and {second}; convert one with .astype()")


def promote_with_number(dtype: DType, number: object) -> DType:
    """The dtype in which a tensor and a Python number combine: the tensor's, unless the number needs more."""
    if dtype in _FLOATS or isinstance(number, bool):
        return dtype
    if isinstance(number, float):
        return as_dtype(None)
    return int64 if dtype.kind == "b" else dtype
