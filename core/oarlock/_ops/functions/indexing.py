"""`x[index]` and `x[index] = value`, by NumPy's rules. But as in Paddle, ints are applied first."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from oarlock._kernel.base.dims import Dim, Size, as_size
from oarlock._kernel.base.dtypes import bool_, int64
from oarlock._kernel.base.shapes import element_count, same_size
from oarlock._kernel.base.state import overriding, process, thread
from oarlock._kernel.ir.dispatch import device_apart
from oarlock._kernel.ir.primitives import RESHAPE
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.ir.views import as_view
from oarlock._kernel.plugins.backends import device_guard
from oarlock._ops.creation import arange, full, to_tensor
from oarlock._ops.elementwise import where
from oarlock._ops.gathering import GATHER, NONZERO, SCATTER
from oarlock._ops.inplace import edit
from oarlock._ops.movement import TRANSPOSE, require_shape
from oarlock._ops.real_paddle import refuse_real_paddle
from oarlock._ops.slicing import take_range
from oarlock._ops.strides import Strides, strides_of


def getitem(x: Tensor, index: Any) -> Tensor:
    """Index with ints, slices, `None`, `...`, and lists or tensors of integers or bools."""
    if process.has_other_devices and (device := device_apart([x])):
        with device_guard(device):
            return getitem(x, index)
    if x._sizes is not None and not x._storage.version and isinstance(index, int | slice):
        sizes = x._sizes[index]
        part = to_tensor(sizes, int64) if isinstance(sizes, list) else full([], sizes, int64)
        part._sizes = sizes if isinstance(sizes, list) else None
        return part
    selection = _Selection(x, index)
    if selection.picks:
        return selection.take(x)
    return as_view(x, selection.take, selection.put, selection.strides(x))


def setitem(x: Tensor, index: Any, value: object) -> None:
    """Replace what `x[index]` chooses by `value`, which is broadcast and converted to fit."""
    if process.has_other_devices and (device := device_apart([x])):
        with device_guard(device):
            setitem(x, index, value)
        return
    source = value.astype(x.dtype) if isinstance(value, Tensor) else to_tensor(value, x.dtype, x.place)
    source = source.clone() if value is x else source
    if isinstance(index, Tensor) and index.dtype == bool_ and element_count(source.spec.shape) == 1:
        # The result's size does not depend on the data this way, so a plan needs no pause.
        mask = RESHAPE(_checked_mask(index, x, 0), shape=index.spec.shape + (1,) * (x.ndim - index.ndim))
        edit(x, lambda old: where(mask, source.reshape([]), old))
        return
    selection = _Selection(x, index)
    edit(x, lambda old: selection.put(old, source))


class _Selection:
    """An index in three steps: slices, a reshape that drops and adds axes, and advanced indexing."""

    def __init__(self, x: Tensor, index: Any) -> None:
        items = _expand_index(
            x, [_as_item(item) for item in (index if isinstance(index, tuple) else [index])]
        )
        self.ranges: list[tuple[int, Any]] = []
        self.kept: list[int | None] = []  # for each axis after the reshape: the axis of x, or None if new
        self.picks: dict[int, Tensor] = {}  # by axis after the reshape
        axes = iter(range(x.ndim))
        for item in items:
            axis = None if item is None else next(axes)
            picks = isinstance(item, Tensor) and item.ndim > 0
            if picks:
                self.picks[len(self.kept)] = item
            elif axis is not None and not _is_full_slice(item):
                self.ranges.append((axis, item))
            if picks or item is None or isinstance(item, slice):
                self.kept.append(axis)

        # As in NumPy, advanced indices on non-adjacent axes move to the front.
        picked = list(self.picks)
        together = not picked or picked[-1] - picked[0] == len(picked) - 1
        self.axis = picked[0] if picked and together else 0
        self.order = None if together else (*picked, *(a for a in range(len(self.kept)) if a not in picked))

    def strides(self, x: Tensor) -> Strides:
        strides = list(strides_of(x))
        for axis, item in self.ranges:
            if isinstance(item, slice) and item.step is not None:
                strides[axis] *= operator.index(item.step)
        return tuple([1 if axis is None else strides[axis] for axis in self.kept])

    def _arranged(self, narrowed: Tensor) -> Tensor:
        shape = tuple(1 if axis is None else narrowed.spec.shape[axis] for axis in self.kept)
        # A view of a variable would cost a copy of it at its next update.
        arranged = narrowed if self.picks and shape == narrowed.spec.shape else RESHAPE(narrowed, shape=shape)
        return arranged if self.order is None else TRANSPOSE(arranged, order=self.order)

    def take(self, x: Tensor) -> Tensor:
        for axis, item in self.ranges:
            x = _narrow(x, axis, item)
        x = self._arranged(x)
        return GATHER(x, *self.picks.values(), axis=self.axis, wraps=True) if self.picks else x

    def put(self, x: Tensor, value: Tensor) -> Tensor:
        nested = [x]
        for axis, item in self.ranges:
            nested.append(_narrow(nested[-1], axis, item))
        innermost = nested.pop()
        part = self._arranged(innermost)
        rank = part.ndim - len(self.picks) + max((pick.ndim for pick in self.picks.values()), default=0)
        while value.ndim > rank and value.spec.shape[0] == 1:
            value = value.squeeze(0)
        if self.picks:
            part = SCATTER(part, value, *self.picks.values(), axis=self.axis, wraps=True)
        else:
            part = value.broadcast_to(part.spec.shape)
        if self.order is not None:
            part = TRANSPOSE(part, order=tuple(map(self.order.index, range(part.ndim))))
        part = RESHAPE(part, shape=innermost.spec.shape)
        for (axis, item), whole in zip(reversed(self.ranges), reversed(nested), strict=True):
            positions = _narrow(arange(whole.spec.shape[axis]), 0, item)
            part = SCATTER(whole, part, positions, axis=axis, wraps=False)
        return part


def _is_full_slice(item: object) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def _as_item(item: Any) -> Any:
    if isinstance(item, slice) and Tensor in map(type, bounds := (item.start, item.stop, item.step)):
        return slice(*[bound if bound is None else as_size(bound) for bound in bounds])
    if item is None or item is ... or isinstance(item, slice | Dim):
        return item
    if isinstance(item, list | tuple | range | np.ndarray):
        item = to_tensor(item, None if len(np.shape(item)) == 0 or len(item) else int64)
    if isinstance(item, Tensor):
        if item.dtype.kind in "iu" and not item.ndim:
            return item.clone()  # a view keeps it, and must not move when it is edited
        if item.dtype.kind in "iu" or (item.dtype == bool_ and item.ndim):
            return item
    elif isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    refuse_real_paddle(item)
    raise TypeError(
        "an index takes ints, slices, None, ..., and lists or tensors of integers or bools, "
        f"not {getattr(item, 'spec', type(item).__name__)}"
    )


def _expand_index(x: Tensor, items: list[Any]) -> list[Any]:
    """One item for each axis of `x`, and a `None` for each new axis."""

    def width(item: Any) -> int:
        is_mask = isinstance(item, Tensor) and item.dtype == bool_
        return item.ndim if is_mask else int(item is not None and item is not ...)

    spare, gaps = x.ndim - sum(map(width, items)), sum(item is ... for item in items)
    if spare < 0 or gaps > 1:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}")
    expanded: list[Any] = []
    for item in items if gaps else [*items, ...]:
        if isinstance(item, Tensor) and item.dtype == bool_:
            positions = NONZERO(_checked_mask(item, x, sum(one is not None for one in expanded)))
            expanded += [positions[:, axis] for axis in range(item.ndim)]
        else:
            expanded += [slice(None)] * spare if item is ... else [item]
    return expanded


def _checked_mask(mask: Tensor, x: Tensor, axis: int) -> Tensor:
    """`mask`, which must have the shape of the axes that it indexes."""
    shape = x.spec.shape[axis : axis + mask.ndim]
    with overriding(thread, requirements=[]):
        if len(shape) != mask.ndim or None in map(same_size, shape, mask.spec.shape):
            raise IndexError(
                f"a mask of shape {mask.shape} does not fit the axes {list(shape)} that it indexes"
            )
    return require_shape(mask, shape, "a mask must have the shape of the axes that it indexes")


def _narrow(x: Tensor, axis: int, item: slice | Size | Tensor) -> Tensor:
    """A range of one axis. A number gives a range of one."""
    if isinstance(item, slice):
        return take_range(x, axis, item)
    size = x.spec.shape[axis]
    if isinstance(size, Dim) or not isinstance(item, int):
        return GATHER(x, full([1], item, int64), axis=axis, wraps=True)
    if not -size <= item < size:
        raise IndexError(f"index {item} is out of range for axis {axis} of a tensor of shape {x.shape}")
    return take_range(x, axis, slice(item % size, item % size + 1))
