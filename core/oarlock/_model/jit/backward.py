"""The backward pass of a traced function, as a second plan that the eager engine calls as a gradient rule."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from oarlock._kernel.autograd.engine import Walk
from oarlock._kernel.autograd.events import has_reduce_hooks
from oarlock._kernel.autograd.row_sparse import from_parts, parts_of
from oarlock._kernel.base.state import thread
from oarlock._kernel.executor.executor import Executor, PreparedProgram
from oarlock._kernel.executor.passes import renamed
from oarlock._kernel.ir.graph import GradientContext, attach_gradient_node
from oarlock._kernel.ir.op import Op
from oarlock._kernel.ir.primitives import FULL
from oarlock._kernel.ir.program import Node, Program, Value
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.ir.traces import NeedsPython

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence


class _NotingWalk(Walk):
    """Notes how long the program is when each leaf's gradient is complete."""

    fires_early = hooks_all = True

    def __init__(self) -> None:
        super().__init__(retain_graph=True, create_graph=False)
        self.complete_at: dict[int, int] = {}

    def hand_over(self, keys: Sequence[int]) -> None:
        assert self.program is not None
        for key in keys:
            del self.hooked[key]
            self.complete_at[key] = len(self.program._nodes)


class _Stage(NamedTuple):
    """Consecutive nodes of the backward pass, and the targets whose gradients they complete."""

    nodes: slice
    targets: Sequence[int]


class _StagePlan(NamedTuple):
    plan: PreparedProgram
    feeds: list[str]
    reached: list[bool]  # for each of the stage's targets
    passed: list[str]  # the results that later stages read, which the plan gives after the gradients
    variables: set[str]


class _Passed(Tensor):
    """What one stage gives the next, in the place of a gradient."""

    feed: dict[str, Tensor]
    plans: Sequence[_StagePlan]


