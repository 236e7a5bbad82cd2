"""The hooks through which the runner joins oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock import hookimpl
from oarlock_runner._api import missing_packages

if TYPE_CHECKING:
    import click


@hookimpl
def oarlock_unavailable() -> str | None:
    return missing_packages()


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.runner": "oarlock_runner"}


@hookimpl
def oarlock_commands() -> list[click.Command]:
    from oarlock_runner._command import run

    return [run]
