"""The pluggy manager: checks plugins as they register, and tells caches when the set of plugins changes."""

from __future__ import annotations

import difflib
import inspect
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import pluggy

from oarlock._kernel.plugins.discovery import PluginRecord, load_installed_plugins
from oarlock._kernel.state import lock, process, stamps
from oarlock_hookspecs import hooks

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterator

Table = TypeVar("Table")
Plugin = TypeVar("Plugin")


class PluginManager(pluggy.PluginManager):
    """A pluggy manager that registers a plugin whole or not at all."""

    def __init__(self) -> None:
        super().__init__("oarlock")
        self.add_hookspecs(hooks)
        self._installed: list[PluginRecord] = []

    def register(self, plugin: object, name: str | None = None) -> str | None:
        with lock:
            registered_before = self.is_registered(plugin)
            try:
                self._check(plugin)
                return super().register(plugin, name)
            except Exception:
                if not registered_before and self.is_registered(plugin):
                    super().unregister(plugin)
                raise
            finally:
                _plugins_changed()

    def unregister(self, plugin: object | None = None, name: str | None = None) -> Any:
        with lock:
            try:
                return super().unregister(plugin, name)
            finally:
                _plugins_changed()

    def _check(self, plugin: object) -> None:
        known = [name for name, caller in vars(self.hook).items() if caller.has_spec()]
        for attribute in dir(plugin):
            options = self.parse_hookimpl_opts(plugin, attribute)
            if options is None:
                if attribute in known and inspect.isroutine(getattr(plugin, attribute)):
                    raise pluggy.PluginValidationError(plugin, f"mark {attribute} with @oarlock.hookimpl")
                continue
            hook = options.get("specname") or attribute
            if hook not in known and not options.get("optionalhook"):
                (nearest,) = difflib.get_close_matches(hook, known, n=1, cutoff=0)
                raise pluggy.PluginValidationError(
                    plugin, f"there is no hook {hook}; did you mean {nearest}?"
                )
            if hook == "oarlock_gradient" and (options.get("wrapper") or options.get("hookwrapper")):
                raise pluggy.PluginValidationError(
                    plugin, "oarlock_gradient is a chain and cannot be a wrapper; use tryfirst or trylast"
                )


def _plugins_changed() -> None:
    process.tables = {}
    process.plugin_stamp = next(stamps)


def get_plugin_manager() -> PluginManager:
    """The pluggy manager. The first call loads the installed plugins."""
    with lock:
        if process.plugins is None:
            # Visible before loading, since a plugin may use oarlock while it is imported.
            process.plugins = manager = PluginManager()
            try:
                manager._installed = load_installed_plugins(manager)
            except BaseException:
                process.plugins = None
                _plugins_changed()
                raise
        return process.plugins


@contextmanager
def use_plugin(plugin: Plugin) -> Iterator[Plugin]:
    """Register `plugin` for a block."""
    manager = get_plugin_manager()
    manager.register(plugin)
    try:
        yield plugin
    finally:
        if manager.is_registered(plugin):
            manager.unregister(plugin)


def table(key: Hashable, build: Callable[[], Table]) -> Table:
    """Something assembled from the plugins, kept until they change."""
    try:
        return cast("Table", process.tables[key])
    except KeyError:
        pass
    with lock:
        get_plugin_manager()
        return cast("Table", process.tables.setdefault(key, build()))


def implementations(hook: str) -> tuple[pluggy.HookImpl, ...]:
    """The implementations of `hook` in registration order, honouring `tryfirst` and `trylast`."""
    known: tuple[pluggy.HookImpl, ...] | None = process.tables.get(hook)
    return table(hook, lambda: _in_order(hook)) if known is None else known


def _in_order(hook: str) -> tuple[pluggy.HookImpl, ...]:
    manager = get_plugin_manager()
    position = {name: index for index, (name, _) in enumerate(manager.list_name_plugin())}
    found = getattr(manager.hook, hook).get_hookimpls()
    return tuple(sorted(found, key=lambda one: (one.trylast - one.tryfirst, position[one.plugin_name])))


def call_one(implementation: pluggy.HookImpl, **arguments: object) -> Any:
    """Call one implementation with the arguments that it asks for."""
    return implementation.function(*[arguments[name] for name in implementation.argnames])


def notify(hook: str, **arguments: object) -> None:
    """Fire a hook whose results are ignored. Without implementations, pluggy is never entered."""
    if found := implementations(hook):
        try:
            getattr(get_plugin_manager().hook, hook)(**arguments)
        except Exception as error:
            plugins = ", ".join(describe_plugin(one) for one in found)
            error.add_note(f"raised in the hook {hook}, which is implemented by {plugins}")
            raise


def describe_plugin(implementation: pluggy.HookImpl) -> str:
    """A plugin's name, or its class where pluggy has only an id for it."""
    name = implementation.plugin_name
    return f"plugin {type(implementation.plugin).__name__ if name.isdigit() else name!r}"
