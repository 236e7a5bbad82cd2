"""Following a segment's variables, whose arrays may be replaced or shared between two runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence

    from oarlock.extension import Storage, Value
    from oarlock_cuda._card import Card
    from oarlock_hookspecs import Array

_RUNS_TO_SETTLE = 256


@attrs.define
class _Followed:
    value: Value
    storage: Storage
    is_assigned: bool
    seen: Array = None
    packed: Array = None
    last_move: int = -1


class Variables:
    """`restless` are those that come with a new array on each run, as a scheduled learning rate does."""

    def __init__(self, card: Card, values: Sequence[Value], assigned: Collection[Value]) -> None:
        self._card, self._values, self._assigned = card, values, assigned
        self._state: Mapping[Value, Storage] | None = None
        self._followed: list[_Followed] = []
        self._written: list[Storage] = []
        self._runs = 0
        self.addresses: dict[Value, int] = {}
        self.restless: frozenset[Value] = frozenset()

    def follow(self, state: Mapping[Value, Storage]) -> None:
        if state is not self._state:
            self._state = state
            self._followed = [
                _Followed(value, state[value], value in self._assigned) for value in self._values
            ]
            self._written = [state[value] for value in self._assigned]
        self._runs += 1
        for one in self._followed:
            if one.storage.array is not one.seen or (one.is_assigned and not one.storage.exclusive):
                self._move(one)
        if self.restless and not self._runs % _RUNS_TO_SETTLE:
            recent = {one.value for one in self._followed if one.last_move > self._runs - _RUNS_TO_SETTLE}
            self.restless = self.restless if self.restless <= recent else self.restless & recent

    def _move(self, one: _Followed) -> None:
        storage, is_first = one.storage, one.seen is None
        if (
            one.is_assigned and not storage.exclusive
        ):  # someone else has this array, and must not see it change
            storage.array, storage.exclusive = storage.array.copy(order="C"), True
        one.seen, one.packed = storage.array, self._card.packed(storage.array)
        self.addresses[one.value] = one.packed.data.ptr
        if one.last_move == self._runs - 1 and one.value not in self.restless:
            self.restless |= {one.value}
        one.last_move = -1 if is_first else self._runs

    def note_written(self) -> None:
        for storage in self._written:
            storage.version += 1
