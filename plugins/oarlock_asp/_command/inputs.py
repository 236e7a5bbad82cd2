"""Inputs for a model: from a user's `.npz` file, or made up."""

from __future__ import annotations

import zipfile
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension import Dim, is_float

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from pathlib import Path

    from numpy.typing import NDArray

    from oarlock.static import InputSpec

USUAL_LENGTH = 128  # for a free size that is not the first axis


def describe_inputs(specs: Sequence[InputSpec]) -> str:
    return ", ".join(f"{spec.name}: {spec.dtype}{list(spec.shape)}" for spec in specs)


def read_samples(path: Path, specs: Sequence[InputSpec]) -> list[NDArray[Any]]:
    """An array for each of a loaded model's inputs, in order, with the samples along the first axis."""
    expected = (
        f"The model expects {describe_inputs(specs)}. Save one array for each with numpy.savez, under "
        "that name, with the samples along the first axis"
    )
    if scalars := [spec.name for spec in specs if not spec.shape]:
        raise ValueError(
            f"the inputs {scalars} have no axis for samples; export the model with them as constants"
        )
    found, names = _read_arrays(path, expected), [str(spec.name) for spec in specs]
    if found.keys() != set(names):
        raise ValueError(f"{path} holds the arrays {list(found)}, and not {names}. {expected}")
    sizes: dict[object, int] = {}
    for name, spec in zip(names, specs, strict=True):
        array = found[name]
        fits = array.ndim == len(spec.shape) and all(
            got == (sizes.setdefault(want, got) if isinstance(want, Dim) else want)
            for want, got in zip(spec.shape[1:], array.shape[1:], strict=True)
        )
        if not fits or array.dtype != spec.dtype:
            raise ValueError(f"{name!r} in {path} is {array.dtype}{list(array.shape)}. {expected}")
        if is_float(array.dtype) and np.isnan(array).any():
            raise ValueError(f"{name!r} in {path} holds NaN; remove those samples")
    counts = {name: len(array) for name, array in found.items()}
    if len(set(counts.values())) != 1 or not all(array.size for array in found.values()):
        raise ValueError(
            f"the arrays in {path} must hold equally many samples, and some, but have {counts}. {expected}"
        )
    return [found[name] for name in names]


def _read_arrays(path: Path, expected: str) -> dict[str, NDArray[Any]]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file, or is truncated. {expected}")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (
        EOFError,
        MemoryError,
        NotImplementedError,
        RuntimeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(
            f"{path} is damaged, or holds more than arrays of numbers ({error}). {expected}"
        ) from error
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def made_up_inputs(specs: Sequence[InputSpec], batch: int, sizes: Mapping[str, int]) -> list[NDArray[Any]]:
    """Random floats, ids of 0 and masks of 1. Free sizes not in `sizes` are `batch` if first, else 128."""
    free = {
        size.name: axis for spec in specs for axis, size in enumerate(spec.shape) if isinstance(size, Dim)
    }
    if unknown := [name for name in sizes if name not in free]:
        raise ValueError(f"the model has no free size {unknown[0]!r}; it takes {describe_inputs(specs)}")
    chosen = {name: USUAL_LENGTH if axis else batch for name, axis in free.items()} | dict(sizes)
    random, inputs = np.random.default_rng(0), []
    for spec in specs:
        shape: list[Any] = [chosen[size.name] if isinstance(size, Dim) else size for size in spec.shape]
        is_mask = "mask" in str(spec.name).lower()
        values = (
            random.standard_normal(shape) if is_float(spec.dtype) and not is_mask else np.full(shape, is_mask)
        )
        inputs.append(values.astype(spec.dtype))
    return inputs
