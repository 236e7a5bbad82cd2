"""Mounts mixed precision inside oarlock."""

from __future__ import annotations

from oarlock import hookimpl


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.amp": "oarlock_amp", "oarlock.static.amp": "oarlock_amp.static"}
