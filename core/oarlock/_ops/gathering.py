"""Ops that read and write at positions given by integer tensors, and ops that find such positions.

The index tensors broadcast together, and address neighbouring axes from `axis` on. A position out of range
is an error; a negative one counts from the end if the op `wraps`.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.dtypes import bool_, int64
from oarlock._kernel.base.shapes import Shape, Spec, broadcast_shapes, element_count, same_spec
from oarlock._kernel.ir.op import Op, built_in
from oarlock._kernel.ir.primitives import RESHAPE, full_on
from oarlock._ops.arguments import as_axis
from oarlock._ops.creation import arange
from oarlock._ops.elementwise import unbroadcast, where

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock._kernel.base.dims import Size
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor


def _index_shape(indices: Sequence[Spec]) -> Shape:
    for index in indices:
        if index.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, not {index.dtype}; use .astype('int64')")
    return functools.reduce(broadcast_shapes, (index.shape for index in indices))


def _infer_gather(x: Spec, *indices: Spec, axis: int, wraps: bool, problem: str | None = None) -> Spec:
    if not 0 <= axis <= len(x.shape) - len(indices):
        raise IndexError(f"too many indices for a tensor of shape {list(x.shape)}")
    return Spec((*x.shape[:axis], *_index_shape(indices), *x.shape[axis + len(indices) :]), x.dtype)


def _infer_scatter(x: Spec, updates: Spec, *indices: Spec, axis: int, wraps: bool) -> Spec:
    chosen = _infer_gather(x, *indices, axis=axis, wraps=wraps)
    fits = len(updates.shape) <= len(chosen.shape)
    if not fits or not same_spec(Spec(broadcast_shapes(chosen.shape, updates.shape), updates.dtype), chosen):
        raise ValueError(f"cannot put {updates} where the indices choose {chosen}")
    return x


def _indices_and_options(context: GradientContext, first: int) -> tuple[list[Tensor], dict[str, Any]]:
    indices = [context.input(number) for number in range(first, len(context.input_specs))]
    return indices, {name: context.attributes[name] for name in ("axis", "wraps")}


def _gather_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    indices, options = _indices_and_options(context, 1)
    zeros = full_on(grad._storage.device, context.input_specs[0], 0)
    return [SCATTER_ADD(zeros, grad, *indices, **options), *[None] * len(indices)]


def _scatter_add_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    indices, options = _indices_and_options(context, 2)
    shape = context.input_specs[1].shape
    for_updates = unbroadcast(GATHER(grad, *indices, **options), shape) if context.needs(1) else None
    return [grad, for_updates, *[None] * len(indices)]


def _scatter_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    indices, options = _indices_and_options(context, 2)
    for_x = SCATTER(grad, full_on(grad._storage.device, Spec((), grad.dtype), 0), *indices, **options)
    if not context.needs(1):
        return [for_x, None, *[None] * len(indices)]
    # With duplicate indices the last update wins, so scatter the updates' numbers to find the winners.
    chosen, start = GATHER(grad, *indices, **options), options["axis"]
    after = grad.ndim - start - len(indices)
    shape, flat = chosen.spec.shape[start : chosen.ndim - after], {**options, "axis": 0}
    numbers = RESHAPE(arange(element_count(shape)), shape=shape)
    last_writer = full_on(grad._storage.device, Spec(grad.spec.shape[start : grad.ndim - after], int64), 0)
    is_last = GATHER(SCATTER(last_writer, numbers, *indices, **flat), *indices, **flat) == numbers
    chosen = where(RESHAPE(is_last, shape=shape + (1,) * after), chosen, 0)
    return [for_x, unbroadcast(chosen, context.input_specs[1].shape), *[None] * len(indices)]


def _infer_one_hot(labels: Spec, *, classes: Size) -> Spec:
    if labels.dtype.kind not in "iu":
        raise TypeError(f"class labels must be integers, not {labels.dtype}; use .astype('int64')")
    if isinstance(classes, int) and classes < 1:
        raise ValueError(f"there must be at least one class, not {classes}")
    return Spec((*labels.shape, classes), bool_)


def _infer_argsort(x: Spec, *, axis: int, descending: bool) -> Spec:
    as_axis(axis, len(x.shape))
    return Spec(x.shape, int64)


def _infer_nonzero(x: Spec) -> Spec:
    unknown: Any = None
    return Spec((unknown, len(x.shape)), int64)


def _infer_sizes(counts: Spec) -> list[Spec]:
    if counts.dtype != int64 or len(counts.shape) != 1 or not isinstance(counts.shape[0], int):
        raise TypeError(f"sizes must be a fixed number of int64s, not {counts}")
    unknown: Any = None
    return [Spec((unknown, 0), bool_)] * counts.shape[0]


GATHER = built_in(Op("gather", _infer_gather, _gather_gradient))
"""`problem` replaces the message for a position out of range, which lets a composite check values."""
SCATTER = built_in(Op("scatter", _infer_scatter, _scatter_gradient))
"""With duplicate indices, the last update wins."""
SCATTER_ADD = built_in(Op("scatter_add", _infer_scatter, _scatter_add_gradient))
ONE_HOT = built_in(Op("one_hot", _infer_one_hot))
ARGSORT = built_in(Op("argsort", _infer_argsort))
"""Stable in both directions. NaN counts as the largest."""
NONZERO = built_in(Op("nonzero", _infer_nonzero, traits={"data_sized"}))
SIZES = built_in(Op("oarlock.sizes", _infer_sizes, traits={"data_sized"}))
"""For each count, an empty tensor with that many rows: none if it is negative."""


def sizes_from(counts: Tensor) -> list[Size]:
    """The elements of a vector as sizes, which in a Program are free. A negative one gives 0."""
    return [one.spec.shape[0] for one in SIZES.apply(counts)]
