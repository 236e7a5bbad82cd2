"""Cutting a user's samples into batches that the model takes."""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension.ops import Dim
from oarlock.extension.programs import resolve
from oarlock_compress._samples.augmenting import augmented
from oarlock_compress._samples.files import are_calls

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock_asp.samples import MaskInput

    Arrays = dict[str, NDArray[Any]]

_LARGEST_ACTIVATION = 1 << 23  # in elements; batches are sized to stay near it
_LARGEST_BATCH = 256
_COMPARED_AT_ONCE = 1 << 20
_TRAINED_ACTIVATIONS = 1 << 27  # elements in all the results of a batch, which a backward pass may keep
_LARGEST_TRAINED, _SHORTEST_CROP = 32, 128


def outputs_of(model: TranslatedLayer, batch: Arrays) -> list[NDArray[Any]]:
    results: list[Any] = model.plan()(batch)
    return results


class Batcher:
    """Batches bucketed by length, and trimmed to their longest sample if the model ignores padding.

    Attributes:
        takes_calls: Whether each sample is a whole call, and so a batch of its own.
        unit: The model's batch size if that is fixed, or else 1.
    """

    def __init__(self, model: TranslatedLayer, samples: Arrays, mask: MaskInput | None) -> None:
        self._model, self.mask = model, mask
        self._shapes = {str(spec.name): spec.shape for spec in model.input_spec}
        self.takes_calls = are_calls(samples, model.input_spec)
        self.unit, self._size, self._trims = 1, 1, False
        if self.takes_calls:
            return
        fixed = {shape[0] for shape in self._shapes.values() if isinstance(shape[0], int)}
        if len(fixed) > 1:
            raise ValueError(f"the first axes of {self._shapes} differ, so they cannot all count samples")
        if fixed:
            self.unit = self._size = fixed.pop()
        elif self._takes_batches(samples):
            self._size = self._affordable_size(samples)
        positions = self._shapes[mask.name][1:] if mask else ()
        self._trims = len(positions) == 1 and isinstance(positions[0], Dim) and self._ignores_padding(samples)

    def _takes_batches(self, samples: Arrays) -> bool:
        """An export may declare a free batch size, and yet have a size of 1 built into its graph."""
        order = np.resize(np.arange(count_of(samples)), 3)
        singles = [outputs_of(self._model, chosen(samples, order[at : at + 1])) for at in range(len(order))]
        try:
            together = outputs_of(self._model, chosen(samples, order))
        except (IndexError, ValueError):
            return False
        return all(
            whole.shape == (len(order), *parts[0].shape[1:]) and is_close(whole, np.concatenate(parts))
            for whole, *parts in zip(together, *singles, strict=True)
            if len({part.shape for part in parts}) == 1 and parts[0].shape[:1] == (1,)
        )

    def real_part(self, output: int, result: NDArray[Any], batch: Arrays, sample: int) -> NDArray[Any]:
        """One sample's result, without the padded positions if it has positions."""
        part: NDArray[Any] = result[sample]
        if self.mask is None or not self.has_positions(output, result, batch):
            return part
        real = self.mask.real({self.mask.name: batch[self.mask.name][sample : sample + 1]})
        return part.compress(real[0], axis=0)

    def has_positions(self, output: int, result: NDArray[Any], batch: Arrays) -> bool:
        """Whether a result's second axis is the one that the mask covers, and not of that size by chance."""
        if self.mask is None or result.shape[:2] != (len(marks := batch[self.mask.name]), marks.shape[-1]):
            return False
        declared = self._model.output_values()[output].spec.shape[1]
        return not isinstance(declared, int) or declared == self._shapes[self.mask.name][-1]

    def samples_in(self, batch: Arrays, labels: NDArray[Any] | None, key: str) -> list[Arrays]:
        """Each sample's inputs, and its labels under `key`, without padding."""
        count, real = count_of(batch), self.mask and self.mask.real(batch)
        arrays = batch if labels is None else batch | {key: labels}
        if labels is not None and labels.ndim > 1 and real is not None and labels.shape[1] > real.shape[1]:
            arrays[key] = labels[:, : real.shape[1]]  # as the batch was trimmed

        def part(array: NDArray[Any], at: int) -> NDArray[Any]:
            if array.shape[:1] != (count,):
                return array
            return (
                array[at, real[at]] if real is not None and array.shape[:2] == real.shape else array[at, ...]
            )

        return [{name: part(array, at) for name, array in arrays.items()} for at in range(count)]

    def _affordable_size(self, samples: Arrays) -> int:
        return int(np.clip(_LARGEST_ACTIVATION // max(self._activations(samples)), 1, _LARGEST_BATCH))

    def _activations(self, samples: Arrays) -> list[int]:
        """The size of each op's result, for one sample."""
        sizes = {
            str(size.name): count if axis else 1
            for name, shape in self._shapes.items()
            for axis, (size, count) in enumerate(zip(shape, samples[name].shape, strict=True))
            if isinstance(size, Dim)
        }
        found, computed = [1], set[object]()
        for node in self._model.program().nodes:
            if any(value.kind == "feed" or value in computed for value in node.inputs):
                computed.update(node.outputs)
                with contextlib.suppress(KeyError, ValueError):  # a size that depends on the data
                    found.append(math.prod(resolve(node.outputs[0].spec.shape, sizes)))
        return found

    def _lengths(self, samples: Arrays) -> NDArray[np.intp]:
        if self.mask is None or self.takes_calls:
            return np.ones(count_of(samples), np.intp)
        real = self.mask.real(samples)
        lengths: NDArray[np.intp] = (real * np.arange(1, real.shape[1] + 1)).max(axis=1, initial=1)
        return lengths

    def _trimmed(self, batch: Arrays) -> Arrays:
        return self._cropped(batch, slice(self._lengths(batch).max()))

    def _cropped(self, batch: Arrays, positions: slice) -> Arrays:
        assert self.mask is not None
        width = batch[self.mask.name].shape[1]
        follows = [
            name for name, shape in self._shapes.items() if len(shape) > 1 and isinstance(shape[1], Dim)
        ]
        return batch | {
            name: batch[name][:, positions].copy() for name in follows if batch[name].shape[1] == width
        }

    def _ignores_padding(self, samples: Arrays) -> bool:
        assert self.mask is not None
        padded = chosen(samples, np.resize(np.argsort(self._lengths(samples)), self.unit))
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
        return all(a.shape == b.shape and is_close(a, b) for a, b in pairs)

    def usable(self, samples: Arrays) -> Arrays:
        """Whole batches only, for a model whose batch size is fixed."""
        count, unit = count_of(samples), self.unit
        if count < unit:
            raise ValueError(f"the model takes exactly {unit} samples at a time, but there are only {count}")
        if count % unit:
            warnings.warn(
                f"the model takes exactly {unit} samples at a time, so {count % unit} are left out",
                stacklevel=2,
            )
        return {name: array[: count - count % unit] for name, array in samples.items()}

    def batches(self, samples: Arrays) -> Iterator[Arrays]:
        return (batch for _, batch in self.indexed(samples))

    def indexed(self, samples: Arrays) -> Iterator[tuple[NDArray[np.intp], Arrays]]:
        """Each batch, after its samples' positions."""
        order = np.argsort(self._lengths(samples), kind="stable")
        for start in range(0, len(order), self._size):
            yield (positions := order[start : start + self._size]), self._batch(samples, positions)

    def shuffled(
        self, samples: Arrays, random: np.random.Generator, strength: float = 0, may_crop: bool = False
    ) -> Iterator[Arrays]:
        """One epoch, in batches that are small enough for a backward pass, augmented by `strength`."""
        lengths, count = self._lengths(samples), count_of(samples)
        order, usual = np.argsort(lengths * random.uniform(0.8, 1.2, count)), np.median(lengths)
        size, numbers = 1.0, np.arange(count) // self.unit
        if not self.takes_calls:
            size = min(
                _TRAINED_ACTIVATIONS / sum(self._activations(self.typical(samples, 1))), _LARGEST_TRAINED
            )
        if self._size > self.unit:  # each batch gets about as many positions as one of typical samples
            work = np.maximum(lengths[order] / usual, 0.5)
            numbers = (np.cumsum(work) - work) // max(int(size), 1)
        groups = np.split(order, np.flatnonzero(np.diff(numbers)) + 1)
        for group in (groups[at] for at in random.permutation(len(groups))):
            batch = self._batch(samples, group)
            if strength and not self.takes_calls:
                others = chosen(samples, random.integers(count, size=len(group)))
                batch = augmented(batch, others, self.mask, strength, random)
            if may_crop and self._trims and len(group) == 1:
                length = max(int(size * usual), _SHORTEST_CROP)
                start = random.integers(max(lengths[group[0]] - length, 0) + 1)
                batch = self._cropped(batch, slice(start, start + length))
            yield batch

    def perturbed(self, samples: Arrays, strength: float) -> Arrays:
        """Each sample a little changed, and so new to the model, even if it was trained on them."""
        if self.takes_calls:
            return samples
        random = np.random.default_rng(0)
        others = chosen(samples, random.permutation(count_of(samples)))
        return augmented(samples, others, self.mask, strength, random)

    def as_they_come(self, samples: Arrays, size: int, calls: int) -> list[Arrays]:
        """Up to `calls` batches of random samples; of fewer than `size` if they are very large."""
        size = max(self.unit, min(size, self._size))
        order = np.random.default_rng(0).permutation(count_of(samples))
        order = np.resize(order, max(min(len(order) // size, calls), 1) * size)
        return [self._batch(samples, positions) for positions in order.reshape(-1, size)]

    def typical(self, samples: Arrays, count: int, *, is_exact: bool = False) -> Arrays:
        """A batch of samples of middling length. Unless `is_exact`, it has fewer if they are very large."""
        count = count if is_exact else max(self.unit, min(count, self._size))
        order = np.argsort(self._lengths(samples), kind="stable")
        return self._batch(samples, np.resize(order[max(len(order) - count, 0) // 2 :], count))

    def longest(self, samples: Arrays) -> Arrays:
        return self._batch(samples, np.resize(np.argsort(self._lengths(samples))[::-1], self.unit))

    def _batch(self, samples: Arrays, positions: NDArray[np.intp]) -> Arrays:
        if self.takes_calls:
            return chosen(samples, int(positions[0]))
        return self._trimmed(chosen(samples, positions)) if self._trims else chosen(samples, positions)


def is_close(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Equal up to rounding, which differs from kernel to kernel."""
    if one.shape != other.shape:
        return False
    tolerance = 1e-2 if one.dtype.itemsize < 4 else 1e-4
    parts = [np.array_split(each.ravel(), each.size // _COMPARED_AT_ONCE + 1) for each in (one, other)]
    largest = max(
        np.abs(part := own.astype(np.float32)).max(initial=0, where=np.isfinite(part)) for own in parts[0]
    )
    return all(
        np.allclose(first.astype(np.float32), second.astype(np.float32), tolerance, tolerance * largest)
        for first, second in zip(*parts, strict=True)
    )


def chosen(samples: Mapping[str, NDArray[Any]], positions: NDArray[np.intp] | int) -> Arrays:
    return {name: array[positions, ...] for name, array in samples.items()}


def count_of(samples: Arrays) -> int:
    return next((len(array) for array in samples.values() if array.ndim), 1)
