"""Writing fitted layers back into a float model's parameters, for a runtime that takes those."""

from __future__ import annotations

import copy
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock import Parameter

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.jit import TranslatedLayer
    from oarlock_quant._dataflow import Dataflow
    from oarlock_quant._fitter import Fit
    from oarlock_quant._sites import Matrix, Site


def with_fitted_values(
    model: TranslatedLayer,
    flow: Dataflow,
    sites: Sequence[Site],
    fits: Mapping[Matrix, Fit],
    needed: Collection[Matrix],
) -> TranslatedLayer:
    result = copy.deepcopy(model)
    state, owned = result.state_dict(), Counter(one for matrix in fits for one in matrix.owners)
    for matrix, site in {site.matrix: site for site in sites if site.matrix in fits}.items():
        values = _as_stored(flow, matrix, fits[matrix].form.weight())
        if values is not None and owned[matrix.owners[0]] == 1:
            state[flow.name(matrix.owners[0])].set_value(values)
        elif matrix in needed:
            raise ValueError(
                f"{matrix.name} is computed from other weights, or shared, so its zeros have no place in "
                "the original model; exclude it, or write an .oarlock file"
            )
        if np.any(fits[matrix].shift) and (bias := _bias_of(flow, site)) is not None:
            shift = np.reshape(fits[matrix].shift, bias.shape).astype(bias.dtype)
            state[flow.name(bias)].set_value(bias.numpy() + shift)
    return result


def _as_stored(flow: Dataflow, matrix: Matrix, weight: NDArray[Any]) -> NDArray[Any] | None:
    """`Matrix.values` backwards, if that only rearranges one parameter which no look-up reads."""
    gain = matrix.gain.reshape(-1, *[1] * 3 * (weight.ndim > 2))
    array = weight / np.where(gain == 0, 1, gain)
    array, value = array.T if matrix.is_transposed else array, matrix.operand
    while (node := flow.makers.get(value)) is not None:
        if node.op.name not in ("cast", "copy", "reshape", "transpose"):
            return None
        if node.op.name == "transpose":
            shape: Any = value.spec.shape
            array = array.reshape(shape).transpose(np.argsort(node.attributes["order"]))
        value = node.inputs[0]
    if any(node.op.name in ("embedding", "gather") for node in flow.readers[value]):
        return None
    return np.asarray(array.reshape(matrix.owners[0].shape), value.spec.dtype)


def _bias_of(flow: Dataflow, site: Site) -> Tensor | None:
    """The parameter that is added last, if nothing scales the result afterwards."""
    last = site.epilogue.last
    terms = last.inputs if last.op.name == "add" else last.inputs[2:][-1:]
    found = [flow.variables(one) for one in terms if flow.is_constant(one)]
    is_own = len(found) == 1 and len(found[0]) == 1 and found[0][0].size == len(site.epilogue.bias)
    return found[0][0] if is_own and isinstance(found[0][0], Parameter) else None
