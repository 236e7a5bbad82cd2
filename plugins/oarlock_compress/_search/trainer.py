"""Training pruned layers towards the dense model, without labels and with their zeros held.

First each block is reconstructed: it learns to give the dense model's result from the input that it really
gets, and no gradient leaves it. Then the whole is distilled, on its outputs and its blocks' results, as in
SquareHead (Kurtic, Kuznedelev, Frantar, Goin and Alistarh, 2023). The dense model runs in the same plan, so
nothing is kept for each sample.
"""

from __future__ import annotations

import gc
import math
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import static
from oarlock.extension.programs import eager_mode
from oarlock_compress._quality import smooth
from oarlock_compress._search.replay import Replay, constant
from oarlock_quant.quantizing import float_product

if TYPE_CHECKING:
    from collections.abc import Mapping

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.extension.programs import Value
    from oarlock_compress._quality.judge import Judge
    from oarlock_compress._samples.batching import Arrays
    from oarlock_hookspecs import Recipe
    from oarlock_quant.quantizing import Fit, Layers, Matrix, Site

# A step, as a share of an output's root-mean-square weight, for so many inputs and so many steps in all.
# The errors of many inputs add up, and a short run has no time to settle after large steps.
_RATE, _INPUTS, _STEPS = 1.2e-3, 1536, 150
_LENGTH_FACTORS = 0.6, 2.5  # at least, and at most
_WARM_UP, _BLOCKWISE = 0.08, 0.15  # shares of the run
# The blocks' errors, against the outputs' divergence. One answer a sample makes a noisy gradient.
_BLOCK_WEIGHTS = {"choices": 3, "tokens": 0.5}
_GATE, _BALANCE = "recovery.gate", "recovery.balance"


class _RelativeAdam(oarlock.optimizer.Adam):
    """Each output steps in proportion to its weights, which a folded BatchNorm makes differ widely."""

    def __init__(self, scales: Mapping[Tensor, Tensor]) -> None:
        super().__init__(0.0, beta2=0.99, epsilon=1e-12, parameters=list(scales))
        self._scales = scales
        self._masks = {one: constant(one.numpy() != 0) for one in scales if one.ndim > 1}

    def update(
        self, parameter: Tensor, grad: Tensor, rate: Tensor, state: dict[str, Tensor], options: Any
    ) -> Tensor:
        values = super().update(parameter, grad, rate * self._scales[parameter], state, options)
        if (mask := self._masks.get(parameter)) is None:
            return values
        # With the moments masked too, nothing needs the gradient at the pruned positions.
        state.update({name: oarlock.where(mask, one, 0) for name, one in state.items() if one.ndim})
        return oarlock.where(mask, values, 0)


def _parameter(array: NDArray[Any]) -> Tensor:
    with eager_mode():
        made = oarlock.create_parameter(array.shape, "float32", is_bias=True)
        made.set_value(array.astype(np.float32, copy=False))
    return made


