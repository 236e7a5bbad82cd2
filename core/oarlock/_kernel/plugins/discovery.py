"""Loading the plugins of the entry-point group `oarlock`."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from typing import TYPE_CHECKING, Literal

import attrs

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    import pluggy


@attrs.frozen
class PluginRecord:
    """One row of `oarlock plugins`."""

    name: str
    distribution: str
    version: str
    state: Literal["active", "unavailable", "disabled", "failed"]
    reason: str = ""
    hooks: tuple[str, ...] = ()


def load_installed_plugins(manager: pluggy.PluginManager) -> list[PluginRecord]:
    """Register every installed plugin in order of name. One that is broken does not stop the others."""
    found = _installed(tuple((folder, _changed_at(folder)) for folder in sys.path))
    disabled = {name.strip() for name in os.environ.get("OARLOCK_DISABLE", "").split(",")} - {""}
    if unknown := disabled - {entry.name for entry, _ in found}:
        warnings.warn(
            f"OARLOCK_DISABLE names {sorted(unknown)}, but the installed plugins are "
            f"{[entry.name for entry, _ in found]}",
            RuntimeWarning,
            stacklevel=2,
        )

    records: list[PluginRecord] = []
    for entry, distribution in found:
        record = PluginRecord(entry.name, *distribution, state="active")
        if entry.name in disabled:
            manager.set_blocked(entry.name)
            record = attrs.evolve(record, state="disabled", reason="named in OARLOCK_DISABLE")
        else:
            record = _load(manager, entry, record, records)
        records.append(record)
    return records


def _changed_at(folder: str) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns  # noqa: PTH116  # pathlib is slow to import
    except OSError:
        return None


@functools.lru_cache(maxsize=1)
def _installed(search_path: object) -> list[tuple[EntryPoint, tuple[str, str]]]:
    """Each with its distribution's name and version. Every isolated test asks for this slow scan."""
    from importlib.metadata import entry_points  # slow to import, and not needed before first use

    found = [
        (one, (one.dist.name, one.dist.version) if one.dist else ("", ""))
        for one in entry_points(group="oarlock")
    ]
    return sorted(found, key=lambda pair: (pair[0].name, pair[1]))


def _load(
    manager: pluggy.PluginManager, entry: EntryPoint, record: PluginRecord, earlier: list[PluginRecord]
) -> PluginRecord:
    try:
        for other in earlier:
            if other.name == entry.name and other.state == "active":
                raise ValueError(f"{other.distribution} already provides a plugin of that name")
        manager.register(entry.load(), entry.name)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        message = (
            f"the oarlock plugin {entry.name!r} of {record.distribution} {record.version} did not load "
            f"({reason}); repair or uninstall it, or set OARLOCK_DISABLE={entry.name}"
        )
        if os.environ.get("OARLOCK_STRICT", "0") not in ("", "0"):
            raise RuntimeError(message) from error
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return attrs.evolve(record, state="failed", reason=reason)
    return record
