"""A recurrent cell's formula, which core writes in ops, as a chain."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock import static
from oarlock.extension.ops import converting_inputs
from oarlock.extension.programs import eager_mode, rewrite_program
from oarlock.extension.recurrent import Step
from oarlock_native._kernels.chain import OPERATIONS, Chain, Term

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.extension.programs import Node
    from oarlock.extension.recurrent import Cell, Stage

Block = tuple[str, int]


class CellChain(NamedTuple):
    """The chain's operands are blocks of the loop's buffers, or numbers."""

    chain: Chain
    operands: list[Block | float]
    results: list[Block]


@functools.lru_cache
def chain_of(stage: Stage, cell: Cell, dropped: frozenset[str]) -> CellChain:
    """The stage's formula as a chain, less what it writes to the `dropped` buffers."""
    blocks: dict[str, Block] = {}

    @functools.cache
    def read(name: str, block: int) -> Tensor:
        blocks[feed := f"{name}.{block}"] = name, block
        return static.data(feed, [1], "float32")

    def expanded(node: Node, inputs: list[Tensor]) -> list[Any] | None:
        parts = None if node.op.name in (*OPERATIONS, "full") else node.op.decomposition
        return None if parts is None else [parts(*inputs, **node.attributes)]

    with eager_mode(), converting_inputs(None), static.program_guard(program := static.Program()):
        stage.formula(cell, step := Step(read))
        kept = {block: one.name for block, one in step.written.items() if block[0] not in dropped}
        nodes = rewrite_program(program, expanded).nodes
    numbers = {node.outputs[0].name: node.attributes["value"] for node in nodes if node.op.name == "full"}
    operands: dict[str, Block | float] = {**blocks, **numbers}
    terms = {
        name: Term(None, (), "float32", name in blocks and blocks[name][0] != "active") for name in operands
    }
    for node in nodes:
        if (result := node.outputs[0]).name not in terms:
            arguments = tuple(list(terms).index(value.name) for value in node.inputs)
            varies = any(terms[value.name].varies for value in node.inputs)
            terms[result.name] = Term(node.op.name, arguments, result.spec.dtype.name, varies)
    results = tuple((list(terms).index(name), True) for name in kept.values())
    return CellChain(Chain(tuple(terms.values()), results, 0), list(operands.values()), list(kept))
