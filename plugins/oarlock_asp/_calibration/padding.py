"""Which positions of padded samples are real."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from numpy.typing import NDArray


class MaskInput(NamedTuple):
    """An input `[samples, positions]` that tells real positions from padding."""

    name: str
    padding_value: int

    def real(self, batch: Mapping[str, NDArray[Any]]) -> NDArray[np.bool_]:
        real: NDArray[np.bool_] = batch[self.name] != self.padding_value
        return real


def find_mask_input(batches: Iterable[Mapping[str, NDArray[Any]]], chosen: str | bool) -> MaskInput | None:
    """`chosen` is a name, `False` for none, or `True` for the matrix of 0 and 1 with "mask" in its name."""
    if chosen is False:
        return None
    binary: dict[str, bool] = {}
    starts_with_zero: dict[str, bool] = {}
    for batch in batches:
        for name, array in batch.items():
            binary[name] = binary.get(name, True) and array.ndim == 2 and bool(np.isin(array, (0, 1)).all())
            starts_with_zero[name] = (
                binary[name] and starts_with_zero.get(name, True) and not array[:, :1].any()
            )
    if chosen is not True and not binary.get(chosen):
        raise ValueError(
            f"the mask input must be a matrix of 0 and 1, [samples, positions], but {chosen!r} is not; of "
            f"the inputs {list(binary)}, {[name for name in binary if binary[name]] or 'none'} would do"
        )
    names = (
        [name for name in binary if binary[name] and "mask" in name.lower()] if chosen is True else [chosen]
    )
    if len(names) > 1:
        raise ValueError(f"any of {names} could mark the padding; choose one as the mask input, or none")
    # A padding mask, as torch's attention takes, has 1 where an attention mask has 0.
    return (
        MaskInput(names[0], int("pad" in names[0].lower() and starts_with_zero[names[0]])) if names else None
    )


def real_rows(
    real: NDArray[np.bool_], shapes: Iterable[tuple[int, ...]], flipped: bool
) -> NDArray[np.bool_] | None:
    """Which rows of a product's input are real, or `None` if it has no rows for positions.

    `shapes` are its leading axes, and those that it had before each reshape. `flipped` settles a square.
    """
    for leading in shapes:
        for mask in (real.T, real) if flipped else (real, real.T):
            if leading[:2] == mask.shape:
                return np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(leading) - 2)), leading).reshape(
                    -1
                )
    return None
