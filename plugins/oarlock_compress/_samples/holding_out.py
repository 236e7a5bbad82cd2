"""Reading a job's samples, and splitting them into sets that share none."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING

import attrs
import numpy as np

from oarlock_asp.samples import find_mask_input, fingerprints, require_variety
from oarlock_compress._samples.batching import Batcher, chosen, count_of, outputs_of
from oarlock_compress._samples.files import LABELS, are_calls, name_of, read_labelled
from oarlock_compress._samples.sets import SampleSet, Sets

if TYPE_CHECKING:
    from oarlock.jit import TranslatedLayer
    from oarlock_compress._samples.batching import Arrays
    from oarlock_hub.samples import Columns

_HELD_OUT_SHARE = 10  # one in this many, where no budget rests on them
_USUALLY_HELD, _MOST_HELD = 0.35, 0.7  # shares, where one does
_VALIDATION_SHARE = 0.2
_FEWEST_SAMPLES = 16  # with fewer, full agreement comes by chance
_POSITIONS_A_SAMPLE = 32  # of a long sample's results, this many count as one sample


@attrs.frozen
class Wanted:
    """How many units a job would like to hold out and to validate on, and how many it must hold out."""

    held_out: int
    validation: int
    needed: int = 0


class Samples:
    """
    Attributes:
        example: Some of them.
        positions: How many positions a typical sample's results have.
    """

    def __init__(
        self,
        model: TranslatedLayer,
        calibration: object,
        held_out: object,
        mask_input: str | bool,
        with_labels: bool,
        columns: Columns,
    ) -> None:
        sources = [one for one in (calibration, held_out) if one is not None]
        names = list(map(name_of, sources))
        given = [SampleSet(*read_labelled(one, model, with_labels, columns)) for one in sources]
        if with_labels and given[-1].labels is None:
            raise ValueError(
                f"this metric needs labels; add an array {LABELS!r} to {names[-1]}, or give a table and "
                "its --label-column"
            )
        self.batcher = _batcher(model, [one.arrays for one in given], names, mask_input)
        self._mask = None if self.batcher.takes_calls else self.batcher.mask
        self.example, self.positions = given[0].arrays, _positions(model, self.batcher, given[-1].arrays)
        count = max(math.ceil(_FEWEST_SAMPLES / max(self.positions / _POSITIONS_A_SAMPLE, 1)), 2)
        self._fewest = self._whole(count + self.batcher.unit - 1)

        # A labelled sample is the more precious, so then it is the calibration set that loses a repeat.
        seen: set[bytes] = set()
        order = reversed(range(len(given))) if with_labels else range(len(given))
        parts = {at: self._distinct(names[at], given[at], seen) for at in order}
        if held_out is not None and (count := len(parts[len(given) - 1])) < self._fewest:
            repeats = len(given[-1]) - count
            raise ValueError(
                f"{count} held-out samples are too few to judge by; {names[-1]} needs at least {self._fewest}"
                + (f". Its other {repeats} repeat these or calibration samples" if repeats else "")
            )
        self._calibration = None if calibration is None else parts[0]
        self._held_out = None if held_out is None else parts[len(given) - 1]

    def _whole(self, count: float) -> int:
        return int(count) // self.batcher.unit * self.batcher.unit

    def _distinct(self, name: str, samples: SampleSet, seen: set[bytes]) -> SampleSet:
        """Deduplicated, also against those `seen`, since a leak into the held-out set hides drift."""
        require_variety([samples.arrays], self._mask, f"the samples in {name}")
        own, group, new = list(fingerprints(samples.arrays, self._mask)), samples.group, []
        for unit in range(len(samples)):
            if (fingerprint := b"".join(own[unit * group : (unit + 1) * group])) not in seen:
                seen.add(fingerprint)
                new.append(unit)
        seen.update(own)
        if repeats := len(samples) - len(new):
            warnings.warn(f"{repeats} samples in {name} repeat others, and are left out", stacklevel=2)
        return samples.chosen(np.array(new, np.intp)) if repeats else samples

    def split(self, wanted: Wanted | None = None) -> Sets:
        """Without `wanted`, nothing is set aside to validate on."""
        calibration, held_out, fewest = self._calibration, self._held_out, self._fewest
        validates = bool(wanted and wanted.validation)
        by_labels = held_out is not None and held_out.labels is not None
        sets = 1 + (held_out is None) + (validates and not by_labels)
        if calibration is not None and len(calibration) < (needed := sets * fewest if sets > 1 else 1):
            raise ValueError(
                f"{len(calibration)} different samples are too few to calibrate on and to judge by, which "
                f"takes at least {needed}; give a few hundred different samples of real data"
            )
        calibration, held_out = (
            None if one is None else self._usable(one) for one in (calibration, held_out)
        )
        if held_out is None:
            assert calibration is not None
            total, count = len(calibration), float(len(calibration) // _HELD_OUT_SHARE)
            if wanted:
                count = min(
                    wanted.held_out, max(min(wanted.needed, _MOST_HELD * total), _USUALLY_HELD * total)
                )
            held_out, calibration = calibration.split(
                max(self._whole(min(count, total - (sets - 1) * fewest)), fewest)
            )
        validation = None
        if wanted and validates and calibration is not None:
            source = held_out if by_labels else calibration
            if len(source) < 2 * fewest:
                raise ValueError(
                    f"{len(source)} labelled samples are too few; this takes at least {2 * fewest}"
                )
            count = min(
                wanted.validation, len(source) * _VALIDATION_SHARE * (1 + (by_labels or sets > 2) / 2)
            )
            validation, rest = source.split(max(self._whole(count), fewest))
            calibration, held_out = (calibration, rest) if by_labels else (rest, held_out)
        if wanted and len(held_out) > wanted.held_out:
            held_out = held_out.split(max(self._whole(wanted.held_out), fewest))[0]
        if calibration is not None and calibration.labels is not None:
            calibration = self._apart(calibration, [held_out, validation])
        return Sets(calibration, validation, held_out)

    def _usable(self, samples: SampleSet) -> SampleSet:
        """Whole batches only, for a model whose batch size is fixed."""
        count = self._whole(count_of(self.batcher.usable(samples.arrays)) // samples.group)
        return samples if count == len(samples) else samples.chosen(np.arange(count))

    def _apart(self, samples: SampleSet, others: list[SampleSet | None]) -> SampleSet:
        """Without labels, and without the samples that also occur in other pairs."""
        seen = {one for own in others if own is not None for one in fingerprints(own.arrays, self._mask)}
        new = {one: at for at, one in enumerate(fingerprints(samples.arrays, self._mask)) if one not in seen}
        return SampleSet(self.batcher.usable(chosen(samples.arrays, np.array(list(new.values()), np.intp))))


def _batcher(
    model: TranslatedLayer, given: list[Arrays], names: list[str], mask_input: str | bool
) -> Batcher:
    calls = [are_calls(one, model.input_spec) for one in given]
    if calls[0] != calls[-1]:
        raise ValueError(f"the arrays in {names[0]} and {names[-1]} must have equally many axes")
    try:
        feeds = (chosen(one, at) for one in given for at in range(count_of(one))) if calls[0] else given
        batcher = Batcher(model, given[0], find_mask_input(feeds, mask_input))
        for one in given:  # the longest samples, so that what does not fit is found now
            outputs_of(model, batcher.longest(one))
    except (IndexError, ValueError) as error:
        error.add_note("Nothing was written, since the samples do not suit the model. See also --mask-input")
        raise
    return batcher


def _positions(model: TranslatedLayer, batcher: Batcher, samples: Arrays) -> int:
    batch = batcher.typical(samples, 1)
    return min(
        math.prod(batcher.real_part(index, result, batch, 0).shape[:-1])
        if result.ndim > 2 and len(result)
        else 1
        for index, result in enumerate(outputs_of(model, batch))
    )
