"""A model made from another by a pass over its Program, as quantizing makes one."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import attrs

from oarlock._kernel.executor.passes import drop_unused
from oarlock._model.rewriting import rewrite_program
from oarlock._model.saved.graph import ModelGraph, _program_of
from oarlock._model.saved.translated import TranslatedLayer

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock._kernel.base.shapes import Requirement
    from oarlock._kernel.ir.program import Node, Value
    from oarlock._kernel.ir.tensor import Tensor


def rewrite_model(
    model: TranslatedLayer, rewrite: Callable[[Node, list[Tensor]], Sequence[Tensor] | None]
) -> TranslatedLayer:
    """A new model whose Program is `rewrite_program(model.program(), rewrite)`, less what is left unused.

    It has copies of the variables that it still needs. A tensor that `rewrite` brings in becomes a variable,
    and joins the state dict under its `name` if it was given one.
    """
    old = model._graph
    program = rewrite_program(old.program, rewrite)
    nodes = _with_requirements(drop_unused(program.nodes, old.outputs), old.program.nodes)
    was_read, is_read = (_variables_read(one, old.outputs) for one in (old.program.nodes, nodes))
    paths = {value: own for value, own in old.variables.items() if value in is_read or value not in was_read}
    tensors = {value: _copied(old.tensors[value]) for value in paths}
    for value in is_read:
        if value not in paths:
            tensors[value] = tensor = program._variables[value.name]
            paths[value] = [tensor._name] if tensor._name else []
    graph = ModelGraph(_program_of(old.inputs, tensors, nodes), old.inputs, paths, old.outputs, old.structure)
    program._forget_tensors()
    return TranslatedLayer(graph, model._source, model.output_names, model.metadata)


def _variables_read(nodes: Sequence[Node], outputs: Sequence[Value]) -> dict[Value, None]:
    read = [*(value for node in nodes for value in node.inputs), *outputs]
    return dict.fromkeys(value for value in read if value.kind == "state")


def _copied(tensor: Tensor) -> Tensor:
    twin = copy.deepcopy(tensor)
    twin._name = tensor._name
    return twin


def _with_requirements(nodes: Sequence[Node], originals: Sequence[Node]) -> list[Node]:
    """What a replaced node was stated to require of free sizes passes to the next node that is left."""
    makers = {value: node for node in nodes for value in node.outputs}
    inherited: dict[Node, list[Requirement]] = {}
    waiting: list[Requirement] = []
    for original in originals:
        heir = makers.get(original.outputs[0])
        if heir is not original:
            waiting += [one for one in original.requirements if one.kind == "stated"]
        if heir is not None and waiting:
            inherited[heir], waiting = waiting, []
    return [
        attrs.evolve(node, requirements=(*inherited[node], *node.requirements)) if node in inherited else node
        for node in nodes
    ]
