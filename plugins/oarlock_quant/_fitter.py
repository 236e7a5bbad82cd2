"""Fitting recipes to a model's layers, in one walk of the samples."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

import oarlock
from oarlock_asp.planning import calibrate
from oarlock_quant._fitting import GROUP, Int8Recipe, LayerToFit, by_channel, by_window
from oarlock_quant._forms import FloatForm
from oarlock_quant._smoothing import smoothing_for

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.jit import TranslatedLayer
    from oarlock_asp.planning import Algorithm, Statistics
    from oarlock_asp.samples import MaskInput
    from oarlock_hookspecs import CompressedLayer, Recipe
    from oarlock_quant._dataflow import Dataflow
    from oarlock_quant._rounding import Floats
    from oarlock_quant._sites import Matrix, Site

    Recipes = Mapping[str, Recipe]

_INT8 = {"int8": Int8Recipe("dense")}


@attrs.frozen(kw_only=True)
class FittingRequest:
    """
    Attributes:
        algorithm: What chooses the zeros of a sparse weight.
        calibration: Batches, as `prune_model` takes them.
        qdq: Whether the fits are for ONNX's QDQ form, with activation scales from the samples.
        is_draft: Whether they only serve to compare recipes. Layers then do not correct one another, and
            nothing warns.
        progress: Takes the layers done and their number. If it returns true, the rest get no samples.
    """

    algorithm: Algorithm
    calibration: object = None
    mask_input: MaskInput | str | bool = True
    qdq: bool = False
    is_draft: bool = False
    progress: Callable[[int, int], object] = lambda done, total: None


@attrs.frozen(eq=False)
class Fit:
    """One layer in one recipe's form.

    Attributes:
        method: The mask algorithm, if one chose the zeros.
        error: ‖X(Ŵ - W)‖ / ‖XW‖ on the samples, or ‖Ŵ - W‖ / ‖W‖ without them. Training makes it `None`.
        caveat: Why it was not fitted to the samples, if there were any.
        shift: What training has added to its bias.
        inputs: For QDQ, the least and the greatest value of the smoothed input.
        outputs: The same for each of a convolution's results, before the bias.
    """

    recipe: str
    form: CompressedLayer
    method: str | None
    error: float | None
    caveat: str | None = None
    shift: Floats | float = 0
    inputs: tuple[float, float] | None = None
    outputs: Floats | None = None


class _OutOfTimeError(Exception):
    pass


def fit_one(name: str, recipe: Recipe, layer: LayerToFit) -> Fit | None:
    try:
        if (form := recipe.fit(layer)) is None:
            return None
        if (error := getattr(form, "error", None)) is None:
            weight = np.asarray(form.weight())
            if weight.shape != layer.weight.shape or not np.isfinite(weight).all():
                raise ValueError(f"its weight() must be finite, and of shape {list(layer.weight.shape)}")
            error = layer.error(weight)
    except Exception as failure:
        failure.add_note(f"raised in the recipe {name!r}")
        raise
    return Fit(name, form, getattr(form, "method", None), error)


class Fitter:
    """It keeps each input's smoothing once samples have given it, so that fits from several walks mix."""

    def __init__(self, model: TranslatedLayer, flow: Dataflow, sites: Sequence[Site]) -> None:
        self._model, self._flow, self._sites = model, flow, sites
        self._groups = _sharing_inputs(sites)
        self._smoothing: dict[Matrix, NDArray[np.float32]] = {}
        self._plain = {id(group): np.ones(one.channels, np.float32) for one, group in self._groups.items()}

    def run(self, wanted: Mapping[Matrix, Recipes], request: FittingRequest) -> dict[Matrix, dict[str, Fit]]:
        fits: dict[Matrix, dict[str, Fit]] = {}
        if request.calibration is not None and wanted:
            with contextlib.suppress(_OutOfTimeError):
                self._with_samples(wanted, request, fits)
        for matrix in [one for one in wanted if one not in fits]:
            if request.calibration is None:
                fits[matrix] = self._fit(matrix, wanted[matrix], request, None)
                request.progress(len(fits), len(wanted))
            else:
                fits[matrix] = self._unaided(matrix, wanted[matrix], request, "no time to {} (allow more)")
        caveats = {matrix.name: one.caveat for matrix, own in fits.items() for one in own.values()}
        for caveat in () if request.is_draft else dict.fromkeys(filter(None, caveats.values())):
            names = ", ".join(name for name, own in caveats.items() if own == caveat)
            warnings.warn(f"{caveat}: {names}", stacklevel=2)
        return {matrix: fits[matrix] for matrix in wanted}

    def _with_samples(
        self, wanted: Mapping[Matrix, Recipes], request: FittingRequest, fits: dict[Matrix, dict[str, Fit]]
    ) -> None:
        weights = {matrix: oarlock.to_tensor(matrix.values(self._flow)) for matrix in wanted}
        matrices = {weight: matrix for matrix, weight in weights.items()}
        sparse = {
            weight
            for matrix, weight in weights.items()
            if not request.is_draft and any(one.prunes for one in wanted[matrix].values())
        }

        def fitted(weight: Tensor, statistics: Statistics, is_enough: bool) -> NDArray[Any]:
            matrix = matrices[weight]
            if is_enough:
                own = self._fit(matrix, wanted[matrix], request, statistics)
            else:
                caveat = "too few rows of samples to {} (give more samples)"
                own = self._unaided(matrix, wanted[matrix], request, caveat)
            fits[matrix] = {name: self._with_ranges(matrix, one, statistics) for name, one in own.items()}
            if request.progress(len(fits), len(wanted)) and not request.qdq:
                raise _OutOfTimeError
            return next(iter(own.values())).form.weight() if own else weight.numpy()

        sites = [one for one in self._sites if one.matrix in weights]
        calibrate(
            FloatForm(self._flow, sites, weights).applied(self._model),
            {weight: matrix.name for weight, matrix in matrices.items()},
            fitted,
            request.calibration,
            m=GROUP,
            mask_input=request.mask_input,
            refitted=sparse if "drift" in request.algorithm.takes else (),
            output_ranges={weight for weight in matrices if request.qdq and weight.ndim > 2},
            essential=sparse or (matrices if request.qdq else ()),
        )

    def _unaided(
        self, matrix: Matrix, recipes: Recipes, request: FittingRequest, caveat: str
    ) -> dict[str, Fit]:
        """Without samples. A recipe whose mask would need them gives way to dense int8."""
        spared = [name for name, one in recipes.items() if one.prunes and request.algorithm.is_calibrated]
        others = {name: one for name, one in recipes.items() if name not in spared}
        self._smoothing.update(dict.fromkeys(self._groups[matrix], self.smoothing(matrix)))
        fits = self._fit(matrix, others or _INT8, request, None)
        is_pruned = any(getattr(one.form, "pattern", None) != "dense" for one in fits.values())
        caveat = caveat.format("prune or calibrate" if spared and not is_pruned else "calibrate")
        return {name: attrs.evolve(one, caveat=caveat) for name, one in fits.items()}

    def _fit(
        self, matrix: Matrix, recipes: Recipes, request: FittingRequest, statistics: Statistics | None
    ) -> dict[str, Fit]:
        """A layer that no pruning recipe suits becomes dense int8."""
        if statistics is not None and matrix not in self._smoothing:
            smoothing = self._smoothed(matrix, statistics, request.qdq)
            self._smoothing.update(dict.fromkeys(self._groups[matrix], smoothing))
        weight = matrix.values(self._flow).view()
        weight.flags.writeable = False
        layer = LayerToFit(weight, self.smoothing(matrix), request.algorithm, statistics, request.is_draft)
        fits = {name: fit for name, one in recipes.items() if (fit := fit_one(name, one, layer))}
        if not fits and all(one.prunes for one in recipes.values()):
            return self._fit(matrix, _INT8, request, statistics)
        return fits

    def smoothing(self, matrix: Matrix) -> NDArray[np.float32]:
        return self._smoothing.get(matrix, self._plain[id(self._groups[matrix])])

    def _smoothed(self, matrix: Matrix, statistics: Statistics, qdq: bool) -> NDArray[np.float32]:
        # In QDQ the convolution before has rounded its result already. Smoothing would round it again.
        if (qdq and len(matrix.shape) > 2) or (survey := statistics.survey) is None:
            return self.smoothing(matrix)
        group = self._groups[matrix]
        is_by_row = not qdq and all(one.shape[2:] in ((), (1, 1)) for one in group)
        extremes = None if is_by_row else by_channel(survey.inputs, matrix.channels)
        weights = [by_window(one.values(self._flow)) for one in group]
        return smoothing_for(by_channel(survey.rows, matrix.channels), extremes, weights)

    def _with_ranges(self, matrix: Matrix, fit: Fit, statistics: Statistics) -> Fit:
        assert statistics.survey is not None
        extremes = by_channel(statistics.survey.inputs, matrix.channels) * self.smoothing(matrix)
        inputs = float(extremes.min()), float(extremes.max())
        return attrs.evolve(fit, inputs=inputs, outputs=statistics.survey.outputs)


def _sharing_inputs(sites: Sequence[Site]) -> dict[Matrix, list[Matrix]]:
    """For each matrix, all that must be smoothed alike so that each input is quantized only once."""
    groups = {site.matrix: [site.matrix] for site in sites}
    first: dict[Any, Matrix] = {}
    for site in sites:
        other = first.setdefault((site.source, site.reads_columns, len(site.matrix.shape)), site.matrix)
        if groups[other] is not groups[site.matrix]:
            joined = groups[other] + groups[site.matrix]
            groups.update(dict.fromkeys(joined, joined))
    return groups
