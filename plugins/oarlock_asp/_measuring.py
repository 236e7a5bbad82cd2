"""The calibration walk, for a tool that computes the new weights itself."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock.extension.ops import converting_inputs
from oarlock.extension.programs import eager_mode
from oarlock_asp._calibration.batches import read_batches
from oarlock_asp._calibration.methods import sparsegpt
from oarlock_asp._calibration.padding import MaskInput, find_mask_input
from oarlock_asp._calibration.spool import Spool
from oarlock_asp._calibration.statistics import Survey
from oarlock_asp._calibration.variety import require_rows, require_variety
from oarlock_asp._calibration.walk import Walk
from oarlock_asp._graph import graph_of
from oarlock_asp._offered import Algorithm

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.jit import TranslatedLayer
    from oarlock_asp._calibration.statistics import Statistics


def drafting(algorithm: Algorithm) -> Algorithm:
    """A quicker and rougher form of `algorithm`, if it has one, for comparing layers."""
    if algorithm.function is not sparsegpt:
        return algorithm
    return Algorithm(algorithm.name, functools.partial(sparsegpt, refits=False))


def calibrate(
    model: TranslatedLayer,
    weights: Mapping[Tensor, str],
    fit: Callable[[Tensor, Statistics, bool], NDArray[Any]],
    calibration: object,
    *,
    m: int,
    mask_input: MaskInput | str | bool = True,
    refitted: Collection[Tensor] = (),
    output_ranges: Collection[Tensor] = (),
    essential: Collection[Tensor] = (),
) -> None:
    """Run the samples through `model` once. The layers after a weight see it as `fit` returns it.

    Args:
        model: It is left as it is, and must read each of `weights` in one layout.
        weights: Each with its name, for errors.
        fit: Takes a weight, its statistics, and whether those rest on enough rows to fit it to. They have a
            `survey`, and the channels are padded to a multiple of `m`.
        calibration: Batches, as `prune_model` takes them.
        refitted: The weights that make up for the earlier ones' errors. Only they get a `drift`.
        output_ranges: The weights whose survey also has the ranges of their results.
        essential: It is an error if every one of these sees too few rows.
    """
    hopeful = set(essential)

    def checked(weight: Tensor, parts: Sequence[Statistics]) -> NDArray[Any]:
        (part,), name = parts, weights[weight]
        if not (np.isfinite(part.gram).all() and np.isfinite(part.drift).all()):
            raise ValueError(
                f"the calibration data gives {name} inputs with NaN or infinity; check the samples, and that "
                "the original model runs on them"
            )
        if not part.row_count:
            raise ValueError(
                f"{name} saw no sample: the batches are empty, or all padding. A mask input that is 0 at "
                "real positions is given as NAME=0"
            )
        try:
            require_rows(name, parts, share)
        except ValueError:
            if hopeful == {weight}:
                raise
            hopeful.discard(weight)
            return fit(weight, part, False)
        return fit(weight, part, True)

    with contextlib.ExitStack() as stack:
        for context in (eager_mode(), converting_inputs(None), oarlock.no_grad(), np.errstate(all="ignore")):
            stack.enter_context(context)
        batches = stack.enter_context(contextlib.closing(Spool()))
        read_batches(model, calibration, None, batches)
        mask = mask_input if isinstance(mask_input, MaskInput) else find_mask_input(batches, mask_input)
        walk = Walk(graph_of(model, None), weights, m, batches, mask, follows_dense=bool(refitted))
        walk.uncorrected = {weight for weight in weights if weight not in refitted}
        walk.surveys = {weight: Survey(of_outputs=weight in output_ranges) for weight in weights}
        share = require_variety(walk.inputs(), mask, "the calibration samples")
        walk.run(checked)
