"""The hooks through which the commands join oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING

import oarlock
from oarlock import hookimpl

if TYPE_CHECKING:
    import click

    from oarlock_hookspecs import DriftMetric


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
