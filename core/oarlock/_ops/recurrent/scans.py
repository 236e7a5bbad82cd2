"""A loop along a sequence as data: its buffers, and the stages of one step. `unrolled` says what it means."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock._ops.creation import zeros
from oarlock._ops.functions.shaping import stack
from oarlock._ops.linalg import MATMUL
from oarlock._ops.slicing import CONCAT, SLICE

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from oarlock._kernel.base.shapes import Shape
    from oarlock._kernel.ir.tensor import Tensor

Block = tuple[str, int]
"""A buffer, and which part of its last axis. A bare name is the first part."""


class Step:
    """The buffers at one position, as a formula sees them. What it writes shows only to later stages."""

    def __init__(self, read: Callable[[str, int], Tensor]) -> None:
        self.written: dict[Block, Tensor] = {}
        self._read = read

    def __getitem__(self, block: Block | str) -> Tensor:
        return self._read(*_as_block(block))

    def __setitem__(self, block: Block | str, value: Tensor) -> None:
        self.written[_as_block(block)] = value


def _as_block(block: Block | str) -> Block:
    return (block, 0) if isinstance(block, str) else block


class Stage(NamedTuple):
    """`result = source @ weight`, between states, and then `formula(cell, step)`.

    That is written in elementwise ops, on blocks that are as wide as the buffer `like`.
    """

    result: str
    source: str
    weight: str
    is_transposed: bool
    formula: Callable[[Any, Step], None]
    like: str


class Scan(NamedTuple):
    """A buffer with three axes is a sequence, time first. One with two that a stage writes is a state.

    A state starts as the input of its name, or else as zeros. A sequence that is no output is not kept.
    """

    cell: Any
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stages: tuple[Stage, ...]
    is_reversed: bool


def unrolled(scan: Scan, inputs: Sequence[Tensor], shapes: Mapping[str, Shape]) -> list[Tensor]:
    """The outputs, from one group of ops for each position."""
    length, dtype = inputs[0].spec.shape[0], inputs[0].dtype
    if not isinstance(length, int):
        raise ValueError(
            "a second derivative or an exported gradient needs a recurrent layer's steps one by one, but "
            "its length is free; give the sequence a fixed length, or use eager mode"
        )
    given = dict(zip(scan.inputs, inputs, strict=True))
    now: dict[str, Tensor] = {name: one for name, one in given.items() if one.ndim < 3}
    written: dict[str, dict[int, Tensor]] = {}
    rows: dict[str, list[Tensor]] = {name: [] for name in scan.outputs if len(shapes[name]) == 3}

    def whole(name: str) -> Tensor:
        if name in written:
            blocks = [block for _, block in sorted(written[name].items())]
            return CONCAT(*blocks, axis=1) if blocks[1:] else blocks[0]
        return now[name] if name in now else zeros(shapes[name][-2:], dtype)

    def reader(width: Any) -> Callable[[str, int], Tensor]:
        def read(name: str, block: int) -> Tensor:
            if name in written:
                return written[name][block]
            if (one := whole(name)).spec.shape[-1] in (1, width):
                return one
            return SLICE(one, axis=one.ndim - 1, start=block * width, stop=(block + 1) * width, step=1)

        return read

    order = slice(None, None, -1 if scan.is_reversed else 1)
    for position in range(length)[order]:
        now.update({name: one[position] for name, one in given.items() if one.ndim == 3})
        for stage in scan.stages:
            flips = {"transpose_x": False, "transpose_y": stage.is_transposed}
            now[stage.result] = MATMUL(whole(stage.source), given[stage.weight], **flips)
            stage.formula(scan.cell, step := Step(reader(shapes[stage.like][-1])))
            for (name, block), value in step.written.items():
                written.setdefault(name, {})[block] = value
        for name, own in rows.items():
            own.append(whole(name))
    sequences = {name: stack(own[order]) if own else zeros(shapes[name], dtype) for name, own in rows.items()}
    return [sequences[name] if name in rows else whole(name).clone() for name in scan.outputs]
