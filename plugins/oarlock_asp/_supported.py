"""The layers that users have added to those that are pruned."""

from __future__ import annotations

import enum
import re
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

import oarlock
from oarlock.nn import Layer

if TYPE_CHECKING:
    from oarlock import Tensor

PruningFunction = Callable[..., tuple[Any, Any]]


class MaskAlgo(enum.Enum):
    """The `mask_algo`, as a `pruning_func` is given it."""

    MASK_1D = "get_mask_1d"
    MASK_2D_GREEDY = "get_mask_2d_greedy"
    MASK_2D_BEST = "get_mask_2d_best"


@attrs.frozen
class Support:
    kind: type[Layer] | None
    name: str  # as generated names spell the class
    function: PruningFunction | None

    def covers(self, parameter: Tensor, owner: Layer | None) -> bool:
        """A Program has no layers, so there the parameter's name decides."""
        if self.kind is not None and owner is not None:
            return isinstance(owner, self.kind)
        return re.match(rf"{re.escape(self.name)}(_\d+)?(\.|$)", parameter.name) is not None


# By plugin manager, so that a test with a fresh one starts without any.
_added: weakref.WeakKeyDictionary[object, list[Support]] = weakref.WeakKeyDictionary()


def add_supported_layer(
    layer: Layer | type[Layer] | str, pruning_func: PruningFunction | None = None
) -> None:
    """Prune the weights of another kind of layer: its own parameters with at least two axes.

    Args:
        layer: A class, a layer of that class, or the name that its parameters' names begin with.
        pruning_func: `pruning_func(weight, m, n, mask_algo, name)` returns the pruned array and its mask.
            By default a matrix is pruned as a Linear's, and a weight with more axes as a convolution's.
    """
    kind = type(layer) if isinstance(layer, Layer) else layer
    if not (isinstance(kind, str) or (isinstance(kind, type) and issubclass(kind, Layer))):
        raise TypeError(f"add_supported_layer takes a Layer, its class or its name, not {layer!r}")
    if not (pruning_func is None or callable(pruning_func)):
        raise TypeError(f"pruning_func must be a function, not {type(pruning_func).__name__}")
    support = (
        Support(None, kind, pruning_func)
        if isinstance(kind, str)
        else Support(kind, kind.name_scope(), pruning_func)
    )
    _added.setdefault(oarlock.get_plugin_manager(), []).append(support)


def support_for(parameter: Tensor, owner: Layer | None) -> Support | None:
    """The latest addition that covers `parameter`."""
    added = _added.get(oarlock.get_plugin_manager(), []) if parameter.ndim > 1 else []
    return next((support for support in reversed(added) if support.covers(parameter, owner)), None)
