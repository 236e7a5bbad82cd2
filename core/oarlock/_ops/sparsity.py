"""n:m patterns, and the packed form of a weight that has one. Backends and model files share these."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock._kernel.plugins.backends import open_device

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from numpy.typing import NDArray

    from oarlock._kernel.base.storage import Storage
    from oarlock._kernel.ir.program import Node, Value

_BLOCK_VALUES = 1 << 17


@attrs.frozen
class NMPattern:
    """At most `keep` non-zeros in each group of `m` neighbours along `axis`. A short last group counts.

    If it is `paired`, outputs 2j and 2j + 1 keep the same positions. The outputs are the first other axis.
    """

    keep: int
    m: int
    axis: int = 0
    paired: bool = False

    def __attrs_post_init__(self) -> None:
        if not 0 < self.keep < self.m <= 256:
            raise ValueError(
                f"a pattern must keep from 1 to m - 1 of at most 256, not {self.keep} of {self.m}"
            )

    def __str__(self) -> str:
        return f"{'paired ' * self.paired}{self.keep}:{self.m}"

    @property
    def index_bits(self) -> int:
        """The bits that a position within a group takes."""
        return (self.m - 1).bit_length()

    def output_axis(self, ndim: int) -> int:
        """The axis along which outputs are paired, in a weight with `ndim` axes."""
        return int(self.axis % ndim == 0)

    def grouped(self, weight: NDArray[Any]) -> NDArray[Any]:
        """`weight` as `[groups, m, other axes...]`, padded with zeros."""
        leading = np.moveaxis(weight, self.axis, 0)
        if padding := -len(leading) % self.m:
            leading = np.concatenate([leading, np.zeros((padding, *leading.shape[1:]), weight.dtype)])
        return leading.reshape(len(leading) // self.m, self.m, *leading.shape[1:])

    def ungrouped(self, groups: NDArray[Any], size: int) -> NDArray[Any]:
        """The inverse of `grouped`, for a weight with `size` entries along the axis."""
        leading = groups.reshape(len(groups) * self.m, *groups.shape[2:])[:size]
        return np.ascontiguousarray(np.moveaxis(leading, 0, self.axis))

    def packed_shapes(self, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int]]:
        """The shapes of the values and the indices of a packed weight whose dense shape is `shape`."""
        if self.paired and len(shape) < 2:
            raise ValueError(f"a {self} weight needs an axis of outputs, but its shape is {list(shape)}")
        others = list(shape)
        values = (-(-others.pop(self.axis) // self.m), self.keep, *others)
        return values, (-(-math.prod(self.positions_shape(values)) * self.index_bits // 8),)

    def positions_shape(self, values_shape: Sequence[int]) -> tuple[int, ...]:
        """That of the stored positions. A pair of outputs has one set."""
        groups, keep, *others = values_shape
        return groups, keep, *([-(-others[0] // 2), *others[1:]] if self.paired else others)

    def occupied(self, weight: NDArray[Any]) -> NDArray[np.bool_]:
        """As `grouped`: where an output, or either output of a pair, has a non-zero."""
        present = self.grouped(weight != 0)
        if not self.paired:
            return present
        pairs = present[:, :, ::2].copy()
        pairs[:, :, : present.shape[2] // 2] |= present[:, :, 1::2]
        return pairs

    def for_each_output(self, positions: NDArray[Any], outputs: int) -> NDArray[Any]:
        """Stored positions, in the shape of the values."""
        return positions.repeat(2, axis=2)[:, :, :outputs] if self.paired else positions

    def blocks(self, weight: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """`weight` in views of a few groups. Packed one by one, they join up to the packed whole."""
        before = (slice(None),) * (self.axis % weight.ndim)
        for groups in _group_ranges(self.positions_shape(self.packed_shapes(weight.shape)[0])):
            yield weight[(*before, slice(groups.start * self.m, groups.stop * self.m))]

    def violations(self, weight: NDArray[Any]) -> int:
        """How many groups have too many non-zeros. A pair's group counts once."""
        counts = (self.occupied(block).sum(axis=1, dtype=np.uint16) for block in self.blocks(weight))
        return sum(int(np.count_nonzero(count > self.keep)) for count in counts)


