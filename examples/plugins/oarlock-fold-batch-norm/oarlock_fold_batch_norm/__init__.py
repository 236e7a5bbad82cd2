"""Folds each BatchNorm2D into the Conv2D before it, in the saved file only."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from oarlock import Tensor, nn
    from oarlock.extension import Node
    from oarlock.static import InputSpec

__all__: list[str] = []


@oarlock.hookimpl
def oarlock_save_pre(
    layer: nn.Layer,
    input_spec: Sequence[InputSpec | Tensor] | None,
    configs: dict[str, Any],
    afterwards: ExitStack,
) -> None:
    is_wanted = configs.pop("fold_batch_norm", True)
    if is_wanted and any(type(one) is oarlock.nn.BatchNorm2D for one in layer.sublayers()):
        for convolution, norm, node in list(_pairs(layer, input_spec)):
            _fold(convolution, norm, node, afterwards)


def _pairs(
    layer: nn.Layer, input_spec: Sequence[InputSpec | Tensor] | None
) -> Iterator[tuple[nn.Conv2D, nn.BatchNorm2D, Node]]:
    """The traced graph decides, since the order of a layer's attributes says nothing of its `forward`."""
    called: list[nn.Layer] = []
    with ExitStack() as hooks:
        for part in layer.sublayers():
            hooks.enter_context(part.register_forward_pre_hook(lambda part, _: called.append(part)))
        traced = oarlock.extension.translate(layer, input_spec)
    nodes = traced.program().nodes
    maker = {value: node for node in nodes for value in node.outputs}
    uses = Counter([*(value for node in nodes for value in node.inputs), *traced.output_values()])
    owner = {one.name: part for part in called for one in part.parameters(include_sublayers=False)}
    for node in (node for node in nodes if node.op.name == "batch_norm" and node.attributes["axis"] == 1):
        involved, before, bias = list(node.inputs), maker.get(node.inputs[0]), None
        if before and before.op.name == "add" and (reshape := maker.get(before.inputs[1])):
            involved += [*before.inputs, *reshape.inputs]
            bias = reshape.inputs[0].name if reshape.op.name == "reshape" else "something else"
            before = maker.get(before.inputs[0])
        if not before or before.op.name != "conv2d":
            continue
        convolution, norm = owner.get(before.inputs[1].name), owner.get(node.inputs[1].name)
        if (
            isinstance(convolution, oarlock.nn.Conv2D)
            and type(norm) is oarlock.nn.BatchNorm2D
            and bias == (None if convolution.bias is None else convolution.bias.name)
            # Anything else that read one of these would get the folded values.
            and all(uses[value] == 1 for value in [*involved, before.inputs[1]])
        ):
            yield convolution, norm, node


def _fold(convolution: nn.Conv2D, norm: nn.BatchNorm2D, node: Node, afterwards: ExitStack) -> None:
    """scale * (x - mean) / sqrt(variance + epsilon) + shift is a factor and an offset for each channel."""
    own = dict(norm.named_parameters())
    values = {name: one.numpy().astype("float64") for name, one in own.items()}
    factor = values.get("weight", 1) / np.sqrt(values["_variance"] + node.attributes["epsilon"])
    offset = values.get("bias", 0) - values["_mean"] * factor

    def replace(parameter: Tensor, new: Any) -> None:
        afterwards.callback(parameter.set_value, parameter.numpy())
        parameter.set_value(new.astype(parameter.dtype))

    replace(convolution.weight, convolution.weight.numpy() * factor[:, None, None, None])
    for name, parameter in own.items():  # so that they are not in the file
        afterwards.callback(setattr, norm, name, parameter)
        setattr(norm, name, None)
    afterwards.callback(delattr, norm, "forward")
    if convolution.bias is not None:
        replace(convolution.bias, convolution.bias.numpy() * factor + offset)
        norm.forward = lambda input: input  # type: ignore[method-assign]
    else:
        bias = oarlock.to_tensor(offset[:, None, None], convolution.weight.dtype, convolution.weight.place)
        norm.forward = lambda input: input + bias  # type: ignore[method-assign]
