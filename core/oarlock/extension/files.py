"""Model formats and checkpoints."""

from oarlock._model.checkpoints.kept import keep_with_program, kept_restorers, kept_states
from oarlock._model.checkpoints.pairing import pair_parameters, parameter_names
from oarlock._model.checkpoints.restoring import checked_entry, plugin_state, plugin_state_restorers
from oarlock._model.files import copy_permissions, file_path, write_atomically
from oarlock._model.saved.rewritten import rewrite_model
from oarlock._model.saved.saving import saving, translate
from oarlock._model.saved.sources import format_of, open_model
from oarlock._model.saved.weights import mark_loaded

__all__ = [
    "checked_entry",
    "copy_permissions",
    "file_path",
    "format_of",
    "keep_with_program",
    "kept_restorers",
    "kept_states",
    "mark_loaded",
    "open_model",
    "pair_parameters",
    "parameter_names",
    "plugin_state",
    "plugin_state_restorers",
    "rewrite_model",
    "saving",
    "translate",
    "write_atomically",
]
