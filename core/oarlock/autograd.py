"""Automatic differentiation. Per-tensor hooks are methods of `Tensor`."""

from oarlock._kernel.autograd.events import register_backward_final_hook
from oarlock._kernel.base.hook_lists import HookHandle
from oarlock._model.py_layer import PyLayer, PyLayerContext
from oarlock._ops.grad_modes import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from oarlock._ops.gradients import backward_from as backward
from oarlock._ops.gradients import grad
from oarlock._ops.row_sparse import RowSparseTensor

__all__ = [
    "HookHandle",
    "PyLayer",
    "PyLayerContext",
    "RowSparseTensor",
    "backward",
    "enable_grad",
    "grad",
    "is_grad_enabled",
    "no_grad",
    "register_backward_final_hook",
    "set_grad_enabled",
]
