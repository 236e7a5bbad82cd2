"""The hooks through which the commands, and the `.oarlock` format that they read, join oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING

import oarlock
from oarlock import hookimpl

if TYPE_CHECKING:
    from pathlib import Path

    import click

    from oarlock.jit import TranslatedLayer
    from oarlock_hookspecs import DriftMetric


class _OwnFormat:
    def load(self, path: Path) -> TranslatedLayer:
        return oarlock.jit.load(path)

    def save(self, layer: TranslatedLayer, path: Path) -> None:
        oarlock.jit.save(layer, path)

    def stored_bytes(self, path: Path) -> int:
        return path.stat().st_size


@hookimpl
def oarlock_unavailable() -> str | None:
    return None if oarlock.get_plugin_manager().has_plugin("asp") else "its commands need the asp plugin"


@hookimpl
def oarlock_commands() -> list[click.Command]:
    if oarlock_unavailable():
        return []
    from oarlock_compress._commands.bench import bench
    from oarlock_compress._commands.demo import demo
    from oarlock_compress._commands.inspection import inspect
    from oarlock_compress._commands.jobs import compress, prune

    return [bench, compress, demo, inspect, prune]


@hookimpl
def oarlock_metrics() -> dict[str, DriftMetric]:
    from oarlock_compress._quality.metrics import BUILT_IN

    return dict(BUILT_IN)


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {} if oarlock_unavailable() else {"oarlock.compress": "oarlock_compress.api:compress"}


@hookimpl
def oarlock_model_formats() -> dict[str, _OwnFormat]:
    return {".oarlock": _OwnFormat()}
