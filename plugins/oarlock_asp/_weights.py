"""Finding a model's weights by what uses them, never by their generated names."""

from __future__ import annotations

import math

import attrs

from oarlock import Parameter, Tensor, nn
from oarlock.jit import TranslatedLayer
from oarlock.static import Program
from oarlock_asp._supported import PruningFunction, support_for
from oarlock_asp._uses import Use, uses_in
from oarlock_asp._views import Views


@attrs.frozen(eq=False)
class Weight:
    """A parameter, and every name that it goes by.

    Attributes:
        axis: That of its inputs, if it is to be pruned and they lie along one.
        function: What prunes it, if not the chosen algorithm.
        reason: Why it stays dense, where that may come as a surprise.
        is_table: Whether it is an embedding's.
        uses: What reads it, if it is to be pruned and there is a graph that shows that.
        groups: Into how many the inputs along `axis` fall, as in a grouped transposed convolution.
    """

    parameter: Parameter
    names: tuple[str, ...]
    axis: int | None = None
    function: PruningFunction | None = None
    reason: str | None = None
    is_table: bool = False
    uses: tuple[Use, ...] = ()
    groups: int = 1

    @property
    def is_prunable(self) -> bool:
        """Whether it is the weight of a product or a convolution, or of a layer added as supported."""
        return self.axis is not None or bool(self.uses)

    def holds_a_group(self, m: int) -> bool:
        """Whether it has at least `m` inputs."""
        if self.uses:
            return any(use.shape[2] >= m for use in self.uses)
        if self.axis is None or not self.parameter.size:
            return False
        inputs = self.parameter.shape[self.axis] // self.groups
        return bool(inputs >= m and (self.groups == 1 or inputs % m == 0))


@attrs.define
class _Uses:
    axes: dict[Tensor, int] = attrs.field(factory=dict)  # of the layers that are known to multiply
    groups: dict[Tensor, int] = attrs.field(factory=dict)  # of the transposed convolutions among them
    products: dict[Tensor, list[Use]] = attrs.field(factory=dict)  # and convolutions
    tables: set[Tensor] = attrs.field(factory=set)  # of embeddings
    stacked: set[Tensor] = attrs.field(factory=set)  # vectors, such as a recurrence's bias for each direction

    def add_program(self, program: Program) -> None:
        views = Views(program, program.nodes)
        for use in uses_in(program.nodes, views):
            self.products.setdefault(program.var(use.view.variable.name), []).append(use)
        for node in program.nodes:
            for value in node.inputs if node.op.name == "oarlock.recurrence" else ():
                self.stacked.update(program.var(one.name) for one in views.variables_behind(value) or ())
            # ONNX has no op for an embedding, and gathers a matrix's rows.
            is_look_up = node.op.name in ("embedding", "gather") and node.attributes.get("axis", 0) == 0
            if is_look_up and node.role == "forward" and len(node.inputs[0].spec.shape) == 2:
                self.tables.update(program.var(view.variable.name) for view in views.of(node.inputs[0]))

    def add_layer(self, layer: nn.Layer) -> None:
        if isinstance(layer, nn.Linear | nn.Conv1D | nn.Conv2D):
            self.axes[layer.weight] = int(not isinstance(layer, nn.Linear))
        elif isinstance(layer, nn.Conv1DTranspose | nn.Conv2DTranspose):
            self.axes[layer.weight], self.groups[layer.weight] = 0, layer.groups
        elif isinstance(layer, nn.SimpleRNNCell | nn.GRUCell | nn.LSTMCell):
            self.axes.update({layer.weight_ih: 1, layer.weight_hh: 1})
            if isinstance(layer, nn.LSTMCell) and layer.proj_size:
                self.axes[layer.weight_ho] = 0
        elif isinstance(layer, nn.Embedding):
            self.tables.add(layer.weight)
        elif isinstance(layer, TranslatedLayer):
            self.add_program(layer.program())

    def weight(self, parameter: Parameter, paths: list[str], owner: nn.Layer | None) -> Weight:
        names = (parameter.name, *paths)
        uses = tuple(sorted(self.products.get(parameter, ()), key=lambda use: -math.prod(use.shape)))
        axis = uses[0].axis if uses else self.axes.get(parameter)
        if support := support_for(parameter, owner):
            usual = int(parameter.ndim > 2) if axis is None and not uses else axis
            return Weight(parameter, names, usual, support.function, uses=uses)
        is_read = bool(uses) or axis is not None
        if parameter in self.tables:
            reason = "it is tied to an embedding" if is_read else None
            return Weight(parameter, names, reason=reason, is_table=True)
        if not is_read and parameter.ndim > 1 and parameter not in self.stacked:
            reason = "no product or convolution is known to read it as its weight (see add_supported_layer)"
            return Weight(parameter, names, reason=reason)
        return Weight(parameter, names, axis, uses=uses, groups=self.groups.get(parameter, 1))


def weights_of(model: nn.Layer | Program, trace: Program | None = None) -> list[Weight]:
    """All the parameters of `model`. A Layer's `trace` shows how they are really read."""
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
    if trace is not None:
        uses.add_program(trace)
    paths: dict[Tensor, list[str]] = {}
    for path, tensor in model.state_dict().items():
        paths.setdefault(tensor, []).append(path)
    return [uses.weight(one, paths[one], owners.get(one)) for one in model.parameters()]
