"""The int8 recipes: a weight is pruned if the pattern asks for that, smoothed, and rounded."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.sparsity import NMPattern
from oarlock_asp.planning import find_algorithm
from oarlock_quant._ops import INT8_CONV2D, INT8_LINEAR, packed_operands
from oarlock_quant._rounding import Floats, compensated, nearest, scales_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock_asp.planning import Algorithm, Statistics
    from oarlock_hookspecs import FloatLayer

KEEP, GROUP = 2, 4


@attrs.frozen(eq=False)
class LayerToFit:
    """A `FloatLayer`, with what the int8 recipes need besides.

    Attributes:
        smoothing: For each channel. The layers that read one input have the same array.
        algorithm: What chooses the zeros.
        is_draft: Whether it only serves to compare recipes, so that plain rounding will do once it is pruned.
    """

    weight: Floats
    smoothing: NDArray[np.float32]
    algorithm: Algorithm
    statistics: Statistics | None = None
    is_draft: bool = False

    @property
    def rows(self) -> Floats | None:
        survey = self.statistics.survey if self.statistics else None
        return None if survey is None else by_channel(survey.rows, len(self.smoothing))

    def error(self, weight: Floats, target: Floats | None = None) -> float:
        """‖X(Ŵ - W)‖ / ‖XW‖ on the samples or, without them, ‖Ŵ - W‖ / ‖W‖. `target` is W, in parts."""
        target = self.parts(self.weight) if target is None else target
        difference = self.parts(weight) - target
        if self.statistics is None:
            return float(np.linalg.norm(difference) / (np.linalg.norm(target) or 1))
        return math.sqrt(
            self.statistics.squared_norm(difference) / (self.statistics.squared_norm(target) or 1)
        )

    def parts(self, weight: NDArray[Any]) -> NDArray[Any]:
        """As `Statistics` has it: `[parts, inputs, outputs]`."""
        flat = _flat(weight)[None]
        if self.statistics is None:
            return flat
        return self.statistics.matrices.split(flat.swapaxes(1, 2)).swapaxes(1, 2)

    def shaped(self, parts: NDArray[Any]) -> NDArray[Any]:
        """The reverse of `parts`."""
        shape, channels = self.weight.shape, len(self.smoothing)
        window, padded = math.prod(shape[2:]), channels + -channels % GROUP
        flat = parts.reshape(-1, parts.shape[2])[: window * padded]
        stacked = flat.reshape(window, padded, -1)[:, :channels]
        return np.ascontiguousarray(stacked[0] if len(shape) == 2 else stacked.T.reshape(shape))


@attrs.frozen(eq=False)
class Int8Layer:
    """
    Attributes:
        levels: In the weight's shape.
        method: The mask algorithm, if one chose the zeros.
        error: As `LayerToFit.error` gives it.
    """

    levels: NDArray[np.int8]
    scales: NDArray[np.float32]
    smoothing: NDArray[np.float32]
    pattern: str
    method: str | None
    error: float = 0
    dtype = "int8"

    def weight(self) -> Floats:
        if self.levels.ndim == 2:
            return self.levels * self.scales * self.smoothing[:, None]
        return self.levels * self.scales[:, None, None, None] * self.smoothing[:, None, None]

    @functools.cached_property
    def _packed(self) -> tuple[NDArray[np.int8], NDArray[np.uint8]]:
        return packed_operands(self.levels, self.pattern)

    def record(
        self, x: Tensor, bias: Tensor, variable: Callable[[str, NDArray[Any]], Tensor], /, **geometry: Any
    ) -> Tensor:
        values, indices = self._packed
        arrays: dict[str, Any] = {
            "smoothing": self.smoothing,
            "values": values,
            "indices": indices,
            "scales": self.scales,
        }
        op = INT8_CONV2D if geometry else INT8_LINEAR
        operands = [variable(role, array) for role, array in arrays.items()]
        return op(x, *operands, bias, pattern=self.pattern, shape=self.levels.shape, **geometry)


def by_window(weight: NDArray[Any]) -> NDArray[Any]:
    """As `[window, channels, outputs]`."""
    return weight[None] if weight.ndim == 2 else weight.reshape(*weight.shape[:2], -1).T


def _flat(weight: NDArray[Any]) -> NDArray[Any]:
    """As `[inputs, outputs]`, with each run of channels padded to whole groups."""
    stacked = by_window(weight)
    if padding := -stacked.shape[1] % GROUP:
        stacked = np.pad(stacked, [(0, 0), (0, padding), (0, 0)])
    return stacked.reshape(-1, stacked.shape[2])


def by_channel(columns: Floats, channels: int) -> Floats:
    """`[rows, inputs]` as `[rows × window, channels]`."""
    return columns.reshape(-1, channels + -channels % GROUP)[:, :channels]


def pattern_of(weight: NDArray[Any]) -> str:
    """The pattern that its zeros have."""
    stacked = by_window(weight)
    if stacked.shape[1] < GROUP or (np.count_nonzero(stacked[:, :GROUP], axis=1) > KEEP).any():
        return "dense"  # where nearly every dense weight ends
    if NMPattern(KEEP, GROUP).violations(flat := _flat(weight)):
        return "dense"
    return "2:4" if NMPattern(KEEP, GROUP, paired=True).violations(flat) else "paired"


@attrs.frozen
class Int8Recipe:
    """A weight that is 2:4 already keeps its zeros, whatever the `pattern`."""

    pattern: str

    @property
    def prunes(self) -> bool:
        return self.pattern != "dense"

    def fit(self, layer: FloatLayer, /) -> Int8Layer | None:
        assert isinstance(layer, LayerToFit)
        if self.prunes and len(layer.smoothing) < GROUP:
            return None
        values, target, pattern, method = self._pruned(layer)
        by_input = layer.smoothing.reshape(-1, *[1] * (layer.weight.ndim // 2))
        factors = layer.parts(np.broadcast_to(by_input, _one_output(layer.weight.shape)))
        factors = np.where(factors == 0, 1, factors)  # at the padding
        smoothed = values / factors
        if layer.statistics is None or (layer.is_draft and method):
            flat, scales = nearest(smoothed.reshape(-1, smoothed.shape[2]))
            levels = flat.reshape(smoothed.shape)
        else:
            scales = scales_of(smoothed.reshape(-1, smoothed.shape[2]))
            parts = zip(smoothed, layer.statistics.gram, factors, strict=True)
            levels = np.stack([compensated(one, gram * own * own.T, scales) for one, gram, own in parts])
        fitted = Int8Layer(layer.shaped(levels), scales, layer.smoothing, pattern, method)
        return attrs.evolve(fitted, error=layer.error(fitted.weight(), target))

    def _pruned(self, layer: LayerToFit) -> tuple[Floats, Floats, str, str | None]:
        """In parts, the pruned weight and the one that it stands in for; the pattern; the method."""
        parts, own = layer.parts(layer.weight), pattern_of(layer.weight)
        if own != "dense" or not self.prunes:
            return parts, parts, own, None
        algorithm, statistics = layer.algorithm, layer.statistics
        if statistics is None or not statistics.gram.any():
            algorithm = find_algorithm("mask_1d") if algorithm.is_calibrated else algorithm
        values, targets = np.empty_like(parts, order="C"), np.empty_like(parts, order="C")
        for index, part in enumerate(parts):
            given = {"gram": statistics.gram[index], "drift": statistics.drift[index]} if statistics else {}
            solution = algorithm.solve(part, KEEP, GROUP, self.pattern == "paired", **given)
            values[index] = part * solution.mask if solution.values is None else solution.values
            targets[index] = solution.target
        return values, targets, self.pattern, algorithm.name


def _one_output(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], 1) if len(shape) == 2 else (1, *shape[1:])
