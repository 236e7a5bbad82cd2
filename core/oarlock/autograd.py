"""Automatic differentiation. Per-tensor hooks are methods of `Tensor`."""

from oarlock._kernel.autograd.engine import grad
from oarlock._kernel.autograd.events import register_backward_final_hook
from oarlock._kernel.autograd.graph import no_grad
from oarlock._kernel.autograd.hooks import HookHandle

__all__ = ["HookHandle", "grad", "no_grad", "register_backward_final_hook"]
