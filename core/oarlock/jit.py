"""Running functions and layers as plans, and saving them as models that run without their source."""

from oarlock._kernel.jit.loading import load
from oarlock._kernel.jit.saving import _clear_save_pre_hooks, register_save_pre_hook, save  # noqa: F401
from oarlock._kernel.jit.to_static import StaticFunction, to_static
from oarlock._kernel.jit.translated import TranslatedLayer

__all__ = ["StaticFunction", "TranslatedLayer", "load", "register_save_pre_hook", "save", "to_static"]
