"""A segment with masked variables. Each run takes those in tiles whose masks and values allow it."""

from __future__ import annotations

import functools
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

    def completed(self, state: State, held: Mapping[Value, Held]) -> State:
        """`state` with the twins."""
        for variable, one in held.items():
            cell = self.cells[variable]
            cell.array, cell.exclusive = one.tiles, True
        if not self.cells:
            return state
        if self._last[0] is not state:
            self._last = state, {**state, **self._state}
        return self._last[1]

    def describe(self, state: State) -> list[PlanLine]:
        return list(self.compiled.describe({**state, **self._state}))


class _MaskedSegment:
    def __init__(self, segment: Segment, masked: list[Masked], compile: Compile) -> None:
        self._segment, self._masked, self._compile = segment, masked, compile
        self._variants: LRU[tuple[Tiling, ...], _Variant] = LRU(2)
        self._profiled: _Variant | None = None

    def _choose(self, state: State) -> tuple[_Variant, dict[Value, Held]]:
        chosen, held = [], dict["Value", Held]()
        for masked in self._masked:
            try:
                mask, storages = state[masked.mask], [state[one] for one in masked.variables]
            except KeyError:  # a plan can be printed before its startup program has run
                continue
            pattern = next((one.pattern for one in storages if one.pattern), None)
            if tilings := tilings_of(mask, pattern, masked.orders):
                try:
                    own = [found for one in storages if (found := Held.of(one, tilings[0]))]
                except ExecutableMemoryError:  # the compiled segment warns of that, and runs on NumPy
                    continue
                if len(own) == len(storages):
                    chosen.append(Tiled(masked, *tilings))
                    held.update(zip(masked.variables, own, strict=True))
        key = tuple(one.tiling for one in chosen)
        if (variant := self._variants.get(key)) is None:
            try:
                variant = self._variants[key] = _Variant(self._segment, chosen, self._compile)
            except NeedsPrunedValues as error:
                self._masked = [one for one in self._masked if one is not error.masked]
                return self._choose(state)
        return variant, held

    def describe(self, state: State) -> list[PlanLine]:
        variant, self._profiled = self._profiled, None  # a profiler asks after the run, which has masked all
        return (variant or self._choose(state)[0]).describe(state)

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Any]) -> SegmentRunner:
        self._masked = [one for one in self._masked if not any(constants.get(zero, 1) for zero in one.zeros)]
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
        variant, held = self._choose(state)
        runner, completed = bound(variant), variant.completed(state, held)
        self._profiled = variant if after_step else None
        for variable, one in held.items():
            one.before_run(state[variable])
        try:
            return runner(inputs, completed, after_step)
        finally:
            for variable, one in held.items():
                one.after_run(state[variable], variant.cells[variable].array)
