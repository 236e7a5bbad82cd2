"""Which weights a job leaves dense, and why."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from oarlock_asp.planning import matching_weights

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock.jit import TranslatedLayer
    from oarlock_asp.planning import Weight
    from oarlock_compress._options import Options


def exclusions(weights: list[Weight], options: Options) -> dict[Weight, str]:
    return matching_weights(weights, options.exclude, "`oarlock inspect` lists them all")


def nothing_done(done: str, reasons: Mapping[str, str | None]) -> ValueError:
    listed = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
    return ValueError(
        f"nothing was {done}, so nothing was written{':' + listed if listed else '; it has no weights'}"
    )


def reasons_to_skip(
    model: TranslatedLayer, everything: list[Weight], options: Options
) -> dict[Weight, str | None]:
    """Every weight with several axes, as stored or as read, in the order of use; `None` to prune it."""
    program, excluded = model.program(), exclusions(everything, options)
    read = [
        program.var(value.name) for node in program.nodes for value in node.inputs if value.kind == "state"
    ]
    first_use = {tensor: index for index, tensor in reversed(list(enumerate(read)))}
    tables = [weight.parameter for weight in everything if weight.is_table]
    last_layers = set() if options.prune_output_layer else _output_layers(model, everything)

    def reason(weight: Weight) -> str | None:
        if weight in excluded:
            return f"excluded by {excluded[weight]!r}"
        if weight.is_table:
            return "an embedding, tied to a product" if weight.reason else "an embedding"
        if not weight.is_prunable:
            return "no product or convolution reads it as its weight"
        if not weight.holds_a_group(options.pattern[1]):
            return f"fewer than {options.pattern[1]} inputs"
        if not options.prune_embedding_copies and any(_is_copy(weight.parameter, table) for table in tables):
            return "a copy of an embedding (see --prune-embedding-copies)"
        return "the output layer (see --prune-output-layer)" if weight.parameter in last_layers else None

    weights = [weight for weight in everything if weight.parameter.ndim > 1 or weight.uses]
    return {
        weight: reason(weight)
        for weight in sorted(weights, key=lambda one: first_use.get(one.parameter, len(read)))
    }


def _is_copy(weight: Tensor, table: Tensor) -> bool:
    if sorted(weight.shape) != sorted(table.shape):
        return False
    own, rows = weight.numpy(), table.numpy()
    return np.array_equal(own, rows) or np.array_equal(own.T, rows)


def _output_layers(model: TranslatedLayer, weights: list[Weight]) -> set[Tensor]:
    """The weights whose results alone make an output. A last block that adds to a residual is not one."""
    program = model.program()
    sources: dict[Value, frozenset[Value]] = {}  # the nearest weights and floating-point feeds behind each
    variables: dict[Value, Value] = {}  # behind each cast or reshape of one
    read: dict[Node, set[Value]] = {}
    for use in (use for weight in weights for use in weight.uses):
        read.setdefault(use.node, set()).add(use.view.variable)
    for node in program.nodes:
        stored = [variables.get(value, value if value.kind == "state" else None) for value in node.inputs]
        if len(stored) == 1 and stored[0] is not None:
            variables.update(dict.fromkeys(node.outputs, stored[0]))
        if node in read:
            behind = frozenset(read[node])
        elif node.op.name in ("matmul", "linear", "conv2d") and any(stored[:2]):
            behind = frozenset(filter(None, stored[:2]))
        else:
            fed = [value for value in node.inputs if value.kind == "feed" and value.spec.dtype.kind == "f"]
            behind = frozenset(fed).union(*(sources.get(value, ()) for value in node.inputs))
        sources.update(dict.fromkeys(node.outputs, behind))
    alone = [sources[value] for value in model.output_values() if len(sources.get(value, ())) == 1]
    return {program.var(value.name) for (value,) in alone}
