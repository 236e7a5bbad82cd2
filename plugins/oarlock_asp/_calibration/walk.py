"""Layer-by-layer calibration: all batches run up to the next weight, which is pruned before they go on.

Between stages the live activations wait in a `Spool`. Two streams can run: the model as pruned so far, and
the dense model, which only holds the values in which it differs. A view of a weight, such as its cast, is in
neither: it is computed when it is read, from the weight as it is then.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap, Counter
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import find_op
from oarlock.extension.programs import resolve
from oarlock.extension.recurrent import multiplied_states
from oarlock_asp._calibration.batches import bound_sizes
from oarlock_asp._calibration.dataflow import earlier_shapes, needed_for, residuals
from oarlock_asp._calibration.padding import MaskInput, real_rows
from oarlock_asp._calibration.spool import Spool
from oarlock_asp._calibration.statistics import Matrices, Statistics, Survey
from oarlock_asp._graph import Graph, passes_through
from oarlock_asp._uses import RecurrentUse, Use, uses_in
from oarlock_asp._views import Views

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock.extension.programs import Node, Value

_UNFOLD = find_op("unfold")
_REAL = "real positions"


class Walk:
    """
    Attributes:
        uncorrected: The weights that need no `drift`.
        surveys: For the weights whose statistics are to have one.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Collection[Tensor],
        m: int,
        batches: Spool,
        mask: MaskInput | None,
        follows_dense: bool,
    ) -> None:
        self._graph, self._m, self._batches = graph, m, batches
        self._mask, self._follows_dense = mask, follows_dense
        self.uncorrected: Collection[Tensor] = ()
        self.surveys: dict[Tensor, Survey] = {}
        self._views = Views(graph.program, graph.nodes)
        self._uses = [
            use for use in uses_in(graph.nodes, self._views) if graph.tensor(use.view.variable) in weights
        ]
        products = {use.node for use in self._uses}
        whole = {use.node for use in self._uses if not (use.view.passes("concat") or use.is_transposed)}
        self._recurrent = {use for use in self._uses if isinstance(use, RecurrentUse)}
        whole -= {use.node for use in self._recurrent}
        self._residuals = residuals(whole, graph.nodes) if follows_dense else {}
        variables = {use.view.variable for use in self._uses}
        self._derived = {
            value
            for node in graph.nodes
            if any(view.variable in variables for one in node.outputs for view in self._views.of(one))
            for value in node.outputs
        }
        self._nodes = needed_for(products, self._residuals.values(), graph.nodes)
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        self._sizes = [bound_sizes(graph.program, layout) for layout in batches.layouts]
        self._feeds = {v.name: v for node in self._nodes for v in node.inputs if v.kind == "feed"}
        if missing := [name for name in self._feeds if name not in batches.layouts[0]]:
            raise ValueError(f"the calibration batches lack the inputs {missing}, so nothing was changed")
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

    def inputs(self) -> Iterator[dict[str, NDArray[Any]]]:
        """The batches, without what reaches no weight, such as a Program's labels."""
        names = {*self._feeds, *(self._mask[:1] if self._mask else ())}
        for batch in self._batches:
            yield {name: array for name, array in batch.items() if name in names or not self._feeds}

    def run(self, prune: Callable[[Tensor, Sequence[Statistics]], NDArray[Any]]) -> None:
        """Call `prune(weight, statistics)` for the new values of each weight that the graph multiplies by.

        There is one `Statistics` for each layout in which the weight is read.
        """
        waiting, uses_left = list(self._uses), Counter(use.view.variable for use in self._uses)
        statistics: dict[Value, list[Statistics]] = {}
        ready, start = set(self._feeds.values()), 0
        with contextlib.ExitStack() as spools:
            spool = self._batches
            while waiting:
                stop = self._nodes.index(waiting[0].node, start)
                stage = [node for node in self._nodes[start:stop] if self._derived.isdisjoint(node.outputs)]
                ready.update(value for node in stage for value in node.outputs)
                early = {use for use in waiting if use.source in ready} - self._recurrent
                due = [use for use in waiting if use in early or use.node is waiting[0].node]
                waiting = [use for use in waiting if use not in due]
                later = self._nodes[stop:] if waiting else []
                wanted = {value for node in later for value in self._operands(node)}
                live = ready & wanted.union(self._residuals.get(use.node) for use in waiting)
                following = spools.enter_context(contextlib.closing(Spool()))
                measured = {use: statistics.setdefault(use.view.variable, []) for use in due}
                self._run_stage(stage, measured, live, spool, following)
                if spool is not self._batches:
                    spool.close()
                spool, start = following, stop
                self._pruned = {variable: one for variable, one in self._pruned.items() if variable in wanted}
                for variable in (use.view.variable for use in due):
                    uses_left[variable] -= 1
                    if not uses_left[variable]:
                        for part in (parts := statistics.pop(variable)):
                            part.flush()
                        self._pruned[variable] = oarlock.to_tensor(prune(self._graph.tensor(variable), parts))

    def _operands(self, node: Node) -> Iterator[Value]:
        """Its inputs, with what they are computed from in place of those that are computed when read."""
        for value in node.inputs:
            yield from self._operands(self._makers[value]) if value in self._derived else [value]

    def _differs(self, value: Value) -> bool:
        """Between the two streams."""
        if value in self._derived:
            return any(map(self._differs, self._makers[value].inputs))
        return self._follows_dense and (value in self._differing or value in self._pruned)

    def _run_stage(
        self,
        stage: Sequence[Node],
        measured: Mapping[Use, list[Statistics]],
        live: set[Value],
        source: Spool,
        sink: Spool,
    ) -> None:
        for node in stage:
            if any(map(self._differs, node.inputs)):
                self._differing.update(node.outputs)
        last_reader = {value: node for node in stage for value in self._operands(node)}
        kept = {
            *live,
            *(value for use in measured for value in self._operands(use.node)),
            *(self._residuals.get(use.node) for use in measured),
        }
        statistics: dict[Use, Statistics] = {}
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
                pruned.update(self._results(node, pruned, sizes))
                if not self._differing.isdisjoint(node.outputs):
                    dense.update(self._results(node, dense, dict(sizes)))
                for value in self._operands(node):
                    for stream in streams if last_reader[value] is node and value not in kept else ():
                        stream.pop(value, None)
            for use, parts in measured.items():
                if use not in statistics:
                    statistics[use] = self._statistics_for(use, parts, pruned, sizes)
                self._measure(use, statistics[use], pruned, dense, sizes, real.get(_REAL))
            outgoing = {
                (value, bool(is_dense)): stream[value].numpy()
                for is_dense, stream in enumerate(streams)
                for value in live
                if value in stream
            }
            sink.append(outgoing | real)

    def _read(self, value: Value, values: Mapping[Value, Tensor], sizes: dict[str, int]) -> Tensor:
        if value in self._derived:
            return self._results(self._makers[value], values, sizes)[value]
        return values[value] if value in values else self._graph.tensor(value)

    def _results(
        self, node: Node, values: Mapping[Value, Tensor], sizes: dict[str, int]
    ) -> dict[Value, Tensor]:
        inputs = [self._read(value, values, sizes) for value in node.inputs]
        tensors = (
            inputs if passes_through(node) else node.op.apply(*inputs, **resolve(node.attributes, sizes))
        )
        results = dict(zip(node.outputs, tensors, strict=False))
        sizes.update({symbol: results[value].shape[axis] for symbol, value, axis in node.dynamic_dims})
        return results

    def _statistics_for(
        self, use: Use, parts: list[Statistics], values: Mapping[Value, Tensor], sizes: dict[str, int]
    ) -> Statistics:
        """Those of an earlier use with the same layout, or else new ones, which join `parts`."""
        gains = use.view.gains(lambda factor: self._read(factor, values, sizes).numpy())
        matrices = Matrices(use.positions(), None if gains is None else use.arranged(gains), self._m)
        found = next((part for part in parts if part.matrices.same_as(matrices)), None)
        if found is None:
            weight = self._graph.tensor(use.view.variable)
            parts.append(found := Statistics(matrices, weight.numpy(), self.surveys.pop(weight, None)))
        found.is_from_samples |= self._views.variables_behind(use.source) is None
        return found

    def _measure(
        self,
        use: Use,
        statistics: Statistics,
        pruned: Mapping[Value, Tensor],
        dense: Mapping[Value, Tensor],
        sizes: dict[str, int],
        real: NDArray[np.bool_] | None,
    ) -> None:
        node, seen = use.node, self._read(use.source, pruned, sizes)
        if use in self._recurrent:
            seen = multiplied_states(node, [self._read(one, pruned, sizes) for one in node.inputs], use.side)
        if not seen.size:
            return

        def rows(x: Tensor) -> NDArray[Any]:
            if use.is_convolution and not use.is_transposed:
                geometry = {name: node.attributes[name] for name in ("stride", "dilation", "padding")}
                x = _UNFOLD(x, window=node.inputs[1].spec.shape[2:], fill=0, **resolve(geometry, sizes))
            return use.rows(x.numpy())

        every = rows(seen)
        found = None if real is None else self._real_rows(use, every.shape[1:-2], real, sizes)
        chosen = slice(None) if found is None else found
        if use in self._recurrent or self._graph.tensor(use.view.variable) in self.uncorrected:
            statistics.add(statistics.matrices.rows(every)[:, chosen], None)
            return
        deviation: NDArray[Any] | None = None
        if self._differs(use.source) and (wanted := self._read(use.source, dense, sizes)).shape == seen.shape:
            deviation = statistics.matrices.rows(rows(wanted - seen))[:, chosen] @ statistics.weight
        residual = self._residuals.get(node)
        if residual in self._differing and residual in pruned:  # the sum is what later layers see
            shape = resolve(node.outputs[0].spec.shape, sizes)
            if pruned[residual].size == dense[residual].size == np.prod(shape):
                results = use.results((dense[residual] - pruned[residual]).numpy().reshape(shape))
                drifted = results.reshape(len(results), -1, results.shape[-1])[:, chosen].astype(np.float32)
                if (parts := statistics.matrices.parts) > 1:  # each makes up for its share
                    drifted = np.repeat(drifted / parts, parts, axis=0)
                deviation = drifted if deviation is None else deviation + drifted
        statistics.add(statistics.matrices.rows(every)[:, chosen], deviation)

    def _real_rows(
        self, use: Use, own: tuple[int, ...], real: NDArray[np.bool_], sizes: Mapping[str, int]
    ) -> NDArray[np.bool_] | None:
        """Which of the rows that `use` reads are no padding. `own` is the shape of their leading axes."""
        if use.is_convolution:  # only a 1-D one has a row for each position
            return real.ravel() if own == real.shape and use.node.outputs[0].spec.shape[2] == 1 else None
        if use.shape[0] > 1:
            return real_rows(real, [own], positions_first=False)
        shapes = earlier_shapes(use.source, self._makers, use.reads_columns)
        assert self._mask is not None
        samples, *_, positions = self._graph.program.var(self._mask.name).spec.shape
        nearest = next((shape[:2] for shape in shapes if len(shape) > 2), None)
        positions_first = samples != positions and nearest == (positions, samples)
        count = int(np.prod(own))
        leading = [
            whole[:rank]
            for whole in (resolve(shape, sizes) for shape in shapes)
            for rank in range(2, len(whole))
            if np.prod(whole[:rank]) == count
        ]
        return real_rows(real, leading, positions_first)
