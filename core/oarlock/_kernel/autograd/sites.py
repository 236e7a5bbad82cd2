"""The places in a recorded backward pass where hooks can fire.

Every gradient gets one, since a hook may be added after the pass is recorded. Preparing a plan turns the
sites that have hooks into callbacks, and drops the rest.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from oarlock._kernel.autograd.events import (
    has_end_hooks,
    has_reduce_hooks,
    retaining_link,
    run_gradient_hooks,
)
from oarlock._kernel.autograd.leaves import gradient_to_add_to, set_grad
from oarlock._kernel.autograd.row_sparse import as_row_sparse, from_parts, is_row_sparse, parts_of
from oarlock._kernel.base.hook_lists import HookList
from oarlock._kernel.base.shapes import Spec, with_size
from oarlock._kernel.base.state import thread
from oarlock._kernel.ir.modes import default_main_program
from oarlock._kernel.ir.op import Op
from oarlock._kernel.plugins.manager import implementations

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from oarlock._kernel.autograd.events import Backward, Gradients
    from oarlock._kernel.ir.tensor import Tensor

_UNKNOWN: Any = None


class Site(Protocol):
    """The `site` attribute of the ops below."""

    @property
    def layout(self) -> _GradientLayout: ...

    def has_hooks(self) -> bool: ...

    def fire(self, parts: Sequence[Tensor]) -> Sequence[Tensor]: ...


@attrs.frozen
class _GradientLayout:
    """For each gradient at a site: its spec if it is row-sparse (indices and values), or else `None`."""

    specs: tuple[Spec | None, ...]

    @classmethod
    def of(cls, grads: Iterable[Tensor]) -> _GradientLayout:
        return cls(tuple(grad.spec if is_row_sparse(grad) else None for grad in grads))

    def _group(self, parts: Iterable[Any]) -> Iterator[tuple[Spec | None, list[Any]]]:
        rest = iter(parts)
        return ((spec, list(itertools.islice(rest, 2 if spec else 1))) for spec in self.specs)

    def unflatten(self, parts: Iterable[Tensor]) -> list[Tensor]:
        return [from_parts(own, spec.shape) if spec else own[0] for spec, own in self._group(parts)]

    def flatten(self, grads: Iterable[Tensor]) -> list[Tensor]:
        pairs = zip(self.specs, grads, strict=True)
        return [part for spec, grad in pairs for part in (parts_of(as_row_sparse(grad)) if spec else [grad])]

    def results(self, specs: Iterable[Spec]) -> list[Spec]:
        """The output specs. A hook may change a row-sparse gradient's number of rows."""
        return [
            with_size(one, 0, _UNKNOWN) if spec else one for spec, own in self._group(specs) for one in own
        ]


def _infer_site(*specs: Spec, site: Site) -> list[Spec]:
    return site.layout.results(specs)


GRADIENT_HOOKS = Op(
    "gradient_hooks", _infer_site, lambda context, *grads: grads, saves="nothing", traits={"callback"}
)
REDUCE_HOOKS = Op("reduce_hooks", lambda *specs, site: [], traits={"callback"})
BACKWARD_END = Op("reduce_and_final_hooks", _infer_site, traits={"callback"})


