"""Saving a layer as a model that runs without its source."""

from oarlock._kernel.jit.loading import TranslatedLayer, load
from oarlock._kernel.jit.saving import _clear_save_pre_hooks, register_save_pre_hook, save  # noqa: F401

__all__ = ["TranslatedLayer", "load", "register_save_pre_hook", "save"]