class Trainer:
    """
    Attributes:
        can_train: False if no gradient reaches the layers.
    """

    def __init__(
        self, layers: Layers, fits: Mapping[Matrix, Fit], trained: list[Matrix], judge: Judge
    ) -> None:
        self._layers, self._fits = layers, fits
        self._weights: dict[Matrix, tuple[Tensor, Tensor]] = {}
        scales: dict[Tensor, Tensor] = {}
        for matrix in trained:
            weight, others = fits[matrix].form.weight(), (1, 2, 3) if len(matrix.shape) > 2 else (0,)
            sizes = np.sqrt(np.square(weight).mean(others, keepdims=True), dtype=np.float32)
            sizes *= math.sqrt(_INPUTS * sizes.size / weight.size)
            shift = np.zeros(sizes.size) + fits[matrix].shift
            self._weights[matrix] = pair = _parameter(weight), _parameter(shift)
            scales |= {pair[0]: constant(sizes), pair[1]: constant(sizes.ravel())}
        self._optimizer, self._executor, self._scope = (
            _RelativeAdam(scales),
            static.Executor(),
            static.Scope(),
        )
        try:
            self._step = self._prepared(judge)
        except NotImplementedError:  # an op has no gradient rule
            self._step = None
        self.can_train = self._step is not None
        self._losses: NDArray[np.float64] | None = None
        self._steps = 0
        self._block_weight = max(_BLOCK_WEIGHTS.get(one.output.kind, 1) for one in judge.gauges)

    def _prepared(self, judge: Judge) -> Any:
        model, mask = self._layers.model, judge.batcher.mask
        values = model.output_values()
        outputs = {values[one.index]: one for one in judge.smooth_outputs}
        sites = [site for site in self._layers.sites if site.matrix in self._weights]
        replay = Replay(model, sites, [values[one.output.index] for one in judge.gauges])
        ends, errors = set(replay.block_ends({site.epilogue.last for site in self._layers.sites})), []

        def product(site: Site, x: Tensor) -> Tensor:
            weight, shift = self._weights[site.matrix]
            return float_product(site, x, weight, constant(site.epilogue.bias.astype(np.float32)) + shift)

        def at_block_end(value: Value, result: Tensor) -> Tensor:
            if value not in ends or result.stop_gradient:
                return result
            errors.append(_relative_error(result, replay.original(value), real))
            return result.detach() + gate.astype(result.dtype) * (result - result.detach())

        with replay.recording():
            gate, balance, real = static.data(_GATE, []), static.data(_BALANCE, [2]), replay.real(mask)
            replay.run(at_block_end, product)
            divergences = [
                smooth.divergence(outputs[value], replay.read(value), replay.original(value), real)
                for value in replay.outputs
                if value in outputs
            ]
            losses = oarlock.stack([sum(own, oarlock.zeros([])) for own in (errors, divergences)])
            if losses.stop_gradient:
                return None
            self._optimizer.minimize((losses * balance).sum())
        self._executor.run(replay.startup, scope=self._scope)
        names = [*(str(spec.name) for spec in model.input_spec), _GATE, _BALANCE]
        return self._executor.prepare(replay.program, names, [losses])

    def step(self, batch: Arrays, done: float) -> bool:
        """One update, when the share `done` of the run is over. False if the loss is not finite."""
        length = float(np.clip(math.sqrt(self._steps / (done or 1) / _STEPS), *_LENGTH_FACTORS))
        self._optimizer.set_lr(_RATE * length * max(min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)), 0))
        self._steps += 1
        # The two losses count alike, whatever their units.
        balance = (
            np.ones(2) if self._losses is None else 1 / np.maximum(self._losses, 1e-12) * (self._losses > 0)
        )
        feed = {
            _GATE: np.float32(done >= _BLOCKWISE),
            _BALANCE: (balance * [self._block_weight, 1]).astype(np.float32),
        }
        (losses,) = self._step(batch | feed, scope=self._scope)
        self._losses = (
            losses.astype(np.float64) if self._losses is None else 0.98 * self._losses + 0.02 * losses
        )
        return bool(np.isfinite(losses).all())

    def results(self, recipes: Mapping[str, Recipe]) -> dict[Matrix, Fit]:
        """The trained layers in their recipes' forms. The trainer is spent."""
        self._executor.close()
        del self._step, self._optimizer, self._scope
        gc.collect()  # a Program's cycles hold its plan's memory
        fits = {}
        while self._weights:
            matrix, (weight, shift) = self._weights.popitem()
            fit, values = self._fits[matrix], weight.numpy()
            if np.isfinite(values).all() and np.isfinite(shift.numpy()).all():
                fits[matrix] = self._layers.refit(matrix, fit, recipes[fit.recipe], values, shift.numpy())
        return fits


def _relative_error(result: Tensor, original: Tensor, real: Tensor | None) -> Tensor:
    """The mean over positions, or over images, so that a few huge activations do not drown the rest."""
    result, original = result.astype("float32"), original.astype("float32")
    axes = list(range(1, result.ndim)) if result.ndim > 3 else [-1]
    power = original.square().sum(axes)
    errors = (result - original).square().sum(axes) / (power + 1e-3 * power.mean() + 1e-12)
    if real is None or errors.spec.shape != real.spec.shape:
        return errors.mean()
    return (errors * real).sum() / real.sum().clip(min=1)
