"""Views, such as `x[0]` or a reshape, pass an in-place edit on to the tensor that they were taken from."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock._kernel.tensor import Tensor


class View:
    """How a tensor was taken from `base`, and how its values go back."""

    __slots__ = ("base", "put", "take", "version")

    def __init__(
        self, base: Tensor, take: Callable[[Tensor], Tensor], put: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self.base, self.take, self.put = base, take, put
        self.version = base._storage.version  # of the base's values that the view has


def as_view(
    base: Tensor, take: Callable[[Tensor], Tensor], put: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`take(base)`. After an edit of that, `base` becomes `put(base, edited)`."""
    view = take(base)
    view._view = View(base, take, put)
    return view
