"""A resize and its gradient, as one pass for each axis. The tables of taps are made for each shape."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock.extension.ops import Resampling, resize_tables
from oarlock_native._kernels.resampling import MOST_UNROLLED, blend_rows
from oarlock_native._lowering.formulas import later, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import address_of

if TYPE_CHECKING:
    from collections.abc import Hashable

    from numpy.typing import NDArray

    from oarlock.extension.programs import Node
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering


class _Table(NamedTuple):
    """A frame keeps the value of every formula, and so keeps these alive."""

    places: NDArray[np.int64]
    weights: NDArray[np.float32]


def _transposed(places: NDArray[Any], weights: NDArray[Any], length: int) -> _Table:
    """For each old element, the new ones that read it. A place of -1 fills a row up."""
    order = np.argsort(places, axis=None, kind="stable")
    rows, counts = places.take(order), np.bincount(places.ravel(), minlength=length)
    slots = np.arange(order.size) - (counts.cumsum() - counts)[rows]
    shape = length, counts.max(initial=0)
    table = _Table(np.full(shape, -1, np.int64), np.zeros(shape, np.float32))
    table.places[rows, slots], table.weights[rows, slots] = order // places.shape[1], weights.take(order)
    return table


@functools.lru_cache(maxsize=32)
def _tables(lengths: tuple[int, ...], axes: Any, method: Resampling, is_gradient: bool) -> list[_Table]:
    pairs = zip(resize_tables(lengths, axes, method), lengths, strict=True)
    return [
        _transposed(*table, length) if is_gradient else _Table(*map(np.ascontiguousarray, table))
        for table, length in pairs
    ]


def _unrolled(taps: int) -> int:
    return taps if taps <= MOST_UNROLLED else 0


class ResizeStep(Step):
    kind = "resize"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            node.op.name in ("oarlock.resize", "oarlock.resize_grad")
            and node.inputs[0].spec.dtype == "float32"
        )

    def launches(self, lowering: Lowering) -> list[Launch]:
        (given,), (result,), options = self.node.inputs, self.node.outputs, dict(self.node.attributes)
        is_gradient, axes = options.pop("lengths", None) is not None, options.pop("axes")
        lengths = tuple((result if is_gradient else given).spec.shape[axis] for axis, *_ in axes)
        known = (lowering.formulas.resolved(one) for one in (lengths, axes))
        tables = later(_tables, *known, Resampling(**options), is_gradient)
        shape, wanted = list(lowering.shape(given.spec.shape)), lowering.shape(result.spec.shape)
        source: Hashable = given
        launches = []
        for count, index in enumerate(range(len(axes))[:: 1 if is_gradient else -1], 1):
            axis, (places, weights) = axes[index][0], (tables[index][0], tables[index][1])
            length, shape[axis] = shape[axis], wanted[axis]
            outer, width, taps = prod(shape[:axis]), prod(shape[axis + 1 :]), later(np.size, places, 1)
            target = result if count == len(axes) else lowering.temporary(4 * prod(shape))
            kernel = blend_rows(lowering.target, 0 if is_gradient else later(_unrolled, taps), width == 1)
            launch = kernel.launch(
                lowering.tasks(outer * shape[axis] * taps * (width / 4 + 2), outer * shape[axis]),
                source=source,
                result=target,
                places=later(address_of, places),
                weights=later(address_of, weights),
                outer=outer,
                size=shape[axis],
                length=length,
                width=width,
                taps=taps,
            )
            launches.append(launch)
            source = target
        return launches
