"""A traced function's tensor arguments: the symbols that stand for them, and what it does to those."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd.leaves import set_grad
from oarlock._kernel.ops.inplace import assign
from oarlock._kernel.ops.movement import RESHAPE
from oarlock._kernel.static.inputs import InputSpec, data

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from oarlock._kernel.tensor import Tensor


def kind_of(tensor: Tensor) -> Hashable:
    """All that a trace takes from an argument, but for its spec."""
    if tensor.stop_gradient:
        return None
    return tensor._origin is None, tensor._grad is not None, _has_hooks(tensor)


def _has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._hooks or tensor._reduce_hooks)


class TracedArguments:
    """Made while the program is being recorded.

    Attributes:
        feeds: The program's inputs, where gradients end.
        symbols: What the function is given: a feed, or for the result of an op, a view of one.
    """

    def __init__(self, given: Sequence[Tensor], specs: Sequence[InputSpec]) -> None:
        self.feeds = [data(spec.name or f"input_{n}", spec.shape, spec.dtype) for n, spec in enumerate(specs)]
        self.names = [feed.name for feed in self.feeds]
        self.symbols, self._gradient_feeds = [], {}
        self._reachable = [kind_of(real) is None or (real.is_leaf and not _has_hooks(real)) for real in given]
        for index, (feed, real) in enumerate(zip(self.feeds, given, strict=True)):
            feed.stop_gradient = real.stop_gradient
            self.symbols.append(feed if real.is_leaf else RESHAPE(feed, shape=feed.spec.shape))
            if real.is_leaf and not real.stop_gradient and real._grad is not None:
                feed._grad = data(f"{feed.name}@GRAD_in", feed.spec.shape, feed.dtype)
                self._gradient_feeds[index] = feed._grad.name
        self._found = [(feed.stop_gradient, feed._grad) for feed in self.feeds]

    def changes(self, reached: Sequence[Tensor]) -> tuple[dict[int, Tensor], dict[int, Tensor | None]]:
        """By position: their new values, and their new gradients. `reached` are backward's leaves."""
        values, gradients, flags = {}, {}, {}
        for index, (feed, symbol) in enumerate(zip(self.feeds, self.symbols, strict=True)):
            if not self._reachable[index] and any(leaf is feed for leaf in reached):
                raise RuntimeError(
                    f"backward() inside the function reaches its argument {self.names[index]}, and cannot go "
                    "on to its history or hooks; detach() it, or call backward() outside the function"
                )
            if symbol._storage.version:
                values[index] = symbol
            if feed._grad is not self._found[index][1]:
                gradients[index] = feed._grad
            if feed.is_leaf and feed.stop_gradient != self._found[index][0]:
                flags[index] = feed.stop_gradient
        self._edited, self._flags = list(values), flags
        return values, gradients

    def feed(self, given: Sequence[Tensor]) -> dict[str, Any]:
        for index in self._edited:
            if sum(other._storage is given[index]._storage for other in given) > 1:
                raise ValueError(
                    f"the function edits {self.names[index]}, which is passed twice; pass a clone()"
                )
        for index, flag in self._flags.items():
            given[index].stop_gradient = flag
        feed: dict[str, Any] = dict(zip(self.names, given, strict=True))
        for index, name in self._gradient_feeds.items():
            feed[name] = given[index]._grad
        return feed


def write_back(
    given: Sequence[Tensor], values: dict[int, Tensor], gradients: dict[int, Tensor | None]
) -> None:
    for index, tensor in values.items():
        assign(tensor, given[index])
    for index, grad in gradients.items():
        set_grad(given[index], grad)
