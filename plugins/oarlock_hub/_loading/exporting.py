"""A torch module as an ONNX file, and as a loaded model that gives the same outputs."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch

import oarlock
from oarlock_hub._loading.checking import require_agreement

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from pathlib import Path

    from oarlock.jit import TranslatedLayer
    from oarlock.static import InputSpec
    from oarlock_hub._loading.checking import Arrays, Probes

_OPSET = 18


@attrs.frozen
class TorchModel:
    """
    Attributes:
        call: From tensors by input name, to tensors by output name.
        inputs: Their free sizes are names.
    """

    module: Any
    call: Callable[[dict[str, Any]], dict[str, Any]]
    inputs: Sequence[InputSpec]

    def __call__(self, feed: Arrays) -> Arrays:
        with _evaluating(self.module):
            return {name: one.numpy() for name, one in self.call(self.tensors(feed)).items()}

    def tensors(self, feed: Arrays) -> dict[str, Any]:
        return {str(spec.name): torch.from_numpy(np.array(feed[str(spec.name)])) for spec in self.inputs}


def flattened(result: Any, name: str = "output") -> dict[str, Any]:
    """The tensors in whatever a module returns, by name."""
    if isinstance(result, torch.Tensor):
        return {name: result}
    parts: Mapping[Any, Any] = result if isinstance(result, Mapping) else {}
    if isinstance(result, tuple | list):
        parts = {f"{name}_{at}": one for at, one in enumerate(result)}
    return {key: one for own, part in parts.items() for key, one in flattened(part, str(own)).items()}


def exported(
    model: TorchModel, name: str, probes: Probes, file: Path, keeps_weights: bool
) -> TranslatedLayer:
    """By TorchScript, which takes seconds, or else by torch.export. The first probe is the example.

    With `keeps_weights`, nothing is folded, so that each parameter has torch's name and layout.
    """
    failures = []
    for is_traced in (True, False):
        try:
            _export(model, *probes[0], file, is_traced, keeps_weights)
            layer = oarlock.onnx.load(file)
            require_agreement(layer, probes)
        except Exception as error:  # torch's exporters raise many kinds
            way = "TorchScript" if is_traced else "torch.export"
            failures.append(f"\nWith {way}: {str(error).strip()[:600].replace(str(file), 'it')}")
        else:
            return layer
    raise ValueError(f"{name} cannot be exported so that it gives the same outputs.{''.join(failures)}")


def _export(
    model: TorchModel, feed: Arrays, outputs: Arrays, file: Path, is_traced: bool, keeps_weights: bool
) -> None:
    example = model.tensors(feed)
    axes = {
        str(spec.name): {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for spec in model.inputs
    }
    options = {"dynamic_shapes": (tuple(axes.values()),), "optimize": not keeps_weights}
    with _evaluating(model.module), _quietly():
        torch.onnx.export(
            _with_plain_arguments(model, list(example)),
            tuple(example.values()),
            str(file),
            input_names=list(example),
            output_names=list(outputs),
            opset_version=_OPSET,
            dynamo=not is_traced,
            verbose=False,
            **({"dynamic_axes": axes, "do_constant_folding": not keeps_weights} if is_traced else options),
        )


def _with_plain_arguments(model: TorchModel, names: list[str]) -> Any:
    """It has the module's parts as its own, so that their names get no prefix."""

    def forward(self: object, *inputs: Any) -> tuple[Any, ...]:
        return tuple(model.call(dict(zip(names, inputs, strict=True))).values())

    plain = type(type(model.module).__name__, (torch.nn.Module,), {"forward": forward})()
    for name, part in model.module.named_children():
        plain.add_module(name, part)
    for name, parameter in model.module.named_parameters(recurse=False):
        plain.register_parameter(name, parameter)
    for name, buffer in model.module.named_buffers(recurse=False):
        plain.register_buffer(name, buffer)
    return plain.eval()


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of all that might go wrong, and the probes then show whether it has."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
