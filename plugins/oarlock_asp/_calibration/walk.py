"""Running every batch through a graph one stage at a time, so that each weight is pruned in its turn.

Between stages the live activations wait in a `Spool`. Two streams can run: the model as pruned so far, and
the dense model, which only holds the values in which it differs.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap, Counter
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension import find_op, resolve, weight_use
from oarlock_asp._calibration.batches import bound_sizes
from oarlock_asp._calibration.dataflow import earlier_shapes, needed_for, residuals
from oarlock_asp._calibration.padding import MaskInput, real_rows
from oarlock_asp._calibration.spool import Spool
from oarlock_asp._calibration.statistics import Matrices, Statistics
from oarlock_asp._graph import Graph, passes_through

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, MutableMapping, Sequence

    from numpy.typing import NDArray

    from oarlock.extension import NMPattern, Node, Value

_UNFOLD = find_op("unfold")
_REAL = "real positions"


class Walk:
    def __init__(
        self,
        graph: Graph,
        patterns: Mapping[Tensor, NMPattern],
        batches: Spool,
        mask: MaskInput | None,
        follows_dense: bool,
    ) -> None:
        self._graph, self._patterns, self._batches = graph, patterns, batches
        self._mask, self._follows_dense = mask, follows_dense
        self._uses = {node: weight for node in graph.nodes if (weight := self._weight_of(node)) is not None}
        self._residuals = residuals(self._uses, graph.nodes) if follows_dense else {}
        self._nodes = needed_for(self._uses, self._residuals.values(), graph.nodes)
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        self._sizes = [bound_sizes(graph.program, layout) for layout in batches.layouts]
        self._feeds = {v.name: v for node in self._nodes for v in node.inputs if v.kind == "feed"}
        if missing := [name for name in self._feeds if name not in batches.layouts[0]]:
            raise ValueError(f"the calibration batches lack the inputs {missing}, so nothing was pruned")
        if mask is not None:
            samples, *_, positions = graph.program.var(mask.name).spec.shape
            orders = (node.attributes["order"] for node in self._nodes if node.op.name == "transpose")
            if samples == positions != 1 and any(len(order) > 2 and order[:2] == (1, 0) for order in orders):
                raise ValueError(
                    "this model swaps samples and positions, and every batch has equally many of both, "
                    "so its padding cannot be told; use another batch size"
                )
        self._pruned: dict[Value, Tensor] = {}
        self._differing: set[Value] = set()

    def _weight_of(self, node: Node) -> Tensor | None:
        use = weight_use(node)
        if use is None or node.attributes.get("transpose_x"):
            return None
        weight = self._graph.tensor(use[0])
        return weight if weight in self._patterns and self._patterns[weight].axis == use[1] else None

    def run(self, prune: Callable[[Tensor, Statistics], NDArray[Any]]) -> None:
        """Call `prune(weight, statistics)` for the new values of each weight that the graph multiplies by."""
        waiting, uses_left = list(self._uses), Counter(self._uses.values())
        statistics: dict[Tensor, Statistics] = {}
        ready, start = set(self._feeds.values()), 0
        with contextlib.ExitStack() as spools:
            spool = self._batches
            while waiting:
                stop = self._nodes.index(waiting[0], start)
                stage, later = self._nodes[start:stop], self._nodes[stop:]
                ready.update(value for node in stage for value in node.outputs)
                measured = [node for node in waiting if node.inputs[0] in ready or node is waiting[0]]
                waiting = [node for node in waiting if node not in measured]
                for node in measured:
                    if (weight := self._uses[node]) not in statistics:
                        matrices = Matrices(
                            tuple(weight.shape), self._patterns[weight], node.attributes.get("groups", 1)
                        )
                        statistics[weight] = Statistics(matrices, weight.numpy())
                wanted = {value for node in later for value in node.inputs} if waiting else set()
                live = ready & wanted.union(self._residuals.get(node) for node in waiting)
                following = spools.enter_context(contextlib.closing(Spool()))
                self._run_stage(
                    stage, {node: statistics[self._uses[node]] for node in measured}, live, spool, following
                )
                if spool is not self._batches:
                    spool.close()
                spool, start = following, stop
                for node in measured:
                    uses_left[weight := self._uses[node]] -= 1
                    if not uses_left[weight]:
                        statistics[weight].settle()
                        self._pruned[node.inputs[1]] = oarlock.to_tensor(
                            prune(weight, statistics.pop(weight))
                        )

    def _run_stage(
        self,
        stage: Sequence[Node],
        measured: Mapping[Node, Statistics],
        live: set[Value],
        source: Spool,
        sink: Spool,
    ) -> None:
        for node in stage if self._follows_dense else ():
            if any(value in self._differing or value in self._pruned for value in node.inputs):
                self._differing.update(node.outputs)
        last_reader = {value: node for node in stage for value in node.inputs}
        kept = {
            *live,
            *(value for node in measured for value in node.inputs),
            *map(self._residuals.get, measured),
        }
        for arrays, sizes in zip(source, self._sizes, strict=True):
            if source is self._batches:
                real = {_REAL: self._mask.real(arrays)} if self._mask else {}
                arrays = {(value, False): arrays[name] for name, value in self._feeds.items()} | real
            real = {_REAL: arrays.pop(_REAL)} if self._mask else {}
            streams: list[dict[Value, Tensor]] = [{}, {}]
            for (value, is_dense), array in arrays.items():
                streams[is_dense][value] = oarlock.to_tensor(array)
            pruned, dense = ChainMap(streams[0], self._pruned), ChainMap(streams[1], streams[0])
            for node in stage:
                self._compute(node, pruned, sizes)
                if not self._differing.isdisjoint(node.outputs):
                    self._compute(node, dense, dict(sizes))
                for value in node.inputs:
                    for stream in streams if last_reader[value] is node and value not in kept else ():
                        stream.pop(value, None)
            for node, statistics in measured.items():
                self._measure(node, statistics, pruned, dense, sizes, real.get(_REAL))
            outgoing = {
                (value, bool(is_dense)): stream[value].numpy()
                for is_dense, stream in enumerate(streams)
                for value in live
                if value in stream
            }
            sink.append(outgoing | real)

    def _read(self, value: Value, values: Mapping[Value, Tensor]) -> Tensor:
        return values[value] if value in values else self._graph.tensor(value)

    def _compute(self, node: Node, values: MutableMapping[Value, Tensor], sizes: dict[str, int]) -> None:
        inputs = [self._read(value, values) for value in node.inputs]
        results = (
            inputs if passes_through(node) else node.op.apply(*inputs, **resolve(node.attributes, sizes))
        )
        values.update(zip(node.outputs, results, strict=False))
        sizes.update({symbol: values[value].shape[axis] for symbol, value, axis in node.finds})

    def _measure(
        self,
        node: Node,
        statistics: Statistics,
        pruned: Mapping[Value, Tensor],
        dense: Mapping[Value, Tensor],
        sizes: Mapping[str, int],
        real: NDArray[np.bool_] | None,
    ) -> None:
        source, is_convolution = node.inputs[0], node.op.name == "conv2d"
        chosen = None if real is None or is_convolution else self._real_rows(source, real, sizes)

        def rows(x: Tensor) -> NDArray[Any]:
            if is_convolution:
                geometry = {name: node.attributes[name] for name in ("stride", "dilation", "padding")}
                x = _UNFOLD(x, window=node.inputs[1].spec.shape[2:], fill=0, **resolve(geometry, sizes))
            every = statistics.matrices.rows(x.numpy())
            return every if chosen is None else every[:, chosen]

        seen, wanted = self._read(source, pruned), self._read(source, dense)
        if not seen.size:
            return
        lacking = None
        if source in self._differing and seen.shape == wanted.shape:
            lacking = rows(wanted - seen) @ statistics.weight
        residual = self._residuals.get(node)
        if residual in self._differing and residual in pruned:  # the sum is what later layers see
            shape = resolve(node.outputs[0].spec.shape, sizes)
            if pruned[residual].size == dense[residual].size == np.prod(shape):
                drifted = statistics.matrices.results(
                    (dense[residual] - pruned[residual]).numpy().reshape(shape)
                )
                drifted = drifted if chosen is None else drifted[:, chosen]
                lacking = drifted if lacking is None else lacking + drifted
        statistics.add(rows(seen), lacking)

    def _real_rows(
        self, value: Value, real: NDArray[np.bool_], sizes: Mapping[str, int]
    ) -> NDArray[np.bool_] | None:
        shapes = earlier_shapes(value, self._makers)
        assert self._mask is not None
        samples, *_, positions = self._graph.program.var(self._mask.name).spec.shape
        nearest = next((shape[:2] for shape in shapes if len(shape) > 2), None)
        flipped = samples != positions and nearest == (positions, samples)
        count = int(np.prod(resolve(shapes[0][:-1], sizes)))
        leading = [
            whole[:rank]
            for whole in (resolve(shape, sizes) for shape in shapes)
            for rank in range(2, len(whole))
            if np.prod(whole[:rank]) == count
        ]
        return real_rows(real, leading, flipped)
