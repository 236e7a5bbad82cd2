"""Shapes, bounds and counts that a graph computes from its data. A plan stops to read each, and goes on."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import Size, find_op, sizes_from
from oarlock.extension.programs import is_symbolic
from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._sizes import Sizes, items_of

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_COUNTS = ("shape", "repeats", "split", "k", "depth", "sizes")
_BOUNDS = ("starts", "ends", "pads")
_FARTHEST = 2**40  # a bound beyond any axis, which stands for "to the end"


class DataSizes:
    """The sizes found so far in one translation. A tensor is read once, so that its sizes stay equal."""

    def __init__(self) -> None:
        self._parts: dict[Tensor, Sequence[Tensor | Sizes]] = {}
        self._found: dict[tuple[Tensor, bool], list[Size]] = {}

    def note_join(self, joined: Tensor, parts: Sequence[Tensor | Sizes]) -> None:
        """So that the other sizes of a shape stay known when one of them depends on the data."""
        if joined.ndim == 1 and joined.dtype.kind == "i":
            self._parts[joined] = parts

    def argument(self, name: str, value: Tensor) -> list[Size]:
        """For the input that a converter calls `name`."""
        if name not in _COUNTS + _BOUNDS:
            raise UnsupportedModelError(f"its input {name!r} depending on the data")
        pairs = zip(self._known(value), self._read(value, is_signed=name in _BOUNDS), strict=True)
        return [found if known is None else known for known, found in pairs]

    def new_shape(self, x: Tensor, shape: Tensor, attributes: Mapping[str, Any]) -> list[Size]:
        """That of a `Reshape`, whose 0 and -1 may also come from the data."""
        known, own = self._known(shape), [*x.spec.shape, *[0] * _count(shape)]
        wanted = shape.astype("int64")
        if not attributes.get("allowzero"):
            wanted = oarlock.where(wanted == 0, oarlock.to_tensor(own[: len(known)], "int64"), wanted)
            known = [own[axis] if size == 0 else size for axis, size in enumerate(known)]
        others = oarlock.full([], 1, "int64")
        for size in oarlock.where(wanted == -1, 1, wanted).unbind():
            others = others * size
        rest = oarlock.full([], math.prod(x.spec.shape), "int64") // oarlock.maximum(others, 1)
        found = sizes_from(_checked(oarlock.where(wanted == -1, rest, wanted)))
        return [new if size is None or size == -1 else size for size, new in zip(known, found, strict=True)]

    def _known(self, value: Tensor | Sizes) -> list[Size | None]:
        if isinstance(value, Sizes) or not is_symbolic(value):
            return list(items_of(value).flat)
        if value in self._parts:
            return [size for part in self._parts[value] for size in self._known(part)]
        return [None] * _count(value)

    def _read(self, value: Tensor, is_signed: bool) -> list[Size]:
        if (value, is_signed) not in self._found:
            count = _count(value)
            numbers = value.astype("int64").reshape([count]).clip(-_FARTHEST, _FARTHEST)
            sizes = sizes_from(oarlock.concat([numbers, -numbers]) if is_signed else _checked(numbers))
            below = sizes[count:] or [0] * count
            self._found[value, is_signed] = [sizes[index] - below[index] for index in range(count)]
        return self._found[value, is_signed]


def _checked(counts: Tensor) -> Tensor:
    """The only row of a table, which a negative count puts out of reach."""
    row, problem = (counts < 0).any().astype("int64"), "the model computes a negative size from these inputs"
    return find_op("gather")(counts.unsqueeze(0), row, axis=0, wraps=False, problem=problem)


def _count(value: Tensor) -> int:
    if not isinstance(count := math.prod(value.spec.shape), int):
        raise UnsupportedModelError("a list of sizes whose length is only known when the model runs")
    return count
