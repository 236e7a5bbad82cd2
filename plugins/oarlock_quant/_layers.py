"""A float model's products and convolutions, and the models in which they have other forms."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING

import attrs
import numpy as np

import oarlock
from oarlock.extension.ops import converting_inputs
from oarlock.extension.programs import eager_mode
from oarlock_asp.planning import find_algorithm
from oarlock_quant._dataflow import Dataflow
from oarlock_quant._fitter import Fitter, fit_one
from oarlock_quant._fitting import LayerToFit
from oarlock_quant._forms import QdqForm, RecipeForm
from oarlock_quant._restoring import with_fitted_values
from oarlock_quant._sites import Sites
from oarlock_quant._stored import require_floats
from oarlock_quant._tables import find_tables, quantized_rows

if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Mapping

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock.jit import TranslatedLayer
    from oarlock_hookspecs import Recipe
    from oarlock_quant._fitter import Fit, FittingRequest
    from oarlock_quant._forms import Table
    from oarlock_quant._rounding import Floats
    from oarlock_quant._sites import Matrix


@attrs.frozen(eq=False)
class Rewritten:
    """
    Attributes:
        tables: The embeddings that became int8, each with its error ‖Ŵ - W‖ / ‖W‖.
        refusals: For a parameter that some op must still read as floats: why.
        variables: The name of each changed layer's largest variable, and the layer.
    """

    model: TranslatedLayer
    tables: dict[Tensor, float]
    refusals: dict[Tensor, str]
    variables: dict[str, Matrix]


@contextlib.contextmanager
def _computing() -> Iterator[None]:
    with eager_mode(), converting_inputs(None), oarlock.no_grad(), np.errstate(all="ignore"):
        yield


class Layers:
    """Those of `model` that read only `weights`. The model is never changed.

    Attributes:
        sites: Each product and convolution, in the order in which they run.
        matrices: Their weights. Several sites may share one.
    """

    def __init__(self, model: TranslatedLayer, weights: Collection[Tensor]) -> None:
        require_floats(model)
        self.model, self._weights = model, set(weights)
        with _computing():
            self._flow = Dataflow(model)
            found = Sites(self._flow, weights)
        self.sites, self._refusals = found.found, found.refusals
        self.matrices = list(dict.fromkeys(site.matrix for site in self.sites))
        self._fitter = Fitter(model, self._flow, self.sites)
        self._rows: dict[Value, tuple[NDArray[np.int8], NDArray[np.float32], float]] = {}

    def values(self, matrix: Matrix) -> Floats:
        with _computing():
            return matrix.values(self._flow)

    def fit(
        self, wanted: Mapping[Matrix, Mapping[str, Recipe]], request: FittingRequest
    ) -> dict[Matrix, dict[str, Fit]]:
        """Each matrix in those of its recipes that suit it. The layers after it see it in the first."""
        if request.calibration is None and (request.qdq or request.algorithm.is_calibrated):
            raise ValueError(f"{'QDQ' if request.qdq else request.algorithm.name} needs calibration samples")
        with _computing():
            return self._fitter.run(wanted, request)

    def refit(self, matrix: Matrix, fit: Fit, recipe: Recipe, weight: Floats, shift: Floats) -> Fit:
        """`fit` once training has changed its kept weights and its bias."""
        layer = LayerToFit(weight, self._fitter.smoothing(matrix), find_algorithm("mask_1d"))
        with _computing():
            trained = fit_one(fit.recipe, recipe, layer)
        return fit if trained is None else attrs.evolve(fit, form=trained.form, error=None, shift=shift)

    def rewritten(self, fits: Mapping[Matrix, Fit], *, tables: bool = True, qdq: bool = False) -> Rewritten:
        """A new model, with these layers in their fitted forms and, with `tables`, its embeddings in int8."""
        flow, refusals = self._flow, dict(self._refusals)
        sites = [site for site in self.sites if site.matrix in fits]
        with _computing():
            look_ups = find_tables(flow, self._weights, sites, refusals) if tables else {}
            form = (QdqForm if qdq else RecipeForm)(flow, sites, self._tables(look_ups), fits)
            model = form.applied(self.model)
        errors = {one: self._rows[table][2] for table in look_ups.values() for one in flow.weights(table)}
        state, changed = model.state_dict(), [*errors, *(one for matrix in fits for one in matrix.owners)]
        left = {owner: "another op reads it" for owner in changed if flow.name(owner) in state}
        return Rewritten(
            model, errors, left | refusals, {one.name: matrix for matrix, one in form.largest.items()}
        )

    def in_floats(self, fits: Mapping[Matrix, Fit], needed: Collection[Matrix]) -> TranslatedLayer:
        """A copy of the model, whose own parameters hold what the fits amount to, as far as they can.

        It is an error if one of the `needed` layers has no parameter to itself.
        """
        with _computing():
            return with_fitted_values(self.model, self._flow, self.sites, fits, needed)

    def _tables(self, look_ups: Mapping[Node, Value]) -> dict[Node, Table]:
        tables: dict[Value, Table] = {}
        names: Counter[str] = Counter()
        for table in dict.fromkeys(look_ups.values()):
            names[name := self._flow.name(self._flow.weights(table)[0])] += 1
            name = name if names[name] == 1 else f"{name}#{names[name]}"
            if table not in self._rows:
                self._rows[table] = quantized_rows(name, self._flow.evaluated(table))
            tables[table] = name, *self._rows[table][:2]
        return {node: tables[table] for node, table in look_ups.items()}
