"""Offers the compiler for plans on the CPU. llvmlite is imported when the first one is prepared."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock import hookimpl
from oarlock_native._codegen.executable import warn_once, why_forbidden
from oarlock_native._dropout_pass import with_gradients_gated_by_dropped_values
from oarlock_native._folding import with_moves_at_their_readers
from oarlock_native._missing import MissingCompiler
from oarlock_native._window_pass import with_windows_as_convolutions

if TYPE_CHECKING:
    from oarlock.static import Program
    from oarlock_hookspecs import Backend, PlanCompiler

_OLDEST_LLVMLITE = (0, 45)


def _why_missing() -> str | None:
    remedy = "install oarlock's `native` extra: pip install 'oarlock[native]'"
    try:
        import llvmlite

        from oarlock_native._codegen.targets import host

        host()  # which imports LLVM, unless an earlier process has
    except (ImportError, OSError) as error:
        missing = "platformdirs" if "platformdirs" in str(error) else "llvmlite"
        return f"{missing} cannot be imported ({error}); {remedy}"
    release = llvmlite.__version__.split(".")[:2]
    if all(map(str.isdigit, release)) and tuple(map(int, release)) < _OLDEST_LLVMLITE:
        return f"llvmlite {llvmlite.__version__} is too old; {remedy}"
    return None


@hookimpl
def oarlock_unavailable() -> str | None:
    return _why_missing() or why_forbidden()


@hookimpl
def oarlock_program_pass(program: Program, backend: Backend) -> Program | None:
    if backend.name != "numpy":
        return None
    result = with_windows_as_convolutions(program)
    result = with_gradients_gated_by_dropped_values(result or program) or result
    return with_moves_at_their_readers(result or program) or result


@hookimpl(trylast=True)
def oarlock_plan_compiler(backend: Backend) -> PlanCompiler | None:
    if backend.name != "numpy":  # the generated code reads and returns NumPy arrays
        return None
    if reason := _why_missing():
        return MissingCompiler(reason)
    if reason := why_forbidden():
        warn_once(reason)
        return None
    from oarlock_native._compiler import NativeCompiler

    return NativeCompiler()
