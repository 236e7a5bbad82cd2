"""Which of a checkpoint's variables a phase takes. This is settled before any value changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from oarlock_runner._phase import Phase
    from oarlock_runner._saved_phase import SavedPhase

_NAMES_SHOWN = 12


@attrs.frozen
class WarmStart:
    """What a phase took from a checkpoint.

    Attributes:
        path: The checkpoint.
        loaded: The variables that now have its values.
        fresh: Those that keep their initial values.
        unexpected: What it has that the phase has no use for.
    """

    path: Path
    loaded: tuple[str, ...]
    fresh: tuple[str, ...]
    unexpected: tuple[str, ...]

    def __str__(self) -> str:
        groups = {"loaded": self.loaded, "fresh": self.fresh, "unexpected": self.unexpected}
        return "\n".join(
            [f"from {self.path}", *(f"  {kind} {listed(names)}" for kind, names in groups.items())]
        )


def listed(names: Sequence[str]) -> str:
    text = ", ".join(name if name.isprintable() else repr(name) for name in names[:_NAMES_SHOWN])
    return f"{len(names)}{': ' if names else ''}{text}{', ...' if len(names) > _NAMES_SHOWN else ''}"


def match(phase: Phase, saved: SavedPhase, names: Iterable[str] | None, whole_model: bool) -> WarmStart:
    """With `whole_model`, no parameter or buffer among `names` may be missing."""
    declared, model, updated = phase.main_program.state_dict(), phase.model_names(), phase.updated_names()
    wanted = [names] if isinstance(names, str) else list(declared if names is None else names)
    if unknown := [name for name in wanted if name not in declared]:
        raise ValueError(f"nothing was loaded: the phase {phase.name!r} has no variables {unknown}")
    loaded = [name for name in wanted if name in saved.variables]
    if not set(loaded) & set(model):
        raise ValueError(
            f"nothing was loaded: {saved.folder} has {listed(list(saved.variables))}; the phase "
            f"{phase.name!r} needs {listed(wanted)}. Start from a checkpoint of this model"
        )
    for name in loaded:
        own, theirs = declared[name], saved.variables[name]
        if (own.shape, own.dtype.name) != (theirs["shape"], theirs["dtype"]):
            raise ValueError(
                f"nothing was loaded: {name!r} is {theirs['dtype']}{theirs['shape']} in {saved.folder}, but "
                f"{own.spec} in the phase {phase.name!r}; use the sizes that it was trained with"
            )
    if whole_model and (missing := [name for name in wanted if name in model and name not in loaded]):
        raise ValueError(
            f"nothing was loaded: the phase {phase.name!r} needs what {saved.folder} lacks, "
            f"{listed(missing)}. Use the model and sizes that it was trained with"
        )
    for name in [name for name in loaded if name in saved.plugins]:
        entries = [f"{name}.{entry}" for entry in saved.plugins[name]]
        # A mask that the update does not apply would be untrue after one step.
        if name not in updated or any(entry in declared for entry in entries):
            loaded += [entry for entry in entries if entry not in loaded]

    unexpected = [name for name in saved.variables if name not in declared and name not in loaded]
    if names is not None or not updated:  # nobody expects the optimizer's state to be used
        unexpected = [name for name in unexpected if name in saved.model]
    return WarmStart(
        saved.folder,
        tuple(sorted(loaded, key=lambda name: name not in model)),
        tuple(sorted((name for name in declared if name not in loaded), key=lambda name: name not in model)),
        tuple(unexpected),
    )
