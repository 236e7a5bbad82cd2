"""Reading an optimizer's `parameters`: tensors, or groups of them with options of their own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from oarlock import Tensor
from oarlock.extension.training import refuse_real_paddle
from oarlock.optimizer._rate import non_negative
from oarlock.regularizer import L2Decay

Options = dict[str, Any]


def as_parameters(parameters: Iterable[Any]) -> list[Tensor]:
    if isinstance(parameters, Tensor | Mapping):
        raise TypeError("parameters must be a list of tensors or of groups; put this one in a list")
    unique = list({id(parameter): parameter for parameter in parameters}.values())
    for parameter in unique:
        if not isinstance(parameter, Tensor) or not parameter.is_leaf:
            refuse_real_paddle(parameter)
            given = "the result of an op" if isinstance(parameter, Tensor) else type(parameter).__name__
            raise TypeError(f"parameters must be leaf tensors, as model.parameters() gives, not {given}")
    return unique


def checked_options(options: Mapping[str, Any]) -> Options:
    """With `weight_decay` as a regularizer, or `None`."""
    rate, decay, clip = options["learning_rate"], options["weight_decay"], options["grad_clip"]
    refuse_real_paddle(decay, clip)
    if not (clip is None or callable(clip)):
        raise TypeError(f"grad_clip must be such as nn.ClipGradByGlobalNorm(1.0), not {clip!r}")
    if not (decay is None or callable(decay)):
        decay = L2Decay(float(decay)) if non_negative("weight_decay", decay) else None
    return {
        **options,
        "weight_decay": decay,
        "learning_rate": None if rate is None else non_negative("learning_rate", rate),
    }


def read_groups(parameters: Iterable[Any], defaults: Options) -> dict[Tensor, Options]:
    """Each parameter's options. Those of one group share one dict."""
    items = parameters if isinstance(parameters, Tensor | Mapping) else list(parameters)
    if not (isinstance(items, list) and items and all(isinstance(item, Mapping) for item in items)):
        found = dict.fromkeys(as_parameters(items), defaults)
    else:
        found = {}
        for group in items:
            if "params" not in group or not group.keys() <= {"params", *defaults}:
                raise ValueError(
                    f"a group needs 'params', and may set {list(defaults)}; but it has {list(group)}"
                )
            options = checked_options({**defaults, **{k: v for k, v in group.items() if k != "params"}})
            for parameter in as_parameters(
                [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
            ):
                if found.setdefault(parameter, options) is not options:
                    raise ValueError(f"{parameter.name} is in two parameter groups; keep it in one")
    if not found:
        raise ValueError("parameters is empty, so there is nothing to train; pass model.parameters()")
    return found