def _group_ranges(values_shape: Sequence[int]) -> Iterator[slice]:
    """Blocks of groups, which bound the size of temporaries. Each starts on a whole byte of the indices."""
    in_group = math.prod(values_shape[1:])
    unit = 8 // math.gcd(in_group, 8)
    step = unit * max(1, _BLOCK_VALUES // max(1, unit * in_group))
    return (slice(first, first + step) for first in range(0, values_shape[0], step))


@attrs.frozen(eq=False)
class PackedWeight:
    """The kept values as `[groups, keep, other axes...]`, and their positions as a stream of bits."""

    pattern: NMPattern
    shape: tuple[int, ...]
    values: NDArray[Any]
    indices: NDArray[np.uint8]

    @classmethod
    def pack(cls, weight: NDArray[Any], pattern: NMPattern) -> PackedWeight:
        """`weight` must have no `violations` of the pattern."""
        groups = pattern.grouped(weight)
        positions = _kept_positions(weight, pattern)
        own = pattern.for_each_output(positions, math.prod(groups.shape[2:3]))
        values = np.take_along_axis(groups, own, axis=1)
        return cls(pattern, weight.shape, values, _encode_positions(positions, pattern.index_bits))

    def validate(self) -> None:
        """Refuse arrays that no weight packs to. Kernels use the positions as offsets, without a check."""
        pattern = self.pattern
        shapes = pattern.packed_shapes(self.shape)
        if (self.values.shape, self.indices.shape) != shapes or self.indices.dtype != np.uint8:
            raise ValueError(f"the packed arrays do not fit a {pattern} weight of shape {list(self.shape)}")
        in_last_group = self.shape[pattern.axis] % pattern.m
        for groups in _group_ranges(pattern.positions_shape(shapes[0])):
            positions = self.positions(groups)
            if positions.max(initial=0) >= pattern.m or (positions[:, 1:] <= positions[:, :-1]).any():
                raise ValueError(f"the packed positions are not rising positions in groups of {pattern.m}")
            is_short = in_last_group and groups.stop >= len(self.values)
            if is_short and self.values[-1][positions[-1] >= in_last_group].any():
                raise ValueError("a packed value lies beyond the end of its weight")

    def unpack(self) -> NDArray[Any]:
        pattern = self.pattern
        dense = np.zeros((len(self.values), pattern.m, *self.values.shape[2:]), self.values.dtype)
        for groups in _group_ranges(pattern.positions_shape(self.values.shape)):
            np.put_along_axis(dense[groups], self.positions(groups), self.values[groups], axis=1)
        return pattern.ungrouped(dense, self.shape[pattern.axis])

    def positions(self, groups: slice = slice(0, None)) -> NDArray[np.uint8]:
        """Where each of `values[groups]` lies within its group."""
        return self.pattern.for_each_output(self._stored_positions(groups), math.prod(self.values.shape[2:3]))

    def _stored_positions(self, groups: slice) -> NDArray[np.uint8]:
        bits, shape = self.pattern.index_bits, self.pattern.positions_shape(self.values[groups].shape)
        first, count = groups.start * math.prod(shape[1:]) * bits // 8, math.prod(shape)
        stream = self.indices[first : first - (-count * bits // 8)]
        if 8 % bits == 0:  # no position straddles two bytes
            return _fields_by_byte(bits).take(stream).view(np.uint8)[:count].reshape(shape)
        digits = np.unpackbits(stream, count=count * bits, bitorder="little").reshape(count, bits)
        return np.packbits(digits, axis=1, bitorder="little").reshape(shape)


@functools.cache
def _fields_by_byte(bits: int) -> NDArray[Any]:
    """For each byte, its fields of `bits` bits as the bytes of one word."""
    fields = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return fields.astype(np.uint8).view(f"u{8 // bits}").reshape(256)


def _kept_positions(weight: NDArray[Any], pattern: NMPattern) -> NDArray[np.uint8]:
    """A group with too few non-zeros keeps its first zeros as well."""
    zero = np.ascontiguousarray(~pattern.occupied(weight))
    spare = pattern.keep - (~zero).sum(axis=1, dtype=np.int16)
    taken = np.zeros_like(spare)
    positions = np.zeros((len(zero), pattern.keep, *zero.shape[2:]), np.uint8)
    for member in range(pattern.m - 1):
        taken += ~zero[:, member] | (spare > 0)
        spare -= zero[:, member]
        for slot in range(pattern.keep):
            positions[:, slot] += taken <= slot  # the slot's weight is further on
    return positions


def _encode_positions(positions: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    return np.packbits(np.stack([positions >> bit & 1 for bit in range(bits)], axis=-1), bitorder="little")


def packed_indices(weight: NDArray[Any], pattern: NMPattern) -> NDArray[np.uint8]:
    """The indices of `PackedWeight.pack`, without the cost of gathering the values."""
    return _encode_positions(_kept_positions(weight, pattern), pattern.index_bits)


def on_host(storage: Storage) -> NDArray[Any]:
    """A cell's values in main memory, which may be the cell's own."""
    return np.asarray(open_device(storage.device).backend.to_numpy(storage.peek()))


def product_weight(node: Node) -> tuple[Value, int] | None:
    """If `node` multiplies by a matrix variable from the right: that weight, and the axis of its inputs."""
    if node.op.name not in ("matmul", "linear"):
        return None
    weight = node.inputs[1]
    if weight.kind != "state" or len(weight.spec.shape) != 2:
        return None
    return weight, int(node.attributes.get("transpose_y", False))


def convolution_weight(node: Node) -> tuple[Value, int] | None:
    """If `node` convolves with a variable: that weight, and the axis of its input channels."""
    axis = {"conv2d": 1, "oarlock.conv2d_transpose": 0}.get(node.op.name)
    return (node.inputs[1], axis) if axis is not None and node.inputs[1].kind == "state" else None


def weight_use(node: Node) -> tuple[Value, int] | None:
    """If `node` is a product or a convolution with a variable: that weight, and the axis of its inputs."""
    return product_weight(node) or convolution_weight(node)


def find_pattern(storage: Storage, axis: int) -> NMPattern | None:
    """The pattern that a weight's values have along `axis`: the one it was pruned to, or else 2:4.

    The values decide, so a pruned weight is recognised however it got here. Without its pairs, it is plain.
    """
    declared = storage.pattern or NMPattern(2, 4)
    plain = NMPattern(declared.keep, declared.m, axis)

    def holds(pattern: NMPattern) -> bool:
        weight = on_host(storage)
        first_group = np.moveaxis(weight, axis, 0)[: pattern.m]
        if len(first_group) < pattern.m or (np.count_nonzero(first_group, axis=0) > pattern.keep).any():
            return False  # nearly every dense weight ends here
        return bool(weight.any()) and not pattern.violations(weight)

    choices = (declared, plain) if declared.paired and declared.axis == axis else (plain,)
    return next((one for one in choices if storage.derived(one, functools.partial(holds, one))), None)
