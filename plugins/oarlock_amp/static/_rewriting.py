"""Rounding a recorded Program's ops to 16 bits. Every result keeps its dtype, so fetches and hooks hold."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension import rewrite_for_training

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.extension import Node, Value
    from oarlock.static import Program
    from oarlock_amp._lists import OpLists


def round_program(program: Program, dtype: Any, lists: OpLists, *, follows_inputs: bool) -> None:
    """With `follows_inputs`, an elementwise op runs in 16 bits too if all that it reads is rounded."""
    rounded: set[Value] = set()

    def rewrite(node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
        floats = [value for value in node.inputs if value.spec.dtype == oarlock.float32 and value.spec.shape]
        follows = follows_inputs and all(value in rounded or value.kind == "state" for value in floats)
        if not floats or node.op.name in lists.black or node.op.name == "cast":
            return None
        if follows and "view" in node.op.traits:
            rounded.update(node.outputs)
            return None
        if node.op.name not in lists.white and not (follows and "elementwise" in node.op.traits):
            return None
        rounded.update(node.outputs)
        narrowed = [one.astype(dtype) if one.dtype == oarlock.float32 else one for one in inputs]
        results = node.op.apply(*narrowed, **node.attributes)
        return [result.astype(value.spec.dtype) for result, value in zip(results, node.outputs, strict=True)]

    rewrite_for_training(program, rewrite)
