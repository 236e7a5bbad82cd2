"""What a checkpoint notes of the config that made it, so that using it with another is not silent."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock_runner._checkpoints import phase_name_in, read_index

if TYPE_CHECKING:
    from oarlock_runner._building import Builder
    from oarlock_runner._config.schema import RunnerConfig
    from oarlock_runner._phase import Phase


def settings_of(builder: Builder, runner: RunnerConfig) -> dict[str, str]:
    """What makes it another run, as opposed to more epochs or processes for the same."""
    config, asp = builder.config, runner.asp
    settings = {
        **config.hyper_parameters,
        "optimizer": f"{config.optimizer.kind} {config.optimizer.learning_rate}",
        "asp": asp and " ".join([f"{asp.keep}:{asp.m}", *(f"-{name}" for name in asp.excluded_layers)]),
        "finetuning_aspect_varnames": list(runner.finetuning_aspect_varnames),
        "init_model_path": runner.init_model_path,
        "seed": runner.seed,
    }
    for phase in config.phases_of(runner):
        own = {**_meaning(builder, phase.name), "data_path": config.datasets[phase.dataset_name].data_path}
        settings |= {f"{phase.name}.{key}": value for key, value in own.items()}
    return {key: str(value) for key, value in settings.items()}


def _meaning(builder: Builder, name: str) -> dict[str, str]:
    """What gives a phase's variables their meaning, and cannot be told from their shapes."""
    phase = builder.config.phases[name]
    dataset = builder.dataset(phase.dataset_name)
    slots = dataset.format.slots
    return {
        "model": Path(phase.model).name,
        "slots": " ".join(slot for slot in slots.names if slot != slots.label),
        "dense_transform": str(dataset.config.dense_transform),
        "hash_ids": str(dataset.config.hash_ids),
    }


def warn_of_changes(path: Path, then: Mapping[str, str], now: Mapping[str, str], remedy: str) -> None:
    if changes := [
        f"{key} was {then.get(key)!r}" for key in {**then, **now} if then.get(key) != now.get(key)
    ]:
        warnings.warn(f"{path} was trained with other settings: {'; '.join(changes)}. {remedy}", stacklevel=2)


def warn_if_evaluated_otherwise(builder: Builder, phase: Phase, path: Path) -> None:
    if path.is_dir() and phase.name in builder.config.phases:
        index, now = read_index(path), _meaning(builder, phase.name)
        trained = phase_name_in(index, phase, path)
        then = {key: index["settings"].get(f"{trained}.{key}", value) for key, value in now.items()}
        warn_of_changes(path, then, now, f"Give the phase {phase.name!r} the same, or its figures mislead")
