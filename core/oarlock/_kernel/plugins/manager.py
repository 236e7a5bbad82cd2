"""The pluggy manager: checks plugins as they register, and tells caches when the set of plugins changes."""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import pluggy

from oarlock._kernel.base.state import lock, process, stamps, thread
from oarlock._kernel.plugins.discovery import Loader
from oarlock._kernel.plugins.validation import check_plugin
from oarlock_hookspecs import hooks

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterator

Table = TypeVar("Table")
Plugin = TypeVar("Plugin")


class PluginManager(pluggy.PluginManager):
    """A pluggy manager that registers a plugin whole or not at all."""

    is_monitored = False

    def __init__(self) -> None:
        super().__init__("oarlock")
        self.add_hookspecs(hooks)
        self._loader = Loader(self)

    def register(self, plugin: object, name: str | None = None) -> str | None:
        with lock:
            registered_before = self.is_registered(plugin)
            try:
                check_plugin(self, plugin)
                return super().register(plugin, name)
            except Exception:
                if not registered_before and self.is_registered(plugin):
                    super().unregister(plugin)
                raise
            finally:
                _plugins_changed()

    def add_hookcall_monitoring(self, before: Any, after: Any) -> Callable[[], None]:
        self.is_monitored = True
        return super().add_hookcall_monitoring(before, after)

    def unregister(self, plugin: object | None = None, name: str | None = None) -> Any:
        with lock:
            try:
                return super().unregister(plugin, name)
            finally:
                _plugins_changed()


def _plugins_changed() -> None:
    process.tables = {}
    process.plugin_stamp = next(stamps)


def get_plugin_manager() -> PluginManager:
    """The pluggy manager. The first call loads the installed plugins."""
    with lock:
        # Visible before loading, since a plugin may use oarlock while it is imported.
        manager = process.plugins = process.plugins or PluginManager()
        try:
            manager._loader.load_waiting()
        except BaseException:
            process.plugins = None
            _plugins_changed()
            raise
        return manager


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
    """A value built from the plugins' hooks, cached until the set of plugins changes."""
    try:
        found: Table = process.tables[key]
        return found
    except KeyError:
        pass
    with lock:
        if get_plugin_manager()._loader.waiting:
            return build()  # not kept, so that the next call looks for that plugin again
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
        if thread.trace is not None and thread.trace.reach is not None:
            for one in found:
                thread.trace.reach.add(one.function, describe_plugin(one))
        try:
            first, manager = found[0], process.plugins
            if len(found) > 1 or first.wrapper or first.hookwrapper or not manager or manager.is_monitored:
                getattr(get_plugin_manager().hook, hook)(**arguments)
            else:  # pluggy would cost as much as the update of a small model
                first.function(*map(arguments.__getitem__, first.argnames))
        except Exception as error:
            plugins = ", ".join(describe_plugin(one) for one in found)
            error.add_note(f"raised in the hook {hook}, which is implemented by {plugins}")
            raise


def describe_plugin(implementation: pluggy.HookImpl) -> str:
    """A plugin's name and distribution, or its class where pluggy has only an id for it."""
    name = implementation.plugin_name
    for record in get_plugin_manager()._loader.records:
        if (record.name, record.state) == (name, "active"):
            return f"plugin {name!r} of {record.distribution} {record.version}"
    return f"plugin {type(implementation.plugin).__name__ if name.isdigit() else name!r}"
