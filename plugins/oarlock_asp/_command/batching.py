"""Cutting a user's samples into batches that the model takes."""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension import Dim, resolve

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock_asp._calibration.padding import MaskInput

    Arrays = dict[str, NDArray[Any]]

_HELD_OUT_SHARE = 10  # one in this many
_LARGEST_ACTIVATION = 1 << 23  # in elements; batches are sized to stay near it
_LARGEST_BATCH = 256


def outputs_of(model: TranslatedLayer, batch: Arrays) -> list[NDArray[Any]]:
    results: list[Any] = model.plan()(batch)
    return results


class Batcher:
    """Batches of similar lengths, less the padding that all in a batch end with, if the model ignores it."""

    def __init__(self, model: TranslatedLayer, samples: Arrays, mask: MaskInput | None) -> None:
        self._model, self.mask = model, mask
        self._shapes = {str(spec.name): spec.shape for spec in model.input_spec}
        fixed = {shape[0] for shape in self._shapes.values() if isinstance(shape[0], int)}
        if len(fixed) > 1:
            raise ValueError(f"the first axes of {self._shapes} differ, so they cannot all count samples")
        self._fixed_size = next(iter(fixed), None)
        self._size = self._fixed_size or self._affordable_size(samples)
        positions = self._shapes[mask.name][1:] if mask else ()
        self._trims = len(positions) == 1 and isinstance(positions[0], Dim) and self._ignores_padding(samples)

    def real_part(self, output: int, result: NDArray[Any], batch: Arrays, sample: int) -> NDArray[Any]:
        """One sample's result, without the padded positions if it has positions."""
        part: NDArray[Any] = result[sample]
        if self.mask is None or result.shape[:2] != (real := self.mask.real(batch)).shape:
            return part
        declared = self._model.output_values()[output].spec.shape[1]
        by_chance = isinstance(declared, int) and declared != self._shapes[self.mask.name][-1]
        return part if by_chance else part[real[sample]]

    def _affordable_size(self, samples: Arrays) -> int:
        sizes = {
            str(size.name): count if axis else 1
            for name, shape in self._shapes.items()
            for axis, (size, count) in enumerate(zip(shape, samples[name].shape, strict=True))
            if isinstance(size, Dim)
        }
        largest = 1
        for node in self._model.program().nodes:
            with contextlib.suppress(KeyError, ValueError):  # a size that depends on the data
                largest = max(largest, math.prod(resolve(node.outputs[0].spec.shape, sizes)))
        return int(np.clip(_LARGEST_ACTIVATION // largest, 1, _LARGEST_BATCH))

    def _lengths(self, samples: Arrays) -> NDArray[np.intp]:
        if self.mask is None:
            return np.ones(count_of(samples), np.intp)
        real = self.mask.real(samples)
        lengths: NDArray[np.intp] = (real * np.arange(1, real.shape[1] + 1)).max(axis=1, initial=1)
        return lengths

    def _trimmed(self, batch: Arrays) -> Arrays:
        assert self.mask is not None
        width, length = batch[self.mask.name].shape[1], self._lengths(batch).max()
        follows = [
            name for name, shape in self._shapes.items() if len(shape) > 1 and isinstance(shape[1], Dim)
        ]
        return batch | {
            name: batch[name][:, :length].copy() for name in follows if batch[name].shape[1] == width
        }

    def _ignores_padding(self, samples: Arrays) -> bool:
        assert self.mask is not None
        padded = chosen(samples, np.resize(np.argsort(self._lengths(samples)), self._fixed_size or 1))
        whole, trimmed = outputs_of(self._model, padded), self._trimmed(padded)
        try:
            short = outputs_of(self._model, trimmed)
        except (IndexError, ValueError):
            return False
        pairs = [
            (self.real_part(index, one, padded, 0), self.real_part(index, other, trimmed, 0))
            for index, (one, other) in enumerate(zip(whole, short, strict=True))
            if one.ndim
        ]
        return all(
            a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-4 * np.abs(a).max(initial=0)) for a, b in pairs
        )

    def split(self, samples: Arrays) -> tuple[Arrays, Arrays]:
        """Samples to calibrate on, and a random few to hold out."""
        count, unit = count_of(samples), self._fixed_size or 1
        if count < 2 * unit:
            raise ValueError(
                f"{count} samples are too few to hold some out; give a few hundred, or add --held-out"
            )
        order = np.random.default_rng(0).permutation(count)
        held = max(count // _HELD_OUT_SHARE // unit, 1) * unit
        return chosen(samples, np.sort(order[held:])), chosen(samples, np.sort(order[:held]))

    def usable(self, samples: Arrays) -> Arrays:
        """Whole batches only, for a model whose batch size is fixed."""
        count, unit = count_of(samples), self._fixed_size or 1
        if count < unit:
            raise ValueError(f"the model takes exactly {unit} samples at a time, but there are only {count}")
        if count % unit:
            warnings.warn(
                f"the model takes exactly {unit} samples at a time, so {count % unit} are left out",
                stacklevel=2,
            )
        return {name: array[: count - count % unit] for name, array in samples.items()}

    def batches(self, samples: Arrays) -> Iterator[Arrays]:
        order = np.argsort(self._lengths(samples), kind="stable")
        for start in range(0, len(order), self._size):
            yield self._batch(samples, order[start : start + self._size])

    def typical(self, samples: Arrays, count: int) -> Arrays:
        """A batch of samples of middling length; of fewer than `count` if they are very large."""
        count = self._fixed_size or min(count, self._size)
        order = np.argsort(self._lengths(samples), kind="stable")
        return self._batch(samples, np.resize(order[max(len(order) - count, 0) // 2 :], count))

    def _batch(self, samples: Arrays, positions: NDArray[np.intp]) -> Arrays:
        return self._trimmed(chosen(samples, positions)) if self._trims else chosen(samples, positions)


def chosen(samples: Mapping[str, NDArray[Any]], positions: NDArray[np.intp]) -> Arrays:
    return {name: array[positions] for name, array in samples.items()}


def count_of(samples: Arrays) -> int:
    return len(next(iter(samples.values())))
