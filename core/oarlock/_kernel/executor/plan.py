"""Plan: a program prepared for given feeds and fetches."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock._kernel.base.dims import Dim, Sizes
from oarlock._kernel.base.lru import LRU
from oarlock._kernel.base.shapes import Shape, Spec, resolve
from oarlock._kernel.base.state import process, run_deferred_ops
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.executor import passes
from oarlock._kernel.executor.broadcasts import without_stretching
from oarlock._kernel.executor.callbacks import CallbackSegment, hooks_running
from oarlock._kernel.executor.constants import Constants
from oarlock._kernel.executor.feeds import (
    as_feed,
    bind_sizes,
    check_requirements,
    distinct_requirements,
    fed_values,
    missing_feed,
)
from oarlock._kernel.executor.fusion import group_nodes
from oarlock._kernel.executor.liveness import lifetimes
from oarlock._kernel.executor.plugin_passes import run_plugin_passes
from oarlock._kernel.executor.segment import InterpretedSegment, PlanLine, Segment
from oarlock._kernel.executor.variables import Variables
from oarlock._kernel.ir.tensor import Tensor

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence

    from oarlock._kernel.ir.program import Node, Program, Value
    from oarlock._kernel.ir.scope import Scope
    from oarlock._kernel.plugins.backends import Device
    from oarlock_hookspecs import Array, CompiledSegment, SegmentRunner


class _Step(NamedTuple):
    segment: Segment
    compiled: CompiledSegment
    constants: list[tuple[Value, Value]]  # those that it reads, each with its canonical one
    dims: tuple[Dim, ...]  # the free sizes of its results
    finished: list[Value]  # results that nothing needs after this step


class _Binding(NamedTuple):
    """What follows from one set of feed shapes, up to the next op whose size depends on the data."""

    sizes: Sizes
    sources: dict[str, str]
    constants: dict[Value, Array]
    runners: list[tuple[SegmentRunner, tuple[Value, ...], tuple[Value, ...], list[Value], CompiledSegment]]
    dynamic_dims: tuple[tuple[str, Value, int], ...]  # the sizes to read off before going on
    next_step: int
    specs: list[Spec]  # of the fetches


class Plan:
    """All that can be settled before a program is fed. It never changes, and binds its scope on each run."""

    def __init__(
        self,
        program: Program,
        feed_names: Collection[str],
        fetches: Sequence[Value],
        device: Device,
        *,
        stretches: bool = False,
    ) -> None:
        request = (program, feed_names, fetches, device)
        scratch = program.clone()  # the passes record their new nodes here
        nodes, fetches = passes.drop_idle_nodes(program._nodes, fetches)
        recorded = passes.drop_unused(nodes, fetches)
        scratch, nodes = run_plugin_passes(scratch, recorded, fetches, device.backend)
        self._feeds = fed_values(program, feed_names, [*recorded, *nodes], fetches)
        self._equal: tuple[Shape, ...] = ()
        if not stretches:
            nodes, fetches, self._equal = without_stretching(nodes, fetches, self._feeds, scratch)
        # A run in which those sizes are not equal goes to a second plan, made when one first comes.
        self._request = request if self._equal else None
        self._stretching: Plan | None = None
        for rewrite in passes.LIBRARY_PASSES:
            nodes = rewrite(program, scratch, nodes, device)
        nodes = passes.expand_composites(nodes, scratch, device)
        nodes = passes.copy_before_viewing_variables(passes.drop_unused(nodes, fetches), scratch)
        self._recorded = distinct_requirements(recorded)
        self._checked_nodes = distinct_requirements([*self._recorded, *nodes])

        self._constants = Constants(nodes, device)
        nodes = [node for node in nodes if not passes.is_constant(node, self._constants.canonical)]

        self._device = device
        self._specs = list(dict.fromkeys(value.spec for value in fetches))  # a decoder has many alike
        self._kinds = [self._specs.index(value.spec) for value in fetches]
        self._fetches = list(zip(fetches, _shares_memory(fetches, nodes), strict=True))
        self._variables = Variables(scratch, nodes, fetches, device.backend.device)
        scratch._forget_tensors()
        self._steps = self._compile(nodes, fetches)
        self._hooked_leaves = program._leaves if any(map(passes.is_callback, nodes)) else None
        others = (one for one in program.all_parameters() if one._storage.value)
        self._unreached = frozenset(map(id, others)) - frozenset(map(id, program._leaves or ()))
        self._bindings: LRU[tuple[object, ...], _Binding] = LRU(64)
        # If it is one call: where its inputs are among the feeds, and the fetches among its results.
        self._direct: tuple[list[int], list[int]] | None = None
        if len(self._steps) == 1 and self._hooked_leaves is None and not nodes[0].dynamic_dims:
            only = self._steps[0].segment
            if all(value in only.outputs and not shared for value, shared in self._fetches):
                self._direct = [*map(self._feeds.index, only.inputs)], [*map(only.outputs.index, fetches)]

    def _compile(self, nodes: Sequence[Node], fetches: Sequence[Value]) -> list[_Step]:
        device = self._device

        def kind(node: Node) -> object:
            return node if passes.is_callback(node) or node.dynamic_dims else passes.is_compiled(node, device)

        measured = [value for node in nodes for _, value, _ in node.dynamic_dims]
        groups = group_nodes([list(run) for _, run in itertools.groupby(nodes, kind)], [*fetches, *measured])
        spans = lifetimes(groups)
        mutable = frozenset(node.assigned for node in nodes if node.assigned)
        steps, canonical = [], self._constants.canonical
        for index, group in enumerate(groups):
            inputs = tuple(v for v in group.inputs if v.kind != "state" and v not in canonical)
            segment = Segment(group.nodes, inputs, group.outputs, mutable, device)
            compiled: CompiledSegment
            if passes.is_callback(group.nodes[0]):
                compiled = CallbackSegment(segment)
            elif device.compiler is not None and passes.is_compiled(group.nodes[0], device):
                compiled = device.compiler.compile(segment)
            else:
                compiled = InterpretedSegment(segment)
            finished = [v for v in inputs if v in spans and spans[v].stop == index + 1 and v not in fetches]
            constants = [(value, canonical[value]) for value in group.inputs if value in canonical]
            shapes = [
                value.spec.shape for node in group.nodes if not node.dynamic_dims for value in node.outputs
            ]
            dims = tuple(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, Dim)))
            steps.append(_Step(segment, compiled, constants, dims, finished))
        return steps

    def _bind(self, key: tuple[Any, ...], sizes: Sizes, sources: dict[str, str], step: int) -> _Binding:
        check_requirements(self._checked_nodes, sizes, sources)
        constants = self._constants.evaluate(sizes)
        runners = []
        dynamic_dims: tuple[tuple[str, Value, int], ...] = ()
        while step < len(self._steps) and not dynamic_dims:
            segment, compiled, read, dims, finished = self._steps[step]
            resolve(dims, sizes)  # one that is not whole is refused before any step runs
            used = {value: constants[first] for value, first in read if first in constants}
            runners.append((compiled.bind(sizes, used), segment.inputs, segment.outputs, finished, compiled))
            dynamic_dims, step = segment.nodes[0].dynamic_dims, step + 1
        specs = [] if dynamic_dims else [Spec(resolve(shape, sizes), dtype) for shape, dtype in self._specs]
        specs = specs and [specs[kind] for kind in self._kinds]
        binding = _Binding(sizes, sources, constants, runners, dynamic_dims, step, specs)
        self._bindings[key] = binding
        return binding

    def run(self, feed: Mapping[str, object], scope: Scope, return_numpy: bool) -> list[Any]:
        backend, arrays, shapes = self._device.backend, [], []
        run_deferred_ops()
        for value in self._feeds:
            if value.name not in feed:
                raise missing_feed(value, feed)
            given = feed[value.name]
            if type(given) is np.ndarray and given.dtype is value.spec.dtype:
                array, shape = backend.from_numpy(given), given.shape
            else:
                array, shape = as_feed(value, given, backend)
            arrays.append(array)
            shapes.append(shape)
        results, specs = self.run_arrays(arrays, tuple(shapes), scope)
        if return_numpy:
            return list(map(np.asarray, map(backend.to_numpy, results)))
        return list(map(Tensor._wrap, map(Storage, specs, results, itertools.repeat(backend.device))))

    def run_arrays(
        self, given: Sequence[Array], key: tuple[Any, ...], scope: Scope
    ) -> tuple[list[Array], list[Spec]]:
        """The fetches and their specs, from the feeds in the order of their declaration, and their shapes."""
        if (binding := self._bindings.peek(key)) is None:
            sizes, sources = bind_sizes(self._feeds, key)
            if self._request and any(first != second for first, second in resolve(self._equal, sizes)):
                if self._stretching is None:
                    check_requirements(self._recorded, sizes, sources)
                    self._stretching = Plan(*self._request, stretches=True)
                return self._stretching.run_arrays(given, key, scope)
            binding = self._bind(key, sizes, sources, 0)
        state = self._variables.bind(scope)
        if self._direct is not None and process.timeline is None:
            inputs, fetches = self._direct
            made = binding.runners[0][0]([*map(given.__getitem__, inputs)], state)
            self._variables.expire_views(state)
            return [*map(made.__getitem__, fetches)], binding.specs

        arrays = dict(zip(self._feeds, given, strict=True))
        if self._hooked_leaves is None:
            binding = self._run_steps(key, binding, arrays, state)
        else:
            fed = {
                value.name: Storage(Spec(shape, value.spec.dtype), arrays[value], self._device.backend.device)
                for value, shape in zip(self._feeds, key, strict=True)
            }
            with hooks_running(scope, self._hooked_leaves, self._unreached, fed):
                binding = self._run_steps(key, binding, arrays, state)
        self._variables.expire_views(state)

        results = []
        for value, shared in self._fetches:
            if value in arrays:
                array = arrays[value]
            elif value.kind == "state":
                array = state[value].array
            else:
                array = binding.constants[self._constants.canonical[value]]
            results.append(self._device.kernels["copy"](array) if shared else array)
        return results, binding.specs

    def _run_steps(
        self,
        key: tuple[Any, ...],
        binding: _Binding,
        arrays: dict[Value, Array],
        state: Mapping[Value, Storage],
    ) -> _Binding:
        timeline = process.timeline
        while True:
            for runner, inputs, outputs, finished, compiled in binding.runners:
                given = list(map(arrays.__getitem__, inputs))
                results = (
                    runner(given, state) if timeline is None else timeline.run(compiled, runner, given, state)
                )
                for index, value in enumerate(outputs):
                    arrays[value] = results[index]
                for value in finished:
                    del arrays[value]
            if not binding.dynamic_dims:
                return binding
            found = {symbol: int(arrays[value].shape[axis]) for symbol, value, axis in binding.dynamic_dims}
            key, sizes = (*key, *found.values()), Sizes(binding.sizes | found)
            sizes.cache.update(binding.sizes.cache)
            binding = self._bindings.get(key) or self._bind(key, sizes, binding.sources, binding.next_step)

    def lines(self, scope: Scope) -> list[PlanLine]:
        """The steps and their kernels, as chosen for the weights now in `scope`."""
        state = self._variables.available(scope)
        return [line for step in self._steps for line in step.compiled.describe(state)]

    def describe(self, scope: Scope) -> str:
        lines = self.lines(scope)
        feeds = ", ".join(f"{value.name}: {value.spec}" for value in self._feeds) or "nothing"
        fetches = ", ".join(value.name for value, *_ in self._fetches) or "nothing"
        width = max((len(line.kernel) for line in lines), default=0)
        device = self._device.backend.device
        heading = f"Plan of {len(lines)} steps on {device}; feeds {feeds}; fetches {fetches}"
        rows = (f"{index:4}  {line.kernel:{width}}  {line}" for index, line in enumerate(lines))
        return "\n".join([heading, *rows])


def _shares_memory(fetches: Sequence[Value], nodes: Sequence[Node]) -> list[bool]:
    """For each fetch, whether it must be copied to be the caller's alone."""
    plain = [node for node in nodes if "view" not in node.op.traits and not passes.is_callback(node)]
    fresh = {value for node in plain for value in node.outputs}
    return [value not in fresh or value in fetches[:index] for index, value in enumerate(fetches)]
