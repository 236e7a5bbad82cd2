"""Stops training at the first gradient with NaN or infinity, and keeps every gradient's norm for a plot."""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

import oarlock

if TYPE_CHECKING:
    import os

    from oarlock import Tensor
    from oarlock.nn import Layer
    from oarlock.static import Program

__all__ = ["NonFiniteGradientError", "norms", "plot", "watch"]


class NonFiniteGradientError(FloatingPointError):
    """A backward pass was stopped. No `.grad` and no parameter has changed."""


@dataclass
class _History:
    name: str
    patience: int = 0
    norms: array[float] = field(default_factory=lambda: array("d"))


def _history(parameter: Tensor) -> _History:
    """Kept on the parameter, so that it lives exactly as long, and the plugin has no state of its own."""
    history: _History = parameter.annotations.setdefault("gradient_monitor", _History(parameter.name))
    return history


@oarlock.hookimpl(tryfirst=True)  # before another plugin can clip a NaN away
def oarlock_gradient(tensor: Tensor, grad: Tensor) -> None:
    history = _history(tensor)
    with np.errstate(all="ignore"):
        history.norms.append(float(np.linalg.norm(grad.numpy().astype("float64"))))
    latest = history.norms[-history.patience - 1 :]
    if len(latest) > history.patience and not any(map(math.isfinite, latest)):
        raise NonFiniteGradientError(
            f"the gradient of {history.name} has {'NaN' if math.isnan(latest[-1]) else 'infinity'} in its "
            f"backward pass {len(history.norms)}; check the batch, or lower the learning rate. If a loss "
            "scaler is to skip such steps, call oarlock_gradient_monitor.watch(model, patience=20)"
        )


def _named(model: Layer | Program) -> list[tuple[str, Tensor]]:
    if isinstance(model, oarlock.nn.Layer):
        return list(model.named_parameters())
    return [(parameter.name, parameter) for parameter in model.all_parameters()]


def watch(model: Layer | Program, patience: int = 0) -> None:
    """Name parameters by their place in `model`, and allow each `patience` bad gradients in a row."""
    if patience < 0:
        raise ValueError(f"patience must be 0 or more, not {patience}")
    for name, parameter in _named(model):
        _history(parameter).name, _history(parameter).patience = name, patience


def norms(model: Layer | Program) -> dict[str, list[float]]:
    """For each parameter that has had a gradient, its norm in each backward pass."""
    return {name: list(_history(one).norms) for name, one in _named(model) if _history(one).norms}


def plot(model: Layer | Program, path: str | os.PathLike[str]) -> None:
    """Draw `norms(model)` into a file, such as a `.png` or an `.svg`."""
    from matplotlib.figure import Figure  # slow to import, and every program loads this plugin

    if not (found := norms(model)):
        raise ValueError("this model has had no gradient yet; train it first")
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(range(1, len(one) + 1), one, marker=".")[0] for one in found.values()]
    axes.set(xlabel="backward pass", ylabel="gradient norm")
    if any(0 < norm < math.inf for one in found.values() for norm in one):
        axes.set_yscale("log")
    for text in figure.legend(lines, list(found), loc="outside right upper", fontsize="small").get_texts():
        text.set_parse_math(False)  # a name is not a formula
    figure.savefig(path)
