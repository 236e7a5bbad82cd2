"""A layer that each rank trains on its own data."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from oarlock import Tensor
from oarlock.extension.devices import storage_of
from oarlock.extension.ops import require_choice
from oarlock.extension.programs import is_symbolic
from oarlock.nn import Layer
from oarlock_mpi._reducer import Group
from oarlock_mpi._sharing import broadcast_tensors
from oarlock_mpi._training_state import broadcast_training_state
from oarlock_mpi._world import world


class DataParallel(Layer):
    """`layers`, with the first rank's values and masks, and with each gradient the mean over the ranks.

    Args:
        layers: The model. Every rank must wrap the same ones, in the same order.
        strategy: Must be `None`.
        comm_buffer_size: The most MB in a bucket, which otherwise has an eighth of the model.
        last_comm_buffer_size: The least MB in a bucket, unless `comm_buffer_size` is less.
        find_unused_parameters: Has no effect, as they are always found.
        group: Must be `None`.
    """

    def __init__(
        self,
        layers: Layer,
        strategy: None = None,
        comm_buffer_size: float = 25,
        last_comm_buffer_size: float = 1,
        find_unused_parameters: bool = False,
        group: None = None,
    ) -> None:
        require_choice("strategy", strategy, None)
        require_choice("group", group, None)
        if not isinstance(layers, Layer):
            raise TypeError(f"DataParallel takes a Layer, not {type(layers).__name__}")
        if any(map(is_symbolic, layers.parameters())):
            raise TypeError(
                "DataParallel takes an eager Layer; for a Program, use distributed.CollectiveStartup"
            )
        super().__init__()
        self._layers = layers
        self._group = _Replica(layers, last_comm_buffer_size * (1 << 20), comm_buffer_size * (1 << 20))
        if (reducer := world().reducer) is not None:
            reducer.add(self._group, layers.parameters())
            self._group.share(0)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self._layers(*inputs, **options)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """In a block, gradients add up on this rank. The next backward takes the mean of the sums."""
        before, self._group.is_paused = self._group.is_paused, True
        try:
            yield
        finally:
            self._group.is_paused = before

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Around a loop that ranks may leave at different steps. After it, all have the last one's state."""
        try:
            yield
        except SystemExit as ending:  # which no excepthook sees
            if ending.code:
                world().fail()
            raise
        if (reducer := world().reducer) is not None:
            reducer.rendezvous("join")

    def state_dict(
        self, include_sublayers: bool = True, structured_name_prefix: str = ""
    ) -> dict[str, Tensor]:
        """The wrapped layer's, so that it loads without the wrapper."""
        return self._layers.state_dict(include_sublayers, structured_name_prefix)


class _Replica(Group):
    def __init__(self, layer: Layer, least_bytes: float, most_bytes: float) -> None:
        self.least_bucket_bytes, self.most_bucket_bytes = least_bytes, most_bytes
        self._layer = weakref.ref(layer)
        self._parameters = weakref.WeakValueDictionary(dict(enumerate(layer.parameters())))
        self._patterns: list[object] = []

    def __deepcopy__(self, memo: object) -> Group:
        return self  # a copy of the model, such as for a moving average, is no replica

    def _current_patterns(self) -> list[object]:
        return [storage_of(one).pattern for one in self._parameters.values()]

    def was_pruned(self) -> bool:
        return any(
            now is not then for now, then in zip(self._current_patterns(), self._patterns, strict=False)
        )

    def share(self, root: int) -> None:
        layer = self._layer()
        broadcast_tensors(
            {} if layer is None else {**dict(layer.named_buffers()), **layer.state_dict()}, root
        )
        if self._patterns:  # not when it is wrapped, before which no step can have been missed
            broadcast_training_state(self._parameters, root)
        self._patterns = self._current_patterns()
