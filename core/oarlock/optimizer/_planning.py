"""Which eager updates may be recorded once and then run as a plan, and what such a plan depends on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from oarlock import Parameter, Tensor
from oarlock.extension.devices import storage_of
from oarlock.extension.programs import is_symbolic
from oarlock.extension.training import EagerPlans, is_row_sparse
from oarlock.regularizer import L1Decay, L2Decay

if TYPE_CHECKING:
    from collections.abc import Hashable

    from oarlock.optimizer._groups import Options

Method = TypeVar("Method", bound=Callable[..., Any])

_PURE: set[object] = set()
_IMMUTABLE = frozenset({float, int, bool, type(None)})


def pure(method: Method) -> Method:
    """Mark a method whose ops follow from its arguments alone. One that overrides it is not marked."""
    _PURE.add(method)
    return method


def are_pure(owner: object, *names: str) -> bool:
    """Whether these methods are marked, and so is every other that they may reach through `super()`."""
    for name in names:
        if getattr(getattr(owner, name), "__func__", None) not in _PURE:
            return False
    return _all_pure(type(owner).__mro__, names)


@functools.lru_cache(64)
def _all_pure(classes: tuple[type, ...], names: tuple[str, ...]) -> bool:
    methods = [vars(one)[name] for one in classes for name in names if name in vars(one)]
    return all(method in _PURE or getattr(method, "__isabstractmethod__", False) for method in methods)


def plan_key(parameter: Tensor, grad: Tensor, options: Options) -> Hashable:
    """All that decides the ops of one parameter's update, or `None` if that may change unseen."""
    if type(parameter) is not Parameter or is_symbolic(parameter) or is_row_sparse(grad):
        return None
    storage, decay = storage_of(parameter), options["weight_decay"]
    coefficient = decay.coeff if type(decay) in (L1Decay, L2Decay) else decay
    settings = {**options, "weight_decay": coefficient, "grad_clip": None}.values()  # clipping is over by now
    if grad.spec != storage.spec or not _IMMUTABLE.issuperset(map(type, settings)):
        return None
    return storage, type(decay), *settings


class UpdatePlans(EagerPlans):
    """A group's plans, and its last step: what decided its key, the key, and each parameter's options."""

    last: tuple[object, Hashable, list[tuple[Tensor, Options]]] = (None, None, [])
