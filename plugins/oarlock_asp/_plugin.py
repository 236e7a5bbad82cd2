"""The hooks through which ASP joins oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock import hookimpl
from oarlock.extension.training import traceable
from oarlock_asp._checkpoints import MaskState
from oarlock_asp._loading import adopt_zeros
from oarlock_asp._pruning import require_patterns
from oarlock_asp._training import hold_masks, move_masks

if TYPE_CHECKING:
    from collections.abc import Generator, Sequence

    from oarlock import Tensor
    from oarlock.jit import TranslatedLayer
    from oarlock.nn import Layer
    from oarlock.optimizer import Optimizer
    from oarlock_hookspecs import MaskAlgorithm

traceable(f"{__name__}.oarlock_optimizer_step_pre", f"{__name__}.oarlock_optimizer_step")


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.incubate.asp": "oarlock_asp", "oarlock.static.sparsity": "oarlock_asp"}


@hookimpl
def oarlock_mask_algorithms() -> dict[str, MaskAlgorithm]:
    from oarlock_asp._algorithms import mask_1d, mask_2d_best, mask_2d_greedy
    from oarlock_asp._calibration.methods import sparsegpt, wanda

    return {one.__name__: one for one in (mask_1d, mask_2d_greedy, mask_2d_best, wanda, sparsegpt)}


@hookimpl
def oarlock_parameter_state() -> dict[str, MaskState]:
    return {"asp": MaskState()}


@hookimpl
def oarlock_optimizer_step_pre(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    hold_masks(optimizer, parameters)


@hookimpl(trylast=True)
def oarlock_optimizer_step(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    move_masks(optimizer, parameters)


# The outermost wrapper finishes after every other implementation, even a later plugin's `trylast`.
@hookimpl(wrapper=True, tryfirst=True)
def oarlock_save_pre(layer: Layer) -> Generator[None, object, object]:
    results = yield
    require_patterns(layer)
    return results


@hookimpl
def oarlock_load_post(layer: TranslatedLayer) -> None:
    adopt_zeros(layer)
