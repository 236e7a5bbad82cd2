"""Record a Program once, and run it many times."""

from oarlock._kernel.plugins.namespaces import mounted_attributes as _mounted_attributes
from oarlock._kernel.static.executor import CacheInfo, Executor, PreparedProgram
from oarlock._kernel.static.inputs import InputSpec, data
from oarlock._kernel.static.modes import default_main_program, default_startup_program, program_guard
from oarlock._kernel.static.program import Program
from oarlock._kernel.static.scope import Scope, ScopeVariable, global_scope, scope_guard
from oarlock.static import nn

__all__ = [
    "CacheInfo",
    "Executor",
    "InputSpec",
    "PreparedProgram",
    "Program",
    "Scope",
    "ScopeVariable",
    "data",
    "default_main_program",
    "default_startup_program",
    "global_scope",
    "nn",
    "program_guard",
    "scope_guard",
]

__getattr__ = _mounted_attributes(__name__)
