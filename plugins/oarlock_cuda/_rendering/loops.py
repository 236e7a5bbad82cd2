"""Kernels that compute each element by itself: chains of elementwise ops, look-ups, and updates."""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING

from oarlock_cuda._planning.access import element_count
from oarlock_cuda._rendering.formulas import formula
from oarlock_cuda._rendering.launch_sizes import THREADS, UNROLLED, Loop
from oarlock_cuda._rendering.lookups import LOOKUPS
from oarlock_cuda._rendering.source import Position, Source, register_type

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock.extension import Group, Node, Shape, Value
    from oarlock_cuda._rendering.source import Context, Kernel


def compute(node: Node, at: Position, registers: dict[Value, str]) -> None:
    """Add the node's result to `registers`. Inputs that are not among them are loaded."""
    if lookup := LOOKUPS.get(node.op.name):
        expression = lookup(node, at, *(at.source.context.accesses[value] for value in node.inputs))
    else:
        expression = formula(node, [registers.get(value) or at.load(value) for value in node.inputs])
    (result,) = node.outputs
    registers[result] = at.source.let(register_type(result.spec.dtype), expression)


def stop_after_a_fault(source: Source) -> None:
    if source.context.checks:
        source.line(f"if ({source.header()}->fault) return;")


@contextmanager
def each_element(source: Source, shape: Shape) -> Iterator[Position]:
    """The block is rendered twice, since loads overlap only in the copy that checks no bounds."""
    count = source.size(element_count(shape))
    source.line(f"I i = (I)blockIdx.x * {THREADS * UNROLLED} + threadIdx.x;")
    with source.block(f"if (i + {THREADS * (UNROLLED - 1)} < {count})"):
        source.line("#pragma unroll")
        with source.block(f"for (int turn = 0; turn < {UNROLLED}; ++turn, i += {THREADS})"):
            start = len(source.lines)
            yield Position(source, shape, {"i": range(len(shape))})
            body = [line.removeprefix("  ") for line in source.lines[start:]]
        source.line("return;")
    source.line("#pragma unroll 1")
    with source.block(f"for (; i < {count}; i += {THREADS})"):
        source.lines += body


def loop_kernel(group: Group, context: Context) -> Kernel:
    source, last = Source(context), group.nodes[-1]
    shape, assigned = (
        (last.assigned or last.outputs[0]).spec.shape,
        [n.assigned for n in group.nodes if n.assigned],
    )
    if assigned:
        stop_after_a_fault(source)
    with each_element(source, shape) as at:
        registers: dict[Value, str] = {}
        for node in group.nodes:
            if node.assigned:
                registers[node.assigned] = registers.get(node.inputs[1]) or at.load(node.inputs[1])
            else:
                compute(node, at, registers)
        for value in dict.fromkeys([*group.outputs, *assigned]):
            source.store(value, "i", registers[value])
    return source.finish(Loop(element_count(shape)))
