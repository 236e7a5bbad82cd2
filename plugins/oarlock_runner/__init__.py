"""Training from a config, as PaddleRec's trainer does. Use it as `oarlock.runner`."""

from typing import TYPE_CHECKING

from oarlock.extension import lazy_attributes

if TYPE_CHECKING:
    from oarlock_runner._api import run
    from oarlock_runner._checkpoints import Checkpoint
    from oarlock_runner._context import Context
    from oarlock_runner._data.converting import ReaderBase
    from oarlock_runner._fleet import Fleet
    from oarlock_runner._models.base import ModelBase, Outputs
    from oarlock_runner._models.inputs import Inputs
    from oarlock_runner._phase import Phase
    from oarlock_runner._saved_phase import SavedPhase
    from oarlock_runner._warm_start import WarmStart
else:
    __getattr__, __dir__ = lazy_attributes(
        __name__,
        {
            "_api": ["run"],
            "_checkpoints": ["Checkpoint"],
            "_context": ["Context"],
            "_data.converting": ["ReaderBase"],
            "_fleet": ["Fleet"],
            "_models.base": ["ModelBase", "Outputs"],
            "_models.inputs": ["Inputs"],
            "_phase": ["Phase"],
            "_saved_phase": ["SavedPhase"],
            "_warm_start": ["WarmStart"],
        },
    )

__all__ = [
    "Checkpoint",
    "Context",
    "Fleet",
    "Inputs",
    "ModelBase",
    "Outputs",
    "Phase",
    "ReaderBase",
    "SavedPhase",
    "WarmStart",
    "run",
]
