"""An optimizer's state dict. Its keys, such as `param_0.moment1`, go by position and not by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from oarlock.extension import checked_entry, plugin_state, plugin_state_restorers, storage_of

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock import Tensor

    Slots = Callable[[Tensor, bool], Mapping[str, Tensor]]  # by parameter, and whether a frozen one has any


def export(parameters: Sequence[Tensor], slots: Slots) -> dict[str, Any]:
    return {
        f"param_{index}.{name}": tensor
        for index, parameter in enumerate(parameters)
        for name, tensor in {**slots(parameter, False), **plugin_state(parameter)}.items()
    }


def restore(
    parameters: Sequence[Tensor], slots: Slots, state: Mapping[str, Any], then: Callable[[], object]
) -> None:
    """Check all of `state`, and only then apply it."""
    entries: list[dict[str, Any]] = [{} for _ in parameters]
    for key, values in state.items():
        match = re.fullmatch(r"param_(\d+)\.(.+)", str(key))
        if match is None or int(match[1]) >= len(parameters):
            raise ValueError(
                f"nothing was loaded: {key!r} is no entry of an oarlock optimizer with {len(parameters)} "
                "parameters. Give it the same parameters, in the same order, as when the state was saved"
            )
        entries[int(match[1])][match[2]] = values

    changes, restorers = [], []
    for index, (parameter, own) in enumerate(zip(parameters, entries, strict=True)):
        kept = slots(parameter, bool(own))
        if parameter.stop_gradient and own.keys().isdisjoint(kept):
            kept = {}
        for name, slot in kept.items():
            key = f"param_{index}.{name}"
            if name not in own:
                raise ValueError(
                    f"nothing was loaded: the state lacks {key!r}, for {parameter.name}. Use the optimizer "
                    "and options that it was saved with, and freeze what was frozen then"
                )
            changes.append((slot, checked_entry(key, own.pop(name), storage_of(slot).spec)))
        restorers += plugin_state_restorers(parameter, own)
    for slot, array in changes:
        slot.set_value(array)
    for apply in (*restorers, then):
        apply()