@attrs.frozen(eq=False)
class _GradientSite:
    layout: _GradientLayout
    hooks: HookList
    leaf: Tensor | None
    retained: Tensor | None  # the tensor whose `.grad` is the site's second result

    def has_hooks(self) -> bool:
        return bool(self.hooks or (self.leaf is not None and implementations("oarlock_gradient")))

    def fire(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        grad = run_gradient_hooks(self.hooks, self.leaf, self.layout.unflatten(parts)[0])
        if self.retained is None:
            return self.layout.flatten([grad])
        return [grad, grad if self.retained._grad is None else self.retained._grad]


@attrs.frozen(eq=False)
class _ReduceSite:
    """It has no results. What its hooks leave in `.grad` comes out of the `_EndSite`."""

    layout: _GradientLayout
    leaves: tuple[Tensor, ...]

    def has_hooks(self) -> bool:
        return has_reduce_hooks(self.leaves)

    def gradients(self, parts: Sequence[Tensor]) -> Gradients:
        return {id(pair[0]): pair for pair in zip(self.leaves, self.layout.unflatten(parts), strict=True)}

    def fire(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        assert thread.backward is not None
        thread.backward.reduce(self.gradients(parts))
        return []


class _EndSite(_ReduceSite):
    def has_hooks(self) -> bool:
        return has_end_hooks(self.leaves)

    def fire(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        assert thread.backward is not None
        assert thread.live_gradients is not None
        thread.backward.finish(self.gradients(parts))
        left = []
        for leaf in self.leaves:
            grad, thread.live_gradients[id(leaf)] = thread.live_gradients[id(leaf)], None
            if grad is None:
                raise RuntimeError(
                    f"a hook left {leaf.name}.grad as None, but a plan cannot skip a parameter's update; "
                    "leave zeros with clear_grad()"
                )
            left.append(grad)
        return self.layout.flatten(left)


def record_gradient_site(hooks: HookList, leaf: Tensor | None, grad: Tensor) -> Tensor:
    """Record that `grad` is the summed gradient of the tensor that owns `hooks`."""
    hooks.watched = True
    link = retaining_link(hooks)
    retained = link.tensor() if link else None
    if retained is None:
        site = _GradientSite(_GradientLayout.of([grad]), hooks, leaf, None)
        return site.layout.unflatten(GRADIENT_HOOKS.apply(*parts_of(grad), site=site))[0]
    site = _GradientSite(_GradientLayout((None, None)), hooks, leaf, retained)
    grad, retained._grad = GRADIENT_HOOKS.apply(grad, grad, site=site)
    return grad


def _total(leaf: Tensor, grad: Tensor) -> Tensor:
    earlier, program = gradient_to_add_to(leaf), default_main_program()
    adds = earlier is not None and (thread.trace is not None or earlier._storage.program is program)
    return earlier + grad if earlier is not None and adds else grad


def _record(op: Op, kind: type[_ReduceSite], leaves: Iterable[Tensor], totals: list[Tensor]) -> list[Tensor]:
    program, site = default_main_program(), kind(_GradientLayout.of(totals), tuple(leaves))
    values = [program._value_of(part) for part in site.layout.flatten(totals)]
    node = program._append(op, values, op.infer(*(value.spec for value in values), site=site), {"site": site})
    return site.layout.unflatten(map(program._new_tensor, node.outputs)) if node.outputs else []


def record_reduce_site(backward: Backward, gradients: Gradients) -> None:
    """Record that these gradients are complete."""
    backward.reduced.update(gradients)
    pairs = gradients.values()
    _record(REDUCE_HOOKS, _ReduceSite, [leaf for leaf, _ in pairs], [_total(*pair) for pair in pairs])


def record_backward_end(backward: Backward, gradients: Gradients) -> None:
    """Record the end of a backward pass, and leave a symbolic `.grad` on each leaf."""
    backward.refuse_late_gradients(gradients)
    program = default_main_program()
    for key, (leaf, grad) in gradients.items():
        leaf._own_reduce_hooks().watched = True
        set_grad(leaf, _total(leaf, grad))
        backward.updated[key] = leaf
    program._leaves = (*(program._leaves or ()), *(leaf for leaf, _ in gradients.values()))
    if backward.is_outermost:
        leaves = [leaf for leaf in backward.updated.values() if gradient_to_add_to(leaf) is not None]
        totals: list[Any] = list(map(gradient_to_add_to, leaves))
        for leaf, grad in zip(leaves, _record(BACKWARD_END, _EndSite, leaves, totals), strict=True):
            grad._rename(f"{leaf.name}@GRAD")
            set_grad(leaf, grad)
