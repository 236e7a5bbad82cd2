"""A model as the ops of its forward pass, which calibration runs and permutation reads."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import attrs

from oarlock import Tensor, nn
from oarlock.extension.files import translate
from oarlock.jit import TranslatedLayer
from oarlock.static import InputSpec, Program

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.programs import Node, Value


@attrs.frozen(eq=False)
class Graph:
    """
    Attributes:
        program: Its variables are the model's own tensors.
        outputs: What the model returns; of a Program, each result that no op reads.
    """

    program: Program
    nodes: Sequence[Node]
    outputs: Sequence[Value]

    def tensor(self, variable: Value) -> Tensor:
        return self.program.var(variable.name)


def passes_through(node: Node) -> bool:
    """Whether its results are its first inputs: a place for hooks, or a choice of mode that has been made."""
    return "callback" in node.op.traits or node.op.name == "by_mode"


def graph_of(model: nn.Layer | Program, input_spec: Sequence[InputSpec | Tensor] | None) -> Graph:
    if isinstance(model, Program):
        program = model.clone(for_test=True)
        nodes = [node for node in program.nodes if node.role == "forward" and not node.assigned]
        read = {value for node in nodes for value in node.inputs}
        return Graph(program, nodes, [value for node in nodes for value in node.outputs if value not in read])
    try:
        layer = translate(model, None if isinstance(model, TranslatedLayer) else input_spec)
    except Exception as error:
        error.add_note(
            "Nothing was pruned. prune_model traced the model, as jit.save does, with the inputs "
            f"{input_spec}; `calibration` or `input_spec` must give exactly the arguments of forward(), "
            "without labels"
        )
        raise
    return Graph(layer.program(), layer.program().nodes, layer.output_values())


def likely_input_spec(model: nn.Layer | Program) -> list[InputSpec] | None:
    """For a Layer that was given none: what its first layer with weights takes."""
    if isinstance(model, Program | TranslatedLayer):
        return None
    if len(arguments := inspect.signature(model.forward).parameters) > 1:
        raise ValueError(
            f"for permute=True, `input_spec` must give those of {list(arguments)} that are ever used"
        )
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, TranslatedLayer):
            return layer.input_spec
        if isinstance(layer, nn.Linear):
            return [InputSpec([None, layer.weight.shape[0]], layer.weight.dtype)]
        if isinstance(layer, nn.Conv2D | nn.Conv2DTranspose):
            return [InputSpec([None, None, None, None], layer.weight.dtype)]
        if isinstance(layer, nn.Embedding):
            return [InputSpec([None, None], "int64")]
    return None
