"""A segment with masked variables. Each run takes those in tiles whose masks and values allow it."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import attrs

from oarlock.extension.devices import Storage
from oarlock.extension.plugins import LRU
from oarlock_native._codegen.executable import ExecutableMemoryError
from oarlock_native._masked.finding import find_masked
from oarlock_native._masked.holding import Held, tilings_of
from oarlock_native._masked.rewriting import NeedsPrunedValues, Rewriter, Tiled

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from oarlock.extension.devices import PlanLine, Segment
    from oarlock.extension.programs import Value
    from oarlock_hookspecs import CompiledSegment, SegmentRunner
    from oarlock_native._gemm.tiling import Tiling
    from oarlock_native._masked.finding import Masked

    State = Mapping[Value, Storage]
    Compile = Callable[[Segment], CompiledSegment]

_VERSION = operator.attrgetter("version")


def with_masked_variables(segment: Segment, compile: Compile) -> CompiledSegment:
    masked = find_masked(segment)
    return _MaskedSegment(segment, masked, compile) if masked else compile(segment)


class _Variant:
    """The segment for one choice of tilings. The cells of its twins stay, so that it is lowered only once."""

    def __init__(self, segment: Segment, chosen: Sequence[Tiled], compile: Compile) -> None:
        twins: dict[Value, Value] = {}
        if chosen:
            rewriter = Rewriter(segment, chosen)
            twins = rewriter.twins
            updated = {twins[variable] for one in chosen for variable in one.masked.variables}
            segment = attrs.evolve(segment, nodes=tuple(rewriter.nodes), mutable=segment.mutable | updated)
        self.cells = {value: Storage(twin.spec, None, "cpu") for value, twin in twins.items()}
        self._state = {twins[value]: cell for value, cell in self.cells.items()}
        for one in chosen:
            self.cells[one.masked.mask].array = one.tiling.kept
        self.compiled = compile(segment)
        self._last: tuple[State | None, State] = None, {}

    def completed(self, state: State) -> State:
        """`state` with the twins."""
        if self._last[0] is not state:
            self._last = state, {**state, **self._state} if self._state else state
        return self._last[1]

    def describe(self, state: State) -> list[PlanLine]:
        return list(self.compiled.describe({**state, **self._state}))


@attrs.define(eq=False)
class _Choice:
    """What runs on `state`. It holds for as long as nothing else edits one of `watched`.

    Attributes:
        held: Each variable that is in tiles, with its twin's cell.
        watched: The masks, the variables that their next update may bring into tiles, and last those held.
    """

    state: State
    variant: _Variant
    held: list[tuple[Storage, Held, Storage]]
    watched: list[Storage]
    versions: list[int]


class _MaskedSegment:
    def __init__(self, segment: Segment, masked: list[Masked], compile: Compile) -> None:
        self._segment, self._masked, self._compile = segment, masked, compile
        self._variants: LRU[tuple[Tiling, ...], _Variant] = LRU(2)
        self._last: _Choice | None = None
        self._profiled: _Variant | None = None

    def _choose(self, state: State) -> _Choice:
        chosen, held, watched = [], dict["Value", Held](), []
        for masked in self._masked:
            try:
                mask, storages = state[masked.mask], [state[one] for one in masked.variables]
            except KeyError:  # a plan can be printed before its startup program has run
                continue
            pattern = next((one.pattern for one in storages if one.pattern), None)
            watched.append(mask)
            if tilings := tilings_of(mask, pattern, masked.orders):
                try:
                    own = [found for one in storages if (found := Held.of(one, tilings[0]))]
                except ExecutableMemoryError:  # the compiled segment warns of that, and runs on NumPy
                    continue
                if len(own) == len(storages):
                    chosen.append(Tiled(masked, *tilings))
                    held.update(zip(masked.variables, own, strict=True))
                else:
                    watched += storages
        key = tuple(one.tiling for one in chosen)
        if (variant := self._variants.get(key)) is None:
            try:
                variant = self._variants[key] = _Variant(self._segment, chosen, self._compile)
            except NeedsPrunedValues as error:
                self._masked = [one for one in self._masked if one is not error.masked]
                return self._choose(state)
        watched += [state[variable] for variable in held]
        cells = [(state[variable], one, variant.cells[variable]) for variable, one in held.items()]
        return _Choice(state, variant, cells, watched, [one.version for one in watched])

    def describe(self, state: State) -> list[PlanLine]:
        variant, self._profiled = self._profiled, None  # a profiler asks after the run, which has masked all
        return (variant or self._choose(state).variant).describe(state)

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Any]) -> SegmentRunner:
        masked = [one for one in self._masked if not any(constants.get(zero, 1) for zero in one.zeros)]
        if len(masked) < len(self._masked):
            self._masked, self._last = masked, None
        bound = functools.lru_cache(1)(lambda variant: variant.compiled.bind(sizes, constants))
        run = functools.partial(self._run, bound)
        vars(run)["in_steps"] = functools.partial(run)
        return run

    def _run(
        self,
        bound: Callable[[_Variant], Any],
        inputs: Sequence[Any],
        state: State,
        after_step: Callable[[], None] | None = None,
    ) -> Any:
        choice = self._last
        if choice is None or choice.state is not state or choice.versions != [*map(_VERSION, choice.watched)]:
            choice = self._last = self._choose(state)
        variant = choice.variant
        self._profiled = variant if after_step else None
        for variable, held, cell in choice.held:
            cell.array, cell.exclusive = held.tiles, True
            held.before_run(variable)
        try:
            return bound(variant)(inputs, variant.completed(state), after_step)
        finally:
            for variable, held, cell in choice.held:
                held.after_run(variable, cell.array)
            if count := len(choice.held):
                choice.versions[-count:] = map(_VERSION, choice.watched[-count:])
