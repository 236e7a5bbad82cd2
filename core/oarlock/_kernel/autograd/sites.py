"""The places in a recorded backward pass where hooks can fire.

Every gradient gets one, since a hook may be added after the pass is recorded. Preparing a plan turns the
sites that have hooks into callbacks, and drops the rest.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import attrs

from oarlock._kernel.autograd.events import end_backward, retaining_link, run_gradient_hooks
from oarlock._kernel.op import Op
from oarlock._kernel.plugins.manager import implementations
from oarlock._kernel.state import thread
from oarlock._kernel.static.modes import default_main_program

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock._kernel.autograd.hooks import HookList
    from oarlock._kernel.shapes import Spec
    from oarlock._kernel.tensor import Tensor


class Site(Protocol):
    """The `site` attribute of the two ops below."""

    def has_hooks(self) -> bool: ...

    def fire(self, grads: Sequence[Tensor]) -> Sequence[Tensor]: ...


def _unchanged(*specs: Spec, site: Site) -> list[Spec]:
    return list(specs)


GRADIENT_HOOKS = Op("gradient_hooks", _unchanged, lambda context, *grads: grads, saves="nothing")
BACKWARD_END = Op("reduce_and_final_hooks", _unchanged)


@attrs.frozen(eq=False)
class _GradientSite:
    hooks: HookList
    leaf: Tensor | None
    retained: Tensor | None  # the tensor whose `.grad` is the site's second result

    def has_hooks(self) -> bool:
        return bool(self.hooks or (self.leaf is not None and implementations("oarlock_gradient")))

    def fire(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        grad = run_gradient_hooks(self.hooks, self.leaf, grads[0])
        if self.retained is None:
            return [grad]
        return [grad, grad if self.retained._grad is None else self.retained._grad]


@attrs.frozen(eq=False)
class _EndSite:
    leaves: tuple[Tensor, ...]

    def has_hooks(self) -> bool:
        return bool(
            thread.final_hooks
            or implementations("oarlock_reduce")
            or implementations("oarlock_backward_final")
            or any(leaf._reduce_hooks for leaf in self.leaves)
        )

    def fire(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        end_backward({id(leaf): (leaf, grad) for leaf, grad in zip(self.leaves, grads, strict=True)})
        assert thread.live_gradients is not None
        left = []
        for leaf in self.leaves:
            grad, thread.live_gradients[id(leaf)] = thread.live_gradients[id(leaf)], None
            if grad is None:
                raise RuntimeError(
                    f"a hook left {leaf.name}.grad as None, but a plan cannot skip a parameter's update; "
                    "leave zeros with clear_grad()"
                )
            left.append(grad)
        return left


def record_gradient_site(hooks: HookList, leaf: Tensor | None, grad: Tensor) -> Tensor:
    """Record that `grad` is the summed gradient of the tensor that owns `hooks`."""
    hooks.watched = True
    link = retaining_link(hooks)
    retained = link.tensor() if link else None
    site = _GradientSite(hooks, leaf, retained)
    if retained is None:
        return GRADIENT_HOOKS(grad, site=site)
    grad, retained._grad = GRADIENT_HOOKS.apply(grad, grad, site=site)
    return grad


def record_backward_end(gradients: Mapping[int, tuple[Tensor, Tensor]]) -> None:
    """Record the end of a backward pass, and leave a symbolic `.grad` on each leaf."""
    program = default_main_program()
    leaves, totals = [], []
    for leaf, grad in gradients.values():
        leaf._own_reduce_hooks().watched = True
        earlier = leaf._grad
        leaves.append(leaf)
        totals.append(earlier + grad if earlier is not None and earlier._storage.program is program else grad)
    values, names = [program._value_of(total) for total in totals], [f"{leaf.name}@GRAD" for leaf in leaves]
    site = _EndSite(tuple(leaves))
    node = program._append(
        BACKWARD_END, values, [value.spec for value in values], {"site": site}, names=names
    )
    for leaf, value in zip(leaves, node.outputs, strict=True):
        leaf._grad = program._new_tensor(value)
    program._leaves = (*(program._leaves or ()), *leaves)
