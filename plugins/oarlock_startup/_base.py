"""What every strategy does: run the initialisers, load, and move on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from oarlock_runner import Context, Phase


class StartupBase:
    """Gives a run's variables their first values. A subclass writes `load`, or all of `startup`.

    Attributes:
        settings: The keys of `context.env["hyper_parameters"]` that it reads, and that a config so may have.
    """

    settings: ClassVar[Sequence[str]] = ()

    def __init__(self, context: Context) -> None:
        if isinstance(context, Mapping):
            raise TypeError(
                "a strategy takes an oarlock.runner.Context, as in Context([Phase(name, main, startup)])"
            )

    def startup(self, context: Context) -> None:
        """Initialise and load each phase, and advance the status. A run that resumes loads nothing here."""
        for phase in context.phases:
            context.fleet.initialise(phase)
        for phase in context.phases if context.resume_from is None else ():
            self.load(context, phase)
        context.status = "train_pass"

    def load(self, context: Context, phase: Phase) -> None:
        """Replace initial values, as with `context.warm_start`. This base keeps them all."""
