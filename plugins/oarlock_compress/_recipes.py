"""The recipes that each of a model's layers may get, and the report's rows for those that they got."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

import oarlock
from oarlock.extension.devices import storage_of
from oarlock.extension.plugins import absent_plugins_hint, offers
from oarlock.extension.sparsity import NMPattern
from oarlock_asp.planning import drafting, find_algorithm, permute_channels, weights_of
from oarlock_compress._outcome import WeightRow
from oarlock_compress._selection import exclusions, nothing_done, reasons_to_skip
from oarlock_quant.quantizing import FittingRequest, Layers, require_floats

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Mapping

    from oarlock.jit import TranslatedLayer
    from oarlock_asp.planning import Weight
    from oarlock_asp.samples import MaskInput
    from oarlock_compress._options import Options
    from oarlock_hookspecs import Recipe
    from oarlock_quant.quantizing import Fit, Matrix, Rewritten

INT8 = "int8"
_UNSUITED = "the recipe does not suit a part, or it is joined with a dense weight"
PATTERN_NAMES = {"dense": None, "2:4": "2:4", "paired": "paired 2:4"}


@attrs.frozen
class Calibration:
    batches: object = None
    mask_input: MaskInput | str | bool = True


def find_recipes(wanted: str | None = None) -> dict[str, Recipe]:
    """All that plugins offer, with int8 first. `wanted` must be among them."""
    if not oarlock.get_plugin_manager().has_plugin("quant"):
        raise ValueError("compressing needs the quant plugin, which is disabled; enable it")
    offered: dict[str, Recipe] = offers("oarlock_recipes")
    if "float32" in offered:
        raise ValueError(
            "a plugin offers a recipe 'float32', which is the name for a layer as it is; rename it"
        )
    if wanted is not None and (not isinstance(wanted, str) or wanted not in offered):
        hint = absent_plugins_hint("oarlock_recipes")
        raise ValueError(f"there is no recipe {wanted!r}; choose from {list(offered)}.{hint}")
    return {INT8: offered[INT8]} | offered


class Choices:
    """`model` is left as it is, except that `options.permute` reorders its channels."""

    def __init__(self, model: TranslatedLayer, options: Options) -> None:
        self.recipes, self._options = find_recipes(options.recipe), options
        require_floats(model)
        weights = weights_of(model)
        self._reasons, self._excluded = reasons_to_skip(model, weights, options), exclusions(weights, options)
        if options.permute:
            sparse = [weight for weight, reason in self._reasons.items() if reason is None]
            permute_channels(model, sparse, NMPattern(*options.pattern, paired=options.recipe != "2:4-int8"))
        self.layers = Layers(model, [one.parameter for one in self._reasons if one not in self._excluded])
        self._prunable = {one.parameter for one, reason in self._reasons.items() if reason is None}

    def allowed(self, names: Collection[str]) -> dict[Matrix, dict[str, Recipe]]:
        """For each layer, those of these recipes that it may get. One that is spared them all gets int8."""
        recipes = {name: self.recipes[name] for name in names}
        spared = {name: one for name, one in recipes.items() if not one.prunes} or {INT8: self.recipes[INT8]}
        return {
            one: recipes if self._prunable.issuperset(one.owners) else spared for one in self.layers.matrices
        }

    def pruned(self, fits: Mapping[Matrix, Fit]) -> list[Matrix]:
        return [matrix for matrix, fit in fits.items() if self.recipes[fit.recipe].prunes]

    def fit(
        self,
        wanted: Mapping[Matrix, Mapping[str, Recipe]],
        calibration: Calibration,
        progress: Callable[[int, int], object],
        *,
        is_draft: bool = False,
        qdq: bool = False,
    ) -> dict[Matrix, dict[str, Fit]]:
        algorithm = find_algorithm(
            self._options.algorithm if calibration.batches is not None or not is_draft else "mask_1d"
        )
        request = FittingRequest(
            algorithm=drafting(algorithm) if is_draft else algorithm,
            calibration=calibration.batches,
            mask_input=calibration.mask_input,
            qdq=qdq,
            is_draft=is_draft,
            progress=progress,
        )
        return self.layers.fit(wanted, request)

    def rows(self, fits: Mapping[Matrix, Fit], result: Rewritten) -> list[WeightRow]:
        paths = {tensor: path for path, tensor in self.layers.model.named_parameters()}
        rows = [self._row(paths[weight.parameter], weight, fits, result) for weight in self._reasons]
        if not (fits or result.tables):
            raise nothing_done("quantized", {row.name: row.skipped for row in rows})
        return rows

    def _row(self, name: str, weight: Weight, fits: Mapping[Matrix, Fit], result: Rewritten) -> WeightRow:
        parameter, why_dense, wanted = weight.parameter, self._reasons[weight], self._options.recipe
        shape, refusal = list(parameter.shape), result.refusals.get(parameter)
        matrices = [one for one in self.layers.matrices if any(owner is parameter for owner in one.owners)]
        parts = [fits[one] for one in matrices if one in fits]
        if not parts and parameter not in result.tables:
            if weight in self._excluded:
                reason = why_dense
            elif wanted is None and not refusal and (matrices or weight.is_table):
                reason = "no other form was worth its harm"
            else:
                unread = (
                    f"{wanted} does not suit it"
                    if matrices
                    else "no product or convolution reads it as its weight"
                )
                reason = refusal or unread
            pattern = str(storage_of(parameter).pattern or "") or None
            return WeightRow(name, shape, parameter.dtype.name, pattern, None, None, None, reason)
        notes = [refusal and f"a float copy stays: {refusal}", *(part.caveat for part in parts)]
        form: Any = parts[0].form if parts else None
        recipe, method = (parts[0].recipe, parts[0].method) if parts else (INT8, None)
        pattern = PATTERN_NAMES.get(own := getattr(form, "pattern", "dense"), own)
        if pattern and method is None and hasattr(form, "method"):
            notes.insert(0, "it came with its zeros")
        elif wanted and self.recipes[wanted].prunes and recipe != wanted and (why_dense or not any(notes)):
            notes.insert(
                0,
                f"not pruned: {why_dense or _UNSUITED}",
            )
        errors = [*(part.error for part in parts), result.tables.get(parameter)]
        if parts and errors[0] is None:
            notes.append("recovered")
        note = "; ".join(dict.fromkeys(filter(None, notes))) or None
        error = max((one for one in errors if one is not None), default=None)
        dtype = getattr(form, "dtype", "float32") if parts else INT8
        return WeightRow(name, shape, dtype, pattern, method, error, None, None, note, recipe)
