"""State that lasts from step to step, in eager mode, Programs and traces alike."""

from oarlock._kernel.autograd.row_sparse import is_row_sparse
from oarlock._kernel.executor.eager_plans import EagerPlans
from oarlock._kernel.ir.traces import depends_on, is_tracing, on_every_call
from oarlock._model.jit.trusted import traceable
from oarlock._model.layer import Layer
from oarlock._model.variables import create_state, set_global_initializer
from oarlock._ops.inplace import assign_rows, only_if
from oarlock._ops.real_paddle import refuse_real_paddle
from oarlock._ops.updating import clear_gradients, gradients_of, update_sources, updating

__all__ = [
    "EagerPlans",
    "Layer",
    "assign_rows",
    "clear_gradients",
    "create_state",
    "depends_on",
    "gradients_of",
    "is_row_sparse",
    "is_tracing",
    "on_every_call",
    "only_if",
    "refuse_real_paddle",
    "set_global_initializer",
    "traceable",
    "update_sources",
    "updating",
]
