"""What `static_program` gives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

from oarlock import Tensor, static

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence


@attrs.define(eq=False)
class StaticProgram:
    """The defaults of a test in static mode.

    Attributes:
        main: Where the test's ops are recorded.
        startup: Where its initialisers are.
        scope: Where its variables are.
        executor: For the current device.
    """

    main: static.Program = attrs.Factory(static.default_main_program)
    startup: static.Program = attrs.Factory(static.default_startup_program)
    scope: static.Scope = attrs.Factory(static.global_scope)
    executor: static.Executor = attrs.Factory(static.Executor)

    def initialise(self) -> None:
        """Run the startup program, which gives every variable its first value."""
        self.executor.run(self.startup, scope=self.scope)

    def run(
        self, feed: Mapping[str, Any] | None = None, fetch_list: Sequence[Tensor | str] = ()
    ) -> list[Any]:
        """Run the main program. If no variable has a value yet, `initialise` comes first."""
        if not any(self.scope.find_var(name) for name in self.main.state_dict()):
            self.initialise()
        return self.executor.run(self.main, feed, fetch_list, scope=self.scope)
