"""Finding a model's weights by what uses them, never by their names."""

from __future__ import annotations

import attrs

from oarlock import Parameter, nn
from oarlock.extension import product_weight
from oarlock.jit import TranslatedLayer
from oarlock.static import Program


@attrs.frozen(eq=False)
class Weight:
    """A parameter, every name that it goes by, and the axis of its inputs if it is a product's weight."""

    parameter: Parameter
    names: tuple[str, ...]
    axis: int | None


def weights_of(model: nn.Layer | Program) -> list[Weight]:
    """All the parameters of `model`."""
    if isinstance(model, Program):
        axes = product_axes(model)
        return [Weight(one, (one.name,), axes.get(one)) for one in model.all_parameters()]
    if not isinstance(model, nn.Layer):
        raise TypeError(f"expected a Layer or a Program, but got {type(model).__name__}")

    axes = {}
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, nn.Linear):
            axes[layer.weight] = 0
        elif isinstance(layer, TranslatedLayer):
            axes.update(product_axes(layer.program()))
    paths: dict[int, list[str]] = {}
    for path, tensor in model.state_dict().items():
        paths.setdefault(id(tensor), []).append(path)
    return [Weight(one, (one.name, *paths[id(one)]), axes.get(one)) for one in model.parameters()]


def product_axes(program: Program) -> dict[object, int]:
    """For each weight of a product in the forward pass, the axis of its inputs."""
    axes: dict[object, int] = {}
    for node in program.nodes:
        if node.role == "forward" and (use := product_weight(node)):
            weight, axis = use
            axes.setdefault(program.var(weight.name), axis)
    return axes
