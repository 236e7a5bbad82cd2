"""When the gradient, reduce and final hooks fire. Eager backward and plans both come through here."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Self

from oarlock._kernel.autograd.leaves import gradient_lock, gradient_to_add_to, set_grad
from oarlock._kernel.base.hook_lists import HookHandle, HookList, call_hook, describe_hook
from oarlock._kernel.base.state import overriding, thread
from oarlock._kernel.ir.scope import real_storage
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.manager import call_one, describe_plugin, implementations, notify

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

    from oarlock._kernel.ir.program import Program

    Gradients = Mapping[int, tuple[Tensor, Tensor]]  # by a leaf's id: the leaf, and its gradient


class RetainGradient:
    """The link that `retain_grads()` adds to a tensor's chain of hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)

    def __call__(self, grad: Tensor) -> None:
        if (tensor := self.tensor()) is None:
            return
        kept = grad._snapshot()
        if tensor._grad is not None and tensor._grad._storage.value is not None:
            tensor._grad._storage.latest = kept._storage  # `.grad` stays symbolic, so it can be fetched
        else:
            tensor._grad = kept


def retaining_link(hooks: HookList) -> RetainGradient | None:
    """The chain's `retain_grads()` link, if it has one."""
    return next((hook for hook in hooks if isinstance(hook, RetainGradient)), None)


def run_gradient_hooks(hooks: HookList | None, leaf: Tensor | None, grad: Tensor) -> Tensor:
    """Pass `grad` through a tensor's own hooks and then, for a leaf, the plugins'."""
    plugins = implementations("oarlock_gradient") if leaf is not None else ()
    if not hooks and not plugins:
        return grad
    with overriding(thread, grad_enabled=True):
        # Each hook gets its own tensor: it may keep or edit it, and the array may be a sibling's too.
        for hook in hooks or ():
            given = _copy_for_hook(grad)
            grad = _check_hook_result(call_hook("gradient", hook, given), given, describe_hook(hook))
        for plugin in plugins:
            given = _copy_for_hook(grad)
            try:
                result = call_one(plugin, tensor=leaf, grad=given)
            except Exception as error:
                error.add_note(f"raised in the hook oarlock_gradient of {describe_plugin(plugin)}")
                raise
            grad = _check_hook_result(result, given, f"of {describe_plugin(plugin)}")
    return grad


def _copy_for_hook(grad: Tensor) -> Tensor:
    return grad._snapshot() if grad.stop_gradient else grad.clone()  # `create_graph` needs the history


def _check_hook_result(result: object, given: Tensor, hook_name: str) -> Tensor:
    if result is None:
        return given
    if not isinstance(result, Tensor):
        raise TypeError(
            f"the gradient hook {hook_name} returned {type(result).__name__}; return a Tensor "
            "(see oarlock.to_tensor), or None to keep the gradient"
        )
    if real_storage(result._storage).spec != given.spec:
        raise RuntimeError(
            f"the gradient hook {hook_name} returned {result.spec} for a gradient of {given.spec}; "
            "a replacement must have the same shape and dtype"
        )
    return result


def register_backward_final_hook(hook: Callable[[], object]) -> HookHandle:
    """Call `hook()` once, when this thread's current or next outermost backward ends, in a plan too."""
    if thread.trace is not None and thread.trace.reach is None:  # a saved model has no backward
        return HookList().add(hook)
    if thread.final_hooks is None:
        thread.final_hooks = HookList()
    return thread.final_hooks.add(hook)


