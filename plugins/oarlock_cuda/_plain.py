"""The plain path, op by op: the NumPy plugin's kernels on CuPy, corrected where the two differ."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_cuda._rendering.fixed import random_code, seed_words, strided_grid
from oarlock_cuda._rendering.launch_sizes import THREADS
from oarlock_numpy import array_kernels

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock_cuda._card import Card
    from oarlock_hookspecs import Array, Kernel

# These only move elements, so they can take bfloat16 as bits.
_DATA_MOVEMENT = (
    "assign_rows broadcast_to concat copy gather reshape scatter slice split transpose unslice where"
)


def is_bfloat16(dtype: Any) -> bool:
    return bool(dtype.kind == "V")


def plain_kernels(card: Card) -> dict[str, Kernel]:
    xp = card.cupy
    shared = array_kernels(xp)
    kernels = shared | _dividing(xp, shared) | _scattering(xp, shared) | _reducing(shared)
    # CuPy's bfloat16 has gaps, batched products among them, so it is only ever converted.
    kernels = {
        name: (_as_bits if name in _DATA_MOVEMENT.split() else _as_float32)(kernel)
        for name, kernel in kernels.items()
    }
    return kernels | {"cast": _cast} | _creating(card)


def _each(results: Any, convert: Any) -> Any:
    if isinstance(results, list):
        return list(map(convert, results))
    return None if results is None else convert(results)


def _as_bits(kernel: Kernel) -> Kernel:
    def call(*arrays: Array, **attributes: Any) -> Any:
        dtype = next((array.dtype for array in arrays if is_bfloat16(array.dtype)), None)
        if dtype is None:
            return kernel(*arrays, **attributes)
        bits = [array.view("int16") if array.dtype == dtype else array for array in arrays]
        return _each(kernel(*bits, **attributes), lambda result: result.view(dtype))

    return call


def _as_float32(kernel: Kernel) -> Kernel:
    def call(*arrays: Array, **attributes: Any) -> Any:
        if not arrays or not is_bfloat16(dtype := arrays[0].dtype):
            return kernel(*arrays, **attributes)
        wide = [array.astype("float32") if array.dtype == dtype else array for array in arrays]
        return _each(
            kernel(*wide, **attributes), lambda one: one.astype(dtype) if one.dtype.kind == "f" else one
        )

    return call


def _cast(x: Array, *, dtype: Any) -> Array:
    if is_bfloat16(x.dtype) or is_bfloat16(dtype):
        x = x.astype("float32", copy=False)
    return x.astype(dtype)


def _dividing(xp: Any, shared: dict[str, Kernel]) -> dict[str, Kernel]:
    """CuPy rounds `x / y` before it takes the floor, which makes `1 // 0.1` ten, and not nine."""

    def signs_differ(rest: Array, y: Array) -> Array:
        return (rest != 0) & ((rest < 0) != (y < 0))

    def remainder(x: Array, y: Array) -> Array:
        if x.dtype.kind != "f":
            return shared["remainder"](x, y)
        rest = xp.fmod(x, y)
        return xp.where(signs_differ(rest, y), rest + y, rest)

    def floor_divide(x: Array, y: Array) -> Array:
        if x.dtype.kind != "f":
            return shared["floor_divide"](x, y)
        rest = xp.fmod(x, y)
        return xp.where(y == 0, x / y, xp.rint((x - rest) / y - signs_differ(rest, y)))

    return {"remainder": remainder, "floor_divide": floor_divide}


def _scattering(xp: Any, shared: dict[str, Kernel]) -> dict[str, Kernel]:
    def last_updates(x: Array, updates: Array, indices: Sequence[Array], axis: int) -> Array:
        """CuPy's threads race on a repeated index, so every occurrence is given the last one's update."""
        line: Array = 0
        for index, size in zip(indices, x.shape[axis:], strict=False):
            line = line * size + index.astype("int64") % max(size, 1)
        if line.size <= 1 or updates.size <= 1:
            return updates
        flat, before, after = line.reshape(-1), x.shape[:axis], x.shape[axis + len(indices) :]
        order = xp.argsort(flat)
        last = order.take(xp.searchsorted(flat.take(order), flat, side="right") - 1)
        spread = xp.broadcast_to(updates, shape := (*before, *line.shape, *after))
        return spread.reshape(*before, line.size, *after).take(last, axis).reshape(shape)

    def scatter(x: Array, updates: Array, *indices: Array, axis: int, wraps: bool) -> Array:
        return shared["scatter"](x, last_updates(x, updates, indices, axis), *indices, axis=axis, wraps=wraps)

    def assign_rows(variable: Array, values: Array, rows: Array) -> None:
        shared["assign_rows"](variable, last_updates(variable, values, [rows], 0), rows)

    def scatter_add(x: Array, updates: Array, *indices: Array, **options: Any) -> Array:
        if x.dtype.kind == "f" or x.dtype.itemsize >= 4:
            return shared["scatter_add"](x, updates, *indices, **options)
        wide = shared["scatter_add"](x.astype("int32"), updates.astype("int32"), *indices, **options)
        return wide.astype(x.dtype)  # no atomic addition is narrower

    return {"scatter": scatter, "assign_rows": assign_rows, "scatter_add": scatter_add}


def _reducing(shared: dict[str, Kernel]) -> dict[str, Kernel]:
    """Over no axes, or no elements, CuPy's reductions are not to be relied on."""

    def reduce(name: str, x: Array, *, axes: tuple[int, ...], keepdim: bool) -> Array:
        if name == "max" and 0 in (x.shape[axis] for axis in axes):
            raise ValueError("zero-size array to reduction operation maximum which has no identity")
        return shared[name](x, axes=axes, keepdim=keepdim) if axes else x.copy()

    def argmax(x: Array, *, axis: int, keepdim: bool) -> Array:
        """Of several NaNs, CuPy may give any, and not the first."""
        if x.dtype.kind == "f":
            x = ((x == reduce("max", x, axes=(axis,), keepdim=True)) | (x != x)).view("int8")
        return shared["argmax"](x, axis=axis, keepdim=keepdim)

    return {"argmax": argmax} | {name: functools.partial(reduce, name) for name in ("sum", "mean", "max")}


def _creating(card: Card) -> dict[str, Kernel]:
    def full(*, shape: tuple[int, ...], dtype: Any, value: float) -> Array:
        # Rounded on the host, and filled in as bits: -1e9 is a common mask, and -inf in float16.
        with np.errstate(over="ignore"):
            bits = np.full((), value, dtype).view(f"int{8 * dtype.itemsize}")[()]
        return card.cupy.full(shape, bits, bits.dtype).view(dtype)

    def random(
        name: str,
        *,
        shape: tuple[int, ...],
        dtype: Any,
        seed: int,
        own_seed: int | None = None,
        low: float = 0.0,
        high: float = 1.0,
    ) -> Array:
        """Not CuPy's generator, which is slow to seed, and would differ from the one in compiled plans."""
        seed = seed if own_seed is None else own_seed << 64 | seed % 2**64
        result, count = card.cupy.empty(shape, dtype), math.prod(shape)
        (kernel,) = card.kernels([random_code(name, dtype)])
        arguments = (result.data.ptr, count, *seed_words(seed), float(low), float(high))
        kernel((strided_grid(count),), (THREADS,), arguments)
        return result

    return {"full": full, **{name: functools.partial(random, name) for name in ("uniform", "normal")}}
