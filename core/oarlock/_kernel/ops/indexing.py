"""Ops that take parts of tensors, and put parts together."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from oarlock._kernel.dtypes import bool_
from oarlock._kernel.op import Op, built_in
from oarlock._kernel.ops.movement import RESHAPE
from oarlock._kernel.shapes import Dim, Size, Spec, as_axis, same_spec

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock._kernel.autograd.graph import GradientContext
    from oarlock._kernel.tensor import Tensor


def _fixed_size(spec: Spec, axis: int) -> int:
    size = spec.shape[as_axis(axis, len(spec.shape))]
    if isinstance(size, Dim):
        raise ValueError(f"cannot cut or join {spec} along axis {axis}; declare a fixed size for that axis")
    return size


def _with_size(spec: Spec, axis: int, size: Size) -> Spec:
    return Spec((*spec.shape[:axis], size, *spec.shape[axis + 1 :]), spec.dtype)


def _sliced(x: Spec, *, axis: int, start: int, stop: int | None, step: int) -> Spec:
    return _with_size(x, axis, len(range(_fixed_size(x, axis))[start:stop:step]))


def _unsliced(x: Spec, *, axis: int, start: int, stop: int | None, step: int, size: int) -> Spec:
    return _with_size(x, axis, size)


def _slice_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    size = context.input_specs[0].shape[context.attributes["axis"]]
    return [UNSLICE(grad, size=size, **context.attributes)]


def _unslice_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [SLICE(grad, **{name: value for name, value in context.attributes.items() if name != "size"})]


def _parts(x: Spec, *, axis: int, sizes: tuple[int, ...]) -> list[Spec]:
    if sum(sizes) != _fixed_size(x, axis) or min(sizes) < 0:
        raise ValueError(f"cannot split axis {axis} of {x} into parts of {list(sizes)}")
    return [_with_size(x, axis, size) for size in sizes]


def _joined(*parts: Spec, axis: int) -> Spec:
    first = parts[0]
    for part in parts[1:]:
        if not same_spec(_with_size(first, axis, 0), _with_size(part, axis, 0)):
            raise ValueError(f"cannot join {first} and {part} along axis {axis}; all else must match")
    return _with_size(first, axis, sum(_fixed_size(part, axis) for part in parts))


def _split_gradient(context: GradientContext, *grads: Tensor) -> list[Tensor]:
    return [concat(grads, context.attributes["axis"])]


def _concat_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    axis = context.attributes["axis"]
    return split(grad, [_fixed_size(spec, axis) for spec in context.input_specs], axis)


def _one_hot(labels: Spec, *, classes: int) -> Spec:
    if labels.dtype.kind not in "iu":
        raise TypeError(f"class labels must be integers, not {labels.dtype}; use .astype('int64')")
    if classes < 1:
        raise ValueError(f"there must be at least one class, not {classes}")
    return Spec((*labels.shape, classes), bool_)


SLICE = built_in(Op("slice", _sliced, _slice_gradient, saves="nothing", traits={"view"}))
UNSLICE = built_in(Op("unslice", _unsliced, _unslice_gradient, saves="nothing"))
SPLIT = built_in(Op("split", _parts, _split_gradient, saves="nothing", traits={"view"}))
CONCAT = built_in(Op("concat", _joined, _concat_gradient, saves="nothing"))
ONE_HOT = built_in(Op("one_hot", _one_hot))


def split(x: Tensor, num_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut `x` into a number of equal parts, or into parts of given sizes, one of which may be -1."""
    total = _fixed_size(x.spec, axis)
    if isinstance(num_or_sections, int):
        if num_or_sections < 1:
            raise ValueError(f"cannot split a tensor into {num_or_sections} parts")
        sizes = [total // num_or_sections] * num_or_sections
    else:
        sizes = [total - sum(num_or_sections) - 1 if size == -1 else int(size) for size in num_or_sections]
    return SPLIT.apply(x, axis=as_axis(axis, x.ndim), sizes=tuple(sizes))


def concat(x: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis."""
    if not x:
        raise ValueError("concat needs at least one tensor")
    return CONCAT(*x, axis=as_axis(axis, x[0].ndim))


def getitem(x: Tensor, index: Any) -> Tensor:
    """Index with ints, slices, `None` and `...`."""
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        plain = item is None or item is ... or isinstance(item, slice)
        if not plain and (
            isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "ndim", 0) > 0
        ):
            raise TypeError(
                f"a tensor takes ints, slices, None and ... as indices, not {type(item).__name__}"
            )
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or items.count(...) > 1:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}")
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [slice(None)] * spare

    shape: list[Size] = []
    axes = iter(range(x.ndim))
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis = next(axes)
        if item != slice(None):
            x = _take_range(x, axis, item)
        if isinstance(item, slice):
            shape.append(x.shape[axis])
    return RESHAPE(x, shape=tuple(shape))


def _take_range(x: Tensor, axis: int, item: Any) -> Tensor:
    size = _fixed_size(x.spec, axis)
    if not isinstance(item, slice):
        if not -size <= operator.index(item) < size:
            raise IndexError(f"index {item} is out of range for axis {axis} of a tensor of shape {x.shape}")
        item = slice(item % size, item % size + 1)
    taken = range(size)[item] or range(0)
    return SLICE(
        x, axis=axis, start=taken.start, stop=None if taken.stop < 0 else taken.stop, step=taken.step
    )
