"""A model's inputs from a user's `.npz` or `.npy` file, or from texts or images."""

from __future__ import annotations

import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension.ops import Dim
from oarlock_asp.samples import convert_samples
from oarlock_compress._samples.inputs import describe_inputs
from oarlock_hub.samples import Columns, is_raw, prepared_samples

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock.static import InputSpec

    Arrays = dict[str, NDArray[Any]]

LABELS = "labels"
_DAMAGE = (EOFError, MemoryError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)
_UNNAMED = "arr_0"  # as numpy.savez calls it
_NAMES_SHOWN = 12
_STACKING_ADVICE = (
    ". Stack the samples of an input into one array. If the samples differ in length, pad them to one "
    "length, and mark the padding in a mask"
)


def read_samples(source: Any, model: TranslatedLayer, columns: Columns) -> Arrays:
    """An array for each of a loaded model's inputs, in order, with the samples along the first axis.

    That axis is the inputs' own first one, unless the samples are whole calls (`are_calls`). `source` is a
    file, an array, a dict of arrays, or texts or images that the model knows how to prepare.
    """
    return read_labelled(source, model, False, columns)[0]


def name_of(source: object) -> str:
    return (
        str(source)
        if isinstance(source, Path)
        else "the given samples"
        if isinstance(source, list)
        else "the given arrays"
    )


def read_labelled(
    source: Any, model: TranslatedLayer, with_labels: bool, columns: Columns
) -> tuple[Arrays, NDArray[Any] | None]:
    """The same, and the array of labels if that is wanted and there is one."""
    path, specs = name_of(source), model.input_spec
    if is_raw(source):
        source = prepared_samples(model, source, columns, LABELS if with_labels else None)
    named = source if isinstance(source, Mapping) else {_UNNAMED: source}
    try:
        found = (
            _read_arrays(source)
            if isinstance(source, Path)
            else {key: np.asarray(one) for key, one in named.items()}
        )
        is_input = any(spec.name == LABELS for spec in specs)
        labels = found.pop(LABELS, None) if with_labels and not is_input else None
        keys = _keys_for(path, found, specs)
        arrays = {
            name: convert_samples(found[key], spec.dtype, f"{key!r} in {path}")
            for (name, key), spec in zip(keys.items(), specs, strict=True)
        }
        arrays = _shaped(path, arrays, specs)
    except ValueError as error:
        error.add_note(
            f"The model expects {describe_inputs(specs)}. Save one array for each with numpy.savez, under "
            "that name, with the samples along the first axis"
        )
        raise
    if extra := [key for key in found if key not in keys.values()]:
        hint = f". Only a metric such as accuracy reads {LABELS!r}" if LABELS in extra or with_labels else ""
        warnings.warn(
            f"{_listed(extra)} in {path} are left out; the inputs are {list(keys.values())}{hint}",
            stacklevel=3,
        )
    if labels is not None:
        _check_labels(path, labels, len(next(iter(arrays.values()))))
    return arrays, labels


def _check_labels(path: str, labels: NDArray[Any], count: int) -> None:
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
        raise ValueError(f"the {LABELS!r} in {path} must be finite numbers, such as each class's index")
    if not labels.ndim or count not in (len(labels), 2 * len(labels)):
        raise ValueError(
            f"the {LABELS!r} in {path} have the shape {list(labels.shape)}, but there are {count} samples; "
            "give one for each sample, or for each pair of consecutive ones"
        )


def are_calls(samples: Arrays, specs: Sequence[InputSpec]) -> bool:
    """Whether each sample is all that one call takes, since the arrays have one more axis than the inputs."""
    return all(array.ndim == len(spec.shape) + 1 for array, spec in zip(samples.values(), specs, strict=True))


def _read_arrays(path: Path) -> Arrays:
    with path.open("rb") as file:
        is_single = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if not (is_single or zipfile.is_zipfile(path)):
        raise ValueError(f"{path} is not an .npz file or an .npy file, or is truncated")
    try:
        if is_single:
            with path.open("rb") as file:
                return {_UNNAMED: _read_array(file)}
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): _read_array(archive.open(name)) for name in archive.namelist()}
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged, or holds more than arrays ({error})") from error


def _read_array(file: Any) -> NDArray[Any]:
    """Python objects are never unpickled. An empty array stands for them, since they may be left out."""
    try:
        array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return np.empty(0, object)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _keys_for(path: str, found: Arrays, specs: Sequence[InputSpec]) -> dict[str, str]:
    """The array for each input: that of its name or, for a single input, the only one that it could be."""
    names = [str(spec.name) for spec in specs]
    if names and found.keys() >= set(names):
        return {name: name for name in names}
    if len(specs) == 1:
        fitting = [key for key, array in found.items() if _could_be(array, specs[0])]
        if len(candidates := fitting or list(found)) == 1:
            return {names[0]: candidates[0]}
    is_listed = f"arr_{len(specs)}" in found or any(one.dtype.kind == "O" for one in found.values())
    raise ValueError(
        f"{path} holds the arrays {_listed(list(found))}, and lacks {[n for n in names if n not in found]}"
        + (_STACKING_ADVICE if is_listed else "")
    )


def _could_be(array: NDArray[Any], spec: InputSpec) -> bool:
    fits = _fits(array.shape, (Dim.symbol("samples"), *spec.shape[1:]), {})
    return array.dtype.kind in "biufO" and (
        fits or array.dtype.kind == "O" or _fits(array.shape[1:], spec.shape, {})
    )


def _fits(shape: Sequence[int], declared: Sequence[Any], sizes: dict[object, int]) -> bool:
    return len(shape) == len(declared) and all(
        got == (sizes.setdefault(want, got) if isinstance(want, Dim) else want)
        for want, got in zip(declared, shape, strict=True)
    )


def _shaped(path: str, arrays: Arrays, specs: Sequence[InputSpec]) -> Arrays:
    for (name, array), spec in zip(arrays.items(), specs, strict=True):
        # Batches of one that were stacked, as a loop over a tokenizer's results gives them.
        if len(spec.shape) > 1 and array.ndim == len(spec.shape) + 1 and array.shape[1] == 1:
            arrays = arrays | {name: array[:, 0]} if all(one.shape for one in specs) else arrays
    calls = are_calls(arrays, specs)
    if not calls and (scalars := [spec.name for spec in specs if not spec.shape]):
        raise ValueError(
            f"the inputs {scalars} have no axis for samples; give every array in {path} one more axis, "
            "with an entry for each call of the model"
        )
    sizes: dict[object, int] = {}
    for (name, array), spec in zip(arrays.items(), specs, strict=True):
        if not (array.ndim and _fits(array.shape[1:], spec.shape[not calls :], sizes)):
            raise ValueError(f"the array for {name!r} in {path} is {array.dtype}{list(array.shape)}")
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) != 1 or not any(array.size for array in arrays.values()):
        raise ValueError(f"the arrays in {path} must hold equally many samples, and some, but have {counts}")
    return arrays


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return f"{names[:_NAMES_SHOWN]}" + (f" and {more} more" if more > 0 else "")
