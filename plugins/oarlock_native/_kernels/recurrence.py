"""What a loop along a sequence runs between its products."""

from __future__ import annotations

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I64
from oarlock_native._kernels.chain import Chain, Row
from oarlock_native._kernels.elementwise import ELEMENTS_PER_UNIT


@kernel
def start_state(f: KernelBuilder) -> None:
    """`count` floats: the `given` ones at `source`, and then zeros. A `length` of 0 is declined."""
    f.decline_if(f.size("length") < 1)
    for index, count in f.vectors(0, f.size("count"), f.lanes):
        values = (f.buffer("source") + index).load(f.lanes, f.size("given") - index)
        (f.buffer("state") + index).store(values, count)


@kernel
def update(f: KernelBuilder, chain: Chain) -> None:
    """A chain over the caller's rectangle, up to `width`, at the position that `counter` has reached.

    Each operand and result has a stride for positions and one for rows, either of which may be 0.
    """
    top, bottom, left, right = f.caller_args(4)
    position = f.size("first") + f.buffer("counter", I64).load() * f.size("direction")
    operands = [f"operand{number}" for number, term in enumerate(chain.terms) if term.name is None]
    results = [f"result{number}" for number in range(len(chain.results))]
    starts = {name: f.buffer(name) + position * f.size(f"{name}_position") for name in operands + results}
    strides, right = {name: f.size(f"{name}_row") for name in starts}, right.min(f.size("width"))
    with f.loop(top, bottom) as row:
        sides = ([starts[name] + row * strides[name] for name in side] for side in (operands, results))
        Row(f, chain, *sides).write(left, right)


@kernel
def share_update(f: KernelBuilder) -> None:
    """Gives `update` this task's part of `rows` of `width`. Tasks may part within a row."""
    rows, width = f.sizes("rows width")
    units = (width + (ELEMENTS_PER_UNIT - 1)) // ELEMENTS_PER_UNIT
    first, end = f.task_range(rows * units)
    with f.loop(first // units, (end + units - 1) // units) as row:
        left, right = (((unit - row * units) * ELEMENTS_PER_UNIT).max(0) for unit in (first, end))
        f.delegate("update", row, row + 1, left, right)
