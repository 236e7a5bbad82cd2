"""A user's calibration batches as arrays by input name, and the graph that they feed."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import Tensor, nn
from oarlock.jit import TranslatedLayer
from oarlock.static import InputSpec, Program

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_asp._calibration.spool import Spool


def read_batches(model: nn.Layer | Program, calibration: object, spool: Spool) -> None:
    """Each batch is an array, a list or tuple of the model's inputs, or a dict of them by name."""
    if isinstance(calibration, Tensor | np.ndarray | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration must be a list or an iterator of batches, not {type(calibration).__name__}"
        )
    names = _input_names(model)
    for batch in calibration:
        arrays = _named(batch, names, by_position=not isinstance(model, Program))
        described = {name: (array.ndim, array.dtype) for name, array in arrays.items()}
        first = {
            name: (len(shape), dtype)
            for layout in spool.layouts[:1]
            for name, (shape, dtype) in layout.items()
        }
        if first and first != described:
            raise ValueError(
                f"calibration batch {len(spool.layouts)} differs from the first in its inputs, their "
                f"numbers of axes or their dtypes: {described} against {first}"
            )
        spool.append(arrays)
    if not spool.layouts:
        raise ValueError("calibration has no batches, so nothing was pruned; an iterator serves only once")


def _input_names(model: nn.Layer | Program) -> list[str]:
    if isinstance(model, Program):
        return list(dict.fromkeys(v.name for node in model.nodes for v in node.inputs if v.kind == "feed"))
    if isinstance(model, TranslatedLayer):
        return [str(spec.name) for spec in model.input_spec]
    parameters = inspect.signature(model.forward).parameters.values()
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]


def _named(batch: Any, names: list[str], by_position: bool) -> dict[str, NDArray[Any]]:
    if not by_position and isinstance(batch, list) and len(batch) == 1 and isinstance(batch[0], Mapping):
        (batch,) = batch  # as a DataLoader gives feeds
    if isinstance(batch, Mapping):
        if by_position and batch.keys() != set(names[: len(batch)]):
            raise ValueError(
                f"a calibration batch has {list(batch)}, but the model takes {names}, in this order"
            )
        pairs = [(name, batch[name]) for name in (names[: len(batch)] if by_position else batch)]
    elif not by_position:
        raise TypeError(f"a Program's calibration batches are feed dicts, with names from {names}")
    else:
        items = batch if isinstance(batch, list | tuple) else [batch]
        pairs = [(names[at] if at < len(names) else f"input_{at}", item) for at, item in enumerate(items)]
    for name, item in pairs:
        if not isinstance(item, Tensor | np.ndarray):
            raise TypeError(
                f"the calibration input {name!r} is a {type(item).__name__}; give an array or a Tensor"
            )
    return {name: np.asarray(item) for name, item in pairs}


def input_spec_for(spool: Spool) -> list[InputSpec]:
    """Sizes that vary from batch to batch are free, and those that vary alike are one."""
    symbols: dict[tuple[int, ...], str] = {}

    def declared(sizes: tuple[int, ...]) -> int | str:
        return sizes[0] if len(set(sizes)) == 1 else symbols.setdefault(sizes, f"size_{len(symbols)}")

    return [
        InputSpec(
            map(declared, zip(*(layout[name][0] for layout in spool.layouts), strict=True)), dtype, name
        )
        for name, (_, dtype) in spool.layouts[0].items()
    ]


def bound_sizes(program: Program, shapes: Mapping[str, tuple[tuple[int, ...], Any]]) -> dict[str, int]:
    """What the free sizes are in one batch, once it is known to suit the feeds."""
    sizes: dict[str, int] = {}
    for name, (shape, dtype) in shapes.items():
        declared = program.var(name).spec
        fits = len(shape) == len(declared.shape) and all(
            got
            == (sizes.setdefault(str(want.name), got) if isinstance(want, oarlock.extension.Dim) else want)
            for want, got in zip(declared.shape, shape, strict=True)
        )
        if not fits or dtype != declared.dtype:
            raise ValueError(
                f"the calibration input {name!r} is {dtype}{list(shape)}, but the model expects {declared}; "
                "nothing was pruned"
            )
    return sizes
