"""The steps of a plan that call Python hooks."""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING

import attrs

from oarlock._kernel.autograd.events import Backward
from oarlock._kernel.base.shapes import Spec, resolve
from oarlock._kernel.base.state import overriding, thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.executor.segment import PlanLine, Segment
from oarlock._kernel.ir.scope import Scope, real_storage
from oarlock._kernel.ir.tensor import Tensor

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping, Sequence

    from oarlock._kernel.ir.program import Value
    from oarlock_hookspecs import Array, SegmentRunner


@attrs.frozen(eq=False)
class CallbackSegment:
    """A segment of one hook site. It hands the hooks real tensors, and the plan what they leave."""

    segment: Segment

    def describe(self, state: Mapping[Value, Storage]) -> list[PlanLine]:
        return [PlanLine(self.segment.nodes, "python callback")]

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Array]) -> SegmentRunner:
        segment, (node,) = self.segment, self.segment.nodes
        device, copy = segment._device.backend.device, segment._device.kernels["copy"]
        specs = [Spec(resolve(value.spec.shape, sizes), value.spec.dtype) for value in node.inputs]

        def run(inputs: Sequence[Array], state: Mapping[Value, Storage]) -> list[Array]:
            arrays = {**constants, **dict(zip(segment.inputs, inputs, strict=True))}
            # Copies, since a hook may keep what it is given, and the same memory may be fetched.
            given = [
                Tensor._wrap(Storage(spec, copy(arrays[value]), device))
                for value, spec in zip(node.inputs, specs, strict=True)
            ]
            left = dict(zip(node.outputs, node.attributes["site"].fire(given), strict=True))
            return [real_storage(left[value]._storage).share() for value in segment.outputs]

        return run


@contextmanager
def hooks_running(
    scope: Scope, leaves: Iterable[Tensor], unreached: frozenset[int], feeds: dict[str, Storage]
) -> Iterator[None]:
    """Around a run with callbacks: ops are eager, and the program's leaves show this run's values."""
    gradients = dict.fromkeys(map(id, leaves))
    with (
        overriding(
            thread,
            records=False,
            trace=None,
            converter=None,
            scope=scope,
            live_gradients=gradients,
            unreached=unreached,
            live_feeds=feeds,
        ),
        Backward(),
    ):
        yield
