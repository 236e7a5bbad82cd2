"""Finding a model's weights by what uses them, never by their generated names."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock import Parameter, Tensor, nn
from oarlock.extension import weight_use
from oarlock.jit import TranslatedLayer
from oarlock.static import Program
from oarlock_asp._supported import PruningFunction, support_for

if TYPE_CHECKING:
    from oarlock.extension import Node, Value


@attrs.frozen(eq=False)
class Weight:
    """A parameter, and every name that it goes by.

    Attributes:
        axis: That of its inputs, if it is to be pruned.
        function: What prunes it, if not the chosen algorithm.
        reason: Why it stays dense, where that may come as a surprise.
        is_table: Whether it is an embedding's.
    """

    parameter: Parameter
    names: tuple[str, ...]
    axis: int | None = None
    function: PruningFunction | None = None
    reason: str | None = None
    is_table: bool = False


def _is_look_up(node: Node) -> bool:
    """An embedding, or the gathering of a matrix's rows that ONNX has for one."""
    if node.op.name not in ("embedding", "gather") or node.role != "forward":
        return False
    table = node.inputs[0]
    return table.kind == "state" and len(table.spec.shape) == 2 and node.attributes.get("axis", 0) == 0


@attrs.define
class _Uses:
    axes: dict[Tensor, int] = attrs.field(factory=dict)  # of products and convolutions
    tables: set[Tensor] = attrs.field(factory=set)  # of embeddings

    def add_program(self, program: Program) -> None:
        casts: dict[Value, Value] = {}  # under auto_cast, an op reads a rounded copy of its weight
        for node in program.nodes:
            node = attrs.evolve(node, inputs=tuple(casts.get(value, value) for value in node.inputs))
            if node.op.name == "cast":
                casts[node.outputs[0]] = node.inputs[0]
            elif node.role == "forward" and (use := weight_use(node)):
                self.axes.setdefault(program.var(use[0].name), use[1])
            elif _is_look_up(node):
                self.tables.add(program.var(node.inputs[0].name))

    def add_layer(self, layer: nn.Layer) -> None:
        if isinstance(layer, nn.Linear | nn.Conv2D):
            self.axes[layer.weight] = int(isinstance(layer, nn.Conv2D))
        elif isinstance(layer, nn.Embedding):
            self.tables.add(layer.weight)
        elif isinstance(layer, TranslatedLayer):
            self.add_program(layer.program())

    def weight(self, parameter: Parameter, paths: list[str], owner: nn.Layer | None) -> Weight:
        names, axis = (parameter.name, *paths), self.axes.get(parameter)
        if support := support_for(parameter, owner):
            return Weight(
                parameter, names, int(parameter.ndim > 2) if axis is None else axis, support.function
            )
        if parameter in self.tables:
            reason = None if axis is None else "it is tied to an embedding"
            return Weight(parameter, names, reason=reason, is_table=True)
        if axis is None and parameter.ndim > 1:
            reason = "no Linear, Conv2D or recorded matmul is known to use it (see add_supported_layer)"
            return Weight(parameter, names, reason=reason)
        return Weight(parameter, names, axis)


def weights_of(model: nn.Layer | Program) -> list[Weight]:
    """All the parameters of `model`."""
    uses = _Uses()
    if isinstance(model, Program):
        uses.add_program(model)
        read = {value.name for node in model.nodes for value in node.inputs}
        return [
            uses.weight(one, [], None) if one.name in read else Weight(one, (one.name,))
            for one in model.all_parameters()
        ]
    if not isinstance(model, nn.Layer):
        raise TypeError(f"expected a Layer or a Program, but got {type(model).__name__}")

    owners: dict[Tensor, nn.Layer] = {}
    for layer in model.sublayers(include_self=True):
        uses.add_layer(layer)
        if not isinstance(layer, TranslatedLayer):
            owners.update(dict.fromkeys(layer.parameters(include_sublayers=False), layer))
    paths: dict[Tensor, list[str]] = {}
    for path, tensor in model.state_dict().items():
        paths.setdefault(tensor, []).append(path)
    return [uses.weight(one, paths[one], owners.get(one)) for one in model.parameters()]