class TracedBackward:
    """Made while the function's program is still being recorded, which it leaves without the new nodes.

    Where leaves have reduce hooks, it runs in stages. Each is an op to the eager engine, which fires the
    hooks between them.

    Attributes:
        saved: The results that the forward plan must keep for it.
    """

    def __init__(self, program: Program, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        count = len(program._nodes)
        self._differentiable = [index for index, output in enumerate(outputs) if not output.stop_gradient]
        self._seeds = [
            program._declare(
                Value(program._unused_name("output@GRAD"), outputs[index].spec, "feed", "backward")
            )
            for index in self._differentiable
        ]
        self._used_inside = _used_by_others([outputs[index] for index in self._differentiable])
        roots = zip(self._differentiable, self._seeds, strict=True)
        with _NotingWalk() as walk:
            walk.run([(outputs[index], program._new_tensor(seed)) for index, seed in roots])
            positions = {id(tensor): index for index, tensor in enumerate(inputs)}
            # Each target is an argument's position, or an eager leaf. The eager engine fires its hooks.
            self._targets: list[int | Tensor] = []
            gradients, ends = [], []
            for key, (leaf, grad) in walk.leaves.items():
                if key in positions or leaf._storage.value is None:
                    self._targets.append(positions.get(key, leaf))
                    gradients.append(parts_of(grad))
                    ends.append(None if key in positions else walk.complete_at.get(key))
        if program._leaves:
            raise NeedsPython("a gradient rule in it runs a backward() of its own")
        self._executor = Executor()  # on the forward pass's device
        self._leaves = [one for one in self._targets if not isinstance(one, int)]
        fetches = [list(map(program._value_of, parts)) for parts in gradients]
        cuts = sorted({end for end in ends if end is not None})
        self._whole = [_Stage(slice(None), range(len(ends)))]
        self._staged = [
            _Stage(
                slice(start - count, stop and stop - count),
                [at for at, end in enumerate(ends) if end == stop],
            )
            for start, stop in zip([count, *cuts], [*cuts, None], strict=True)
        ]

        own = program.clone()
        forward, nodes = program._nodes[:count], program._nodes[count:]
        del program._nodes[count:]
        for seed in self._seeds:
            del program._values[seed.name]
        used = {value for node in nodes for value in node.inputs}
        used.update(value for node in forward for _, value, _ in node.dynamic_dims)  # which carry their sizes
        self.saved = [value for node in forward for value in node.outputs if value in used]
        fed = {value: attrs.evolve(value, kind="feed") for value in self.saved}
        own._values.update({value.name: value for value in fed.values()})
        own._nodes, own._leaves = [renamed(node, fed) for node in nodes], ()
        self._variables = {value.name: storage for storage, value in own._captured.items() if value in used}
        self._program, self._fetches = own, [[fed.get(one, one) for one in parts] for parts in fetches]
        sized = {value for node in forward for _, value, _ in node.dynamic_dims}
        self._carry_sizes = {
            one.name for one in program._values.values() if one.kind == "feed" or one in sized
        }
        self._plans: dict[tuple[frozenset[int], int], list[_StagePlan]] = {}

    def attach(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], feed: Mapping[str, Tensor]) -> None:
        """Make one call's `outputs` lead back to its arguments and leaves. `feed` has those and `saved`."""
        targets = [inputs[one] if isinstance(one, int) else one for one in self._targets]
        stages = self._staged if has_reduce_hooks(self._leaves) else self._whole
        shared = {
            "owner": self,
            "stages": stages,
            "feed": {name: tensor._snapshot() for name, tensor in feed.items()},
            "versions": [storage.version for storage in self._variables.values()],
        }
        results = [outputs[index] for index in self._differentiable]
        following: list[Tensor] = []
        for index in reversed(range(len(stages))):
            own = [Tensor._wrap(results[0]._storage)] if index else results
            reached = [*map(targets.__getitem__, stages[index].targets), *following]
            attach_gradient_node(_CALL, shared | {"index": index}, reached, own)
            following = own

    def run(self, context: GradientContext, grads: Sequence[Tensor]) -> list[Tensor | None]:
        stages, index = context.attributes["stages"], context.attributes["index"]
        if isinstance(given := grads[0], _Passed):
            feed, plans = given.feed, given.plans
        else:
            feed, plans = self._begin(context, grads)
        plan, feeds, reached, passed, variables = plans[index]
        for (name, storage), version in zip(
            self._variables.items(), context.attributes["versions"], strict=True
        ):
            if storage.version != version and (name in variables or not index):
                raise RuntimeError(
                    f"the gradient of a to_static function needs {name}, which has been edited in place "
                    "since; edit it after backward()"
                )
        parts = iter(plan({name: feed[name] for name in feeds}, return_numpy=False))
        answer = [
            from_parts(list(itertools.islice(parts, len(self._fetches[at]))), spec.shape)
            if is_reached
            else None
            for at, spec, is_reached in zip(stages[index].targets, context.input_specs, reached, strict=False)
        ]
        if index + 1 == len(stages):
            return answer
        onward = _Passed._wrap(given._storage)
        feed.update(zip(passed, parts, strict=True))
        needed = {name for later in plans[index + 1 :] for name in later.feeds}
        onward.feed, onward.plans = {name: one for name, one in feed.items() if name in needed}, plans
        return [*answer, onward]

    def _begin(
        self, context: GradientContext, grads: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], Sequence[_StagePlan]]:
        if thread.grad_enabled:
            raise RuntimeError("create_graph cannot pass through to_static; call grad inside the function")
        if any(hooks and index in self._used_inside for index, hooks in (context._hooks or {}).items()):
            raise RuntimeError(
                "a hook or retain_grads() on this result of a to_static function would miss its uses inside; "
                "register a hook inside the function"
            )
        stages = context.attributes["stages"]
        if (key := (context._unused, len(stages))) not in self._plans:
            self._plans[key] = self._prepare(context._unused, stages)
        seeds = {seed.name: grad for seed, grad in zip(self._seeds, grads, strict=True)}
        return context.attributes["feed"] | seeds, self._plans[key]

    def _prepare(self, unused: frozenset[int], stages: Sequence[_Stage]) -> list[_StagePlan]:
        """Plans without what only the `unused` outputs' gradients pass."""
        dead = {self._seeds[index] for index in unused}
        live = set(self._seeds) - dead
        runs: list[list[Node]] = []
        for stage in stages:
            runs.append([])
            for node in self._program._nodes[stage.nodes]:
                if not live.isdisjoint(node.inputs):
                    live.update(node.outputs)
                elif not dead.isdisjoint(node.inputs):
                    dead.update(node.outputs)
                    runs[-1] += [_zeros(value, node) for value in node.outputs]
                    continue
                runs[-1].append(node)
        plans: list[_StagePlan] = []
        needed: set[Value] = set()
        for index, (stage, nodes) in reversed(list(enumerate(zip(stages, runs, strict=True)))):
            reached = [self._fetches[at][-1] not in dead for at in stage.targets]
            results = [one for at in itertools.compress(stage.targets, reached) for one in self._fetches[at]]
            passed = [value for node in nodes for value in node.outputs if value in needed]
            read = {*results, *(value for node in nodes for value in node.inputs)}
            read.update(one for run in runs[:index] for node in run for _, one, _ in node.dynamic_dims)
            needed |= read
            earlier = {value for run in runs[:index] for node in run for value in node.outputs}
            fed = {value: attrs.evolve(value, kind="feed") for value in read & earlier}
            program = self._program.clone()
            program._values.update({value.name: value for value in fed.values()})
            program._nodes = [renamed(node, fed) for node in nodes]
            names = {value.name for value in read}
            feeds = [
                name
                for name, value in program._values.items()
                if value.kind == "feed" and (name in names or name in self._carry_sizes)
            ]
            plan = self._executor.prepare(program, feeds, [value.name for value in results + passed])
            plans.append(_StagePlan(plan, feeds, reached, [value.name for value in passed], names))
        return plans[::-1]


def _used_by_others(outputs: Sequence[Tensor]) -> set[int]:
    """The positions of those outputs that gradients also reach from other outputs."""
    stack = [output._origin for output in outputs if output._origin]
    edges: set[tuple[GradientContext, int]] = set()
    while stack:
        found = {edge for edge in stack.pop()[0]._edges if isinstance(edge, tuple)} - edges
        edges |= found
        stack += found
    return {index for index, output in enumerate(outputs) if output._origin in edges}


def _zeros(value: Value, node: Node) -> Node:
    attributes = {"shape": value.spec.shape, "dtype": value.spec.dtype, "value": 0}
    return Node(FULL, (), (value,), attributes, node.role, node.origin)


def _gradient(context: GradientContext, *grads: Tensor) -> Any:
    return context.attributes["owner"].run(context, grads)


_CALL = Op("to_static", list, _gradient, saves="nothing")


def attach_spent_graph(outputs: Sequence[Tensor]) -> None:
    """For a function that ran `backward()` itself: a second one is an error, as it is in eager mode."""
    attach_gradient_node(_CALL, {}, [], outputs)
    for output in outputs:
        if output._origin is not None:
            output._origin[0]._release()
