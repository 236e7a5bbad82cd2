"""Epilogues so cheap that a kernel applies them to its registers, and makes no pass of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock_native._codegen.builder import KernelBuilder
    from oarlock_native._codegen.expressions import Expr

Ending = tuple[str, ...]
"""Some of these ops: "add" of the argument `residual`, "relu", and "maximum" and "minimum" with the number at
the argument of that name. The dense GEMM also takes a 16-bit dtype last, and stores that at `narrowed`."""

BOUNDS = ("maximum", "minimum")


def require_bounds(f: KernelBuilder, ending: Ending) -> None:
    """A bound of NaN is declined, so that clipping is one instruction."""
    for bound in [f.buffer(name).load() for name in ending if name in BOUNDS]:
        f.decline_if(bound.compare("!=", bound))


def ender(f: KernelBuilder, ending: Ending) -> Callable[[Expr, Expr, Expr | None], Expr]:
    """Applies it to a vector, given that vector's place in the result and perhaps a mask of its lanes."""
    bounds = {name: f.buffer(name).load().splat(f.lanes) for name in ending if name in BOUNDS}
    residual = f.buffer("residual") if "add" in ending else f.scratch

    def ended(values: Expr, place: Expr, mask: Expr | None) -> Expr:
        for name in ending:
            if name == "add":
                values += (residual + place).load_where(mask, f.lanes)
            else:
                values = values.min(bounds[name]) if name == "minimum" else values.max(bounds.get(name, 0))
        return values

    return ended