class Backward:
    """Marks this thread as inside a backward: one that runs, or one that is recorded in `program`."""

    program: Program | None = None
    owns_gradients = False  # whether they are new tensors, which no hook has seen or will
    updated: dict[int, Tensor]  # the leaves that have got a gradient, from nested passes too
    reduced: set[int]  # those of them whose reduce hooks have fired

    def __enter__(self) -> Self:
        outer = self.outer = thread.backward
        if outer is None or outer.program is not self.program:
            self.is_outermost, self.updated, self.reduced = True, {}, set()
        else:
            self.is_outermost, self.updated, self.reduced = False, outer.updated, outer.reduced
        thread.backward = self
        return self

    def __exit__(self, error_type: object, *exception: object) -> None:
        thread.backward = self.outer
        if error_type is not None and self.is_outermost and self.program is None:
            thread.final_hooks = None

    def reduce(self, gradients: Gradients) -> None:
        """These are complete. Those that have reduce hooks go to `.grad` now, and their hooks fire."""
        hooked = {key: pair for key, pair in gradients.items() if has_reduce_hooks(pair[:1])}
        if hooked and self.is_outermost:
            self._add(hooked)
            self._run_reduce_hooks(hooked)

    def finish(self, gradients: Gradients) -> None:
        """Add the other gradients to `.grad`. The outermost backward then fires the remaining hooks."""
        if self.reduced:
            self.refuse_late_gradients(gradients)
            gradients = {key: pair for key, pair in gradients.items() if key not in self.reduced}
        self._add(gradients)
        if not self.is_outermost:
            return
        if _has_final_hooks() or (not self.owns_gradients and has_reduce_hooks(self.updated.values())):
            # A backward inside a hook may reach more leaves.
            while rest := [key for key in self.updated if key not in self.reduced]:
                self._run_reduce_hooks(rest)
            # A final hook that one of these registers waits for the next backward, so it may register itself.
            final_hooks, thread.final_hooks, self.reduced = thread.final_hooks, None, set()
            with overriding(thread, grad_enabled=True):
                for hook in final_hooks or ():
                    call_hook("backward-final", hook)
                notify("oarlock_backward_final", leaves=tuple(self.updated.values()))
        self.updated = {}  # a plan may have another backward

    def refuse_late_gradients(self, gradients: Gradients) -> None:
        if not self.is_outermost and (late := [gradients[key][0] for key in self.reduced & gradients.keys()]):
            raise RuntimeError(
                f"a nested backward reaches {late[0].name} after its reduce hooks, which took its gradient "
                "for complete; run it in a PyLayer's backward, or in an op with the trait 'reentrant'"
            )

    def _add(self, gradients: Gradients) -> None:
        as_they_are = self.owns_gradients and thread.trace is None and not thread.live_gradients
        with gradient_lock:  # other threads may be adding to the same leaves
            for key, (leaf, grad) in gradients.items():
                if as_they_are and leaf._grad is None:
                    leaf._grad, leaf._zeroed = grad, None
                elif (earlier := gradient_to_add_to(leaf)) is None or earlier._storage.value is not None:
                    set_grad(leaf, grad._snapshot())
                else:
                    with overriding(thread, grad_enabled=False):
                        set_grad(leaf, earlier + grad)
                self.updated[key] = leaf

    def _run_reduce_hooks(self, keys: Collection[int]) -> None:
        # A reduce hook's own backward may add to any leaf.
        with overriding(thread, grad_enabled=True), overriding(self, reduced=set()):
            for leaf in map(self.updated.__getitem__, keys):
                for hook in leaf._reduce_hooks or ():
                    call_hook("reduce", hook)
                notify("oarlock_reduce", tensor=leaf)
        self.reduced.update(keys)


def hooks_every_leaf() -> bool:
    """Whether a plugin has a gradient or reduce hook."""
    return bool(implementations("oarlock_gradient") or implementations("oarlock_reduce"))


def has_reduce_hooks(leaves: Iterable[Tensor]) -> bool:
    return bool(implementations("oarlock_reduce")) or any([leaf._reduce_hooks for leaf in leaves])  # noqa: C419


def has_end_hooks(leaves: Iterable[Tensor]) -> bool:
    """Whether any reduce or final hook waits for a backward that reaches `leaves`."""
    return _has_final_hooks() or has_reduce_hooks(leaves)


def _has_final_hooks() -> bool:
    return bool(thread.final_hooks or implementations("oarlock_backward_final"))


def has_leaf_hooks(leaves: Sequence[Tensor]) -> bool:
    """The same, or any gradient hook on one of them."""
    if has_end_hooks(leaves) or implementations("oarlock_gradient"):
        return True
    return any([leaf._hooks for leaf in leaves])  # noqa: C419  # quicker than a generator
