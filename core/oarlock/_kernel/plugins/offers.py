"""What the plugins offer, merged by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from oarlock._kernel.plugins.discovery import PluginError, PluginRecord
from oarlock._kernel.plugins.manager import call_one, describe_plugin, get_plugin_manager, implementations
from oarlock._kernel.plugins.validation import NAMED_BY

if TYPE_CHECKING:
    from pluggy import HookImpl

_KINDS = {
    "oarlock_backends": "device",
    "oarlock_commands": "command",
    "oarlock_fleets": "fleet",
    "oarlock_kernels": "kernel",
    "oarlock_mask_algorithms": "mask algorithm",
    "oarlock_metrics": "metric",
    "oarlock_model_formats": "model format",
    "oarlock_namespaces": "namespace",
    "oarlock_ops": "op",
    "oarlock_parameter_state": "checkpoint prefix",
    "oarlock_recipes": "recipe",
    "oarlock_startup_strategies": "startup strategy",
}


def offers(hook: str, **arguments: object) -> dict[str, Any]:
    """What all plugins offer with `hook`, such as "oarlock_startup_strategies", by name."""
    return {name: offer for name, (offer, _) in offers_with_owners(hook, **arguments).items()}


def offers_with_owners(hook: str, **arguments: object) -> dict[str, tuple[Any, HookImpl]]:
    if hook not in _KINDS:
        raise ValueError(f"{hook!r} is no hook that offers things by name; choose from {list(_KINDS)}")
    merged: dict[str, tuple[Any, HookImpl]] = {}
    for owner in implementations(hook):
        try:
            pairs = _by_name(hook, call_one(owner, **arguments) or {})
        except Exception as error:
            error.add_note(f"raised in the hook {hook} of {describe_plugin(owner)}")
            raise
        for name, offer in pairs:
            if name in merged:
                raise PluginError(
                    f"{describe_plugin(merged[name][1])} and {describe_plugin(owner)} both offer the "
                    f"{_KINDS[hook]} {name!r}; uninstall one, or name it in OARLOCK_DISABLE"
                )
            merged[name] = offer, owner
    return merged


def _by_name(hook: str, answer: Any) -> list[tuple[str, Any]]:
    if isinstance(answer, Mapping):
        return list(answer.items())
    attribute = NAMED_BY.get(hook)
    if attribute is None or not isinstance(answer, Iterable):
        raise TypeError(f"{hook} must return a {'list' if attribute else 'dict by name'}, not {answer!r}")
    return [(getattr(offer, attribute), offer) for offer in answer]


def list_plugins() -> list[PluginRecord]:
    """The installed plugins in loading order, then those registered by hand."""
    manager = get_plugin_manager()
    installed = {record.name for record in manager._loader.records}
    by_hand = [name for name, plugin in manager.list_name_plugin() if plugin and name not in installed]
    records = manager._loader.records + [PluginRecord(name, "", "", "active") for name in by_hand]
    return [_with_current_state(record) if record.state == "active" else record for record in records]


def _with_current_state(record: PluginRecord) -> PluginRecord:
    manager = get_plugin_manager()
    plugin = manager.get_plugin(record.name)
    if plugin is None:
        return attrs.evolve(record, state="disabled", reason="unregistered")
    hooks = tuple(sorted(caller.name for caller in manager.get_hookcallers(plugin) or ()))
    for implementation in implementations("oarlock_unavailable"):
        try:
            reason = implementation.plugin is plugin and call_one(implementation)
        except Exception as error:  # the listing is how one finds a broken plugin
            reason = f"its oarlock_unavailable raised {type(error).__name__}: {error}"
        if reason:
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
        for record in manager._loader.records
        if manager.get_plugin(record.name) in asked
    ]
    absent = [f"{r.name} is {r.state} ({r.reason})" for r in records if r.state != "active"]
    return f" Of the installed plugins, {'; '.join(absent)}." if absent else ""
