"""What the plugins offer, merged by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from oarlock._kernel.plugins.discovery import PluginRecord
from oarlock._kernel.plugins.manager import call_one, describe_plugin, get_plugin_manager, implementations

if TYPE_CHECKING:
    import click

    from oarlock_hookspecs import ModelFormat, StartupStrategy


def merge_offers(hook: str, kind: str, *, named_by: str = "name", **arguments: object) -> dict[str, Any]:
    """Every plugin's answer to `hook`: a mapping, or objects that carry their name in `named_by`."""
    merged: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for implementation in implementations(hook):
        answer = call_one(implementation, **arguments) or ()
        pairs = answer.items() if isinstance(answer, Mapping) else [(getattr(o, named_by), o) for o in answer]
        for name, offer in pairs:
            if name in merged:
                raise RuntimeError(
                    f"{owners[name]} and {describe_plugin(implementation)} both offer the {kind} {name!r}; "
                    "uninstall one, or name it in OARLOCK_DISABLE"
                )
            merged[name], owners[name] = offer, describe_plugin(implementation)
    return merged


def startup_strategies() -> dict[str, Callable[[Any], StartupStrategy]]:
    """The startup strategies of all plugins, by name."""
    return merge_offers("oarlock_startup_strategies", "startup strategy")


def fleets() -> dict[str, Any]:
    """The fleets of all plugins, by `fleet_mode`."""
    return merge_offers("oarlock_fleets", "fleet")


def model_format_for(extension: str) -> ModelFormat:
    """What a plugin offers for model files whose names end in `extension`."""
    formats: dict[str, ModelFormat] = merge_offers("oarlock_model_formats", "model format")
    if extension not in formats:
        raise ValueError(
            f"a model file's name must end in {' or '.join(['.oarlock', *formats])}, not {extension!r}."
            f"{absent_plugins_hint('oarlock_model_formats')}"
        )
    return formats[extension]


def plugin_commands() -> dict[str, click.Command]:
    """The subcommands of all plugins, by name."""
    return merge_offers("oarlock_commands", "command")


def list_plugins() -> list[PluginRecord]:
    """The installed plugins in loading order, then those registered by hand."""
    manager = get_plugin_manager()
    installed = {record.name for record in manager._installed}
    by_hand = [name for name, plugin in manager.list_name_plugin() if plugin and name not in installed]
    records = manager._installed + [PluginRecord(name, "", "", "active") for name in by_hand]
    return [_with_current_state(record) if record.state == "active" else record for record in records]


def _with_current_state(record: PluginRecord) -> PluginRecord:
    manager = get_plugin_manager()
    plugin = manager.get_plugin(record.name)
    if plugin is None:
        return attrs.evolve(record, state="disabled", reason="unregistered")
    hooks = tuple(sorted(caller.name for caller in manager.get_hookcallers(plugin) or ()))
    for implementation in implementations("oarlock_unavailable"):
        if implementation.plugin is plugin and (reason := call_one(implementation)):
            return attrs.evolve(record, state="unavailable", reason=reason, hooks=hooks)
    return attrs.evolve(record, hooks=hooks)


def absent_plugins_hint(hook: str | None = None) -> str:
    """For an error about something missing: the installed plugins that might have offered it.

    Those that are loaded are asked whether they are available, which can be slow, only if they have `hook`.
    """
    manager = get_plugin_manager()
    asked = [None, *(one.plugin for one in (implementations(hook) if hook else ()))]
    records = [
        _with_current_state(record) if record.state == "active" else record
        for record in manager._installed
        if manager.get_plugin(record.name) in asked
    ]
    absent = [f"{r.name} is {r.state} ({r.reason})" for r in records if r.state != "active"]
    return f" Of the installed plugins, {'; '.join(absent)}." if absent else ""
