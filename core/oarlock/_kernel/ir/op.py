"""The one description of an op."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import attrs

from oarlock._kernel.ir import dispatch
from oarlock._kernel.plugins.backends import BUILT_IN

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from oarlock._kernel.base.shapes import Spec
    from oarlock._kernel.ir.tensor import Tensor

_TRAITS = {"elementwise", "view", "random", "data_sized", "inlined", "unrolled", "reentrant", "callback"}
_HOOK_SITES = ("gradient_hooks", "reduce_hooks", "reduce_and_final_hooks")
# The kernel's ops that no file or plugin can ask for by name. Each is known by its first definition.
_INTERNAL = ("assign", "assign_rows", "by_mode", "first_mentions", *_HOOK_SITES)
_internal_rules: dict[str, object] = {}


def _as_traits(traits: Iterable[str]) -> frozenset[str]:
    if unknown := set(traits) - _TRAITS:
        raise ValueError(f"unknown op traits {sorted(unknown)}; choose from {sorted(_TRAITS)}")
    return frozenset(traits)


@attrs.frozen(eq=False, repr=False)
class Op:
    """An op: tensors go in by position, and attributes by keyword.

    Attributes:
        name: What backends and model files call it. It cannot be that of a built-in op.
        infer: `infer(*specs, **attributes)` checks the inputs and returns the result's `Spec`, or a list of
            them for several results.
        gradient: `gradient(context, *output_grads)` returns a gradient or `None` for each input, written in
            oarlock's ops.
        saves: Which values the gradient rule reads from its `GradientContext`. "copies" are the inputs,
            kept so that they may be edited in place before the backward pass.
        traits: `elementwise` (each result element depends on the same element of the broadcast inputs),
            `view` (the result may share an input's memory), `random` (the kernel also gets `seed=`),
            `data_sized` (`infer` gives `None` for sizes that are read off the resulting array's `.shape`),
            `inlined` (one op only in eager mode; Programs and `converting_inputs` see its decomposition),
            `unrolled` (its decomposition loops over a size, so a plan expands it only as it runs),
            `reentrant` (its gradient rule may run a backward, so leaves' hooks wait for it) and
            `callback` (oarlock's own: a place in a recorded backward pass where Python hooks fire).
        decomposition: The same computation in simpler ops, for backends without a kernel. Without a
            gradient rule, the op is differentiated through it.
    """

    name: str
    infer: Callable[..., Spec | list[Spec]]
    gradient: Callable[..., Sequence[Tensor | None]] | None = None
    saves: Literal["inputs", "outputs", "both", "copies", "nothing"] = attrs.field(
        default="inputs", kw_only=True
    )
    traits: frozenset[str] = attrs.field(default=frozenset(), converter=_as_traits, kw_only=True)
    decomposition: Callable[..., Tensor | Sequence[Tensor]] | None = attrs.field(default=None, kw_only=True)
    _has_foreign_gradient: bool = attrs.field(init=False)

    @_has_foreign_gradient.default
    def _gradient_is_foreign(self) -> bool:
        """The kernel's own rules are spared the checks on what a rule returns."""
        return not str(getattr(self.gradient, "__module__", "")).startswith("oarlock._")

    def __attrs_post_init__(self) -> None:
        # A compiler may copy a built-in op to change its traits.
        if self.name in BUILT_IN and self.infer is not BUILT_IN[self.name].infer:
            raise ValueError(
                f"oarlock already has an op {self.name!r}; choose another name, or replace its kernel with "
                "the oarlock_kernels hook"
            )
        if self.name in _INTERNAL and _internal_rules.setdefault(self.name, self.infer) is not self.infer:
            raise ValueError(f"oarlock already has an op {self.name!r}; choose another name")
        if "callback" in self.traits and self.name not in _INTERNAL:
            raise ValueError("the trait 'callback' is oarlock's own; to run Python in a plan, give a kernel")

    def __call__(self, /, *inputs: Tensor, **attributes: Any) -> Tensor:
        """Compute or record an op that has one result."""
        if (result := dispatch.shortcuts[self, len(inputs)](inputs, attributes)) is not None:
            return result
        results = self.apply(*inputs, **attributes)
        try:
            (result,) = results
        except ValueError:
            raise TypeError(f"{self.name} has {len(results)} results; call its apply()") from None
        return result

    def apply(self, /, *inputs: Tensor, **attributes: Any) -> list[Tensor]:
        """Compute or record an op that has any number of results."""
        if "seed" in attributes and "random" in self.traits:
            raise TypeError(
                f"{self.name} is random, so its kernel's `seed` comes from oarlock.seed; "
                "give the attribute another name"
            )
        return dispatch.apply(self, inputs, attributes)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"


def built_in(op: Op) -> Op:
    """List one of the kernel's own ops."""
    BUILT_IN[op.name] = op
    return op
