"""Masks as checkpoint state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension import NMPattern, Spec, checked_entry, eager_mode, storage_of
from oarlock_asp._masks import store_mask, stored_mask

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from numpy.typing import NDArray

    from oarlock import Tensor


class MissingMaskError(ValueError, AssertionError):
    """A pruned weight whose mask a state lacks. Paddle raises `AssertionError` for this."""


class MaskState:
    """`asp_mask`, and `asp_pattern`: how many are kept, of how many, along which axis."""

    def export(self, parameter: Tensor) -> dict[str, Tensor]:
        mask = stored_mask(parameter)
        if mask is None or mask.numpy().all():
            return {}
        pattern = storage_of(parameter).pattern
        with eager_mode():
            described = (
                {"pattern": oarlock.to_tensor([pattern.keep, pattern.m, pattern.axis])} if pattern else {}
            )
        return {"mask": mask, **described}

    def restorer(self, parameter: Tensor, entries: Mapping[str, NDArray[Any]]) -> Callable[[], None]:
        if "mask" not in entries:
            if entries or self.export(parameter):
                raise MissingMaskError(
                    f"nothing was loaded: {parameter.name} is pruned, but the state has no mask for it. Load "
                    "the state before pruning, or call asp.remove_masks first"
                )
            return lambda: None
        mask = checked_entry(
            f"{parameter.name}.asp_mask", entries["mask"], Spec(parameter.spec.shape, oarlock.bool)
        )
        pattern = None
        if "pattern" in entries:
            pattern = NMPattern(
                *checked_entry("asp_pattern", entries["pattern"], Spec((3,), oarlock.int64)).tolist()
            )
            if not 0 <= pattern.axis < mask.ndim or pattern.violations(mask):
                raise ValueError(
                    f"nothing was loaded: the mask of {parameter.name} is not {pattern}, as it says"
                )

        def restore() -> None:
            store_mask(parameter, mask)
            storage_of(parameter).pattern = pattern

        return restore
