"""Eager ops that wait until their values are needed, and then run together as one plan.

Each op is a step down a tree of the sequences seen so far, so a call that repeats an earlier one finds its
shapes and its plan by a dictionary look-up for each op. Numbers are eager tensors, and so a plan's inputs.
"""

from __future__ import annotations

import itertools
import math
import threading
import traceback
import weakref
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.shapes import Spec, element_count
from oarlock._kernel.base.state import thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir.dispatch import decompose
from oarlock._kernel.ir.graph import attach_gradient_node
from oarlock._kernel.ir.scope import real_storage
from oarlock._kernel.ir.tensor import Parameter, Tensor
from oarlock._kernel.plugins.backends import BUILT_IN
from oarlock._model.jit.bytecode import names_in
from oarlock._model.jit.deferred_backward import run_backward
from oarlock._model.jit.steps import BatchPlan, Request, Step, run_one_by_one
from oarlock._ops.loaded_storage import OffloadedStorage

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from oarlock._kernel.executor.eager_plans import Function
    from oarlock._kernel.ir.op import Op
    from oarlock._model.jit.rerun import Deferral
    from oarlock_hookspecs import Array

_FEWEST_OPS = 4  # calling a plan costs about as much as these
_MOST_OPS = 1 << 14
_MOST_FED_BYTES = 1 << 28  # inputs stay alive until their ops have run
_AT_ONCE = frozenset({"random", "data_sized"})


def _may_be_caught() -> bool:
    """Whether code between here and the `to_static` call catches exceptions."""
    for frame, _ in traceback.walk_stack(None):
        module = str(frame.f_globals.get("__name__"))
        if module == "oarlock._model.jit.rerun":
            break
        code = frame.f_code
        if not module.startswith("oarlock") and (names_in(code).catches or "suppress" in code.co_names):
            return True
    return False


class _Pending(Storage):
    """The result of an op that has not run. Asking for its array runs the batch."""

    failure: BaseException | None = None

    def __init__(self, spec: Spec, batch: Batch, slot: int) -> None:
        self.spec, self.device, self.batch, self.slot = spec, batch.device, batch, slot

    def __getattr__(self, name: str) -> Array:
        if name != "array":
            raise AttributeError(name)
        if (batch := self.batch) is not None:
            batch.run()
        if self.failure is not None:
            raise RuntimeError("this tensor has no values, since an op before it failed") from self.failure
        return vars(self)["array"]


class Batch:
    """The ops that one thread has deferred. Whatever edits a tensor in place calls `run` first."""

    backward = run_backward
    small = 1 << 15  # elements; deferring an op on so few costs more than a plan saves
    is_active = False  # until the first larger op, all are computed at once

    def __init__(self, deferral: Deferral, root: Step, device: str, plans_run: list[BatchPlan]) -> None:
        self.device = device
        self._plans_run = plans_run
        self.interruptions = 0  # counts the times that anything but deferring has happened
        self.last = self._root = root
        self.next_run = object()
        self.inputs: dict[Storage, int] = {}
        self.changing: set[int] = set()
        self._pending: list[weakref.ref[_Pending]] = []
        self._deferral = deferral
        self.lock = threading.RLock()  # a pending tensor may have been handed to another thread

    def defer(
        self, op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any], differentiable: bool
    ) -> list[Tensor] | None:
        """The op's results, without their values; or `None` if it must be computed now."""
        if not self.is_active:
            if (
                max([element_count(real_storage(one._storage).spec.shape) for one in inputs], default=0)
                <= self.small
            ):
                return None
            self.is_active = True
        if op.name == "full" and attributes["shape"]:  # as a broadcast number, which may differ next time
            return decompose(op, inputs, attributes)
        if not inputs or BUILT_IN.get(op.name) is not op or not _AT_ONCE.isdisjoint(op.traits):
            self.interruptions += op.name not in ("full", "count")
            return None
        storages = [tensor._storage for tensor in inputs]
        with self.lock:
            if self.last.op_count >= _MOST_OPS or self.last.fed_bytes > _MOST_FED_BYTES:
                self.run()
            if not self.can_read(storages):
                return None
            slots = list(map(self.slot_of, storages, inputs))
            key = (op, *slots, *attributes.items())
            try:
                step = self.last.following.get(key)
            except TypeError:  # an attribute cannot be hashed
                self.interruptions += 1
                return None
            if step is None:
                specs = op.infer(*[storage.spec for storage in storages], **attributes)
                step = self._grow(key, [specs] if isinstance(specs, Spec) else specs)
                step.op, step.attributes, step.slots = op, attributes, slots
                step.op_count += 1
                step.at_once = any(one.spec.dtype.kind in "iu" for one in storages) and _may_be_caught()
            if step.at_once:
                self.interruptions += 1
                return None
            self.last = step
            outputs = list(map(self.result, step.specs, itertools.count(step.first_slot)))
            if differentiable:
                attach_gradient_node(op, attributes, inputs, outputs)._deferred = self.next_run, step
            return outputs

    def can_read(self, storages: Sequence[Storage]) -> bool:
        """Whether all are eager and on this device. A late array is made now, unless a plan holds it."""
        for storage in storages:
            if storage.batch is not self and (
                storage.value is not None
                or storage.device != self.device
                or (type(storage) is not OffloadedStorage and storage.array is None)
            ):
                self.interruptions += 1
                return False
        return True

    def slot_of(self, storage: Storage, tensor: object = None) -> int:
        if storage.batch is self:
            return storage.slot
        slot = self.inputs.get(storage)
        if slot is None:
            parameter = weakref.ref(storage) if isinstance(tensor, Parameter) else None
            step = self.last.following.get(parameter or storage.spec)
            if step is None:
                step = self._grow(parameter or storage.spec, [storage.spec])
                step.parameter, step.name = parameter, getattr(tensor, "_name", None)
                if parameter is None:
                    step.fed_bytes += math.prod(map(int, storage.spec.shape)) * storage.spec.dtype.itemsize
            self.last = step
            slot = self.inputs[storage] = step.first_slot
            if parameter is not None:
                if step.version not in (None, storage.version):
                    self.changing.add(slot)
                step.version = storage.version
        return slot

    def _grow(self, key: Hashable, specs: Sequence[Spec]) -> Step:
        self._deferral.step_count += 1
        step = Step(self.last, specs)
        self.last.following[key] = step
        return step

    def result(self, spec: Spec, slot: int) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._storage = storage = _Pending(spec, self, slot)
        self._pending.append(weakref.ref(storage))
        return tensor

    def run_with(self, update: Function, key: object, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Run, with `update(inputs)` in the same plan if that can be. If so, return the update's results."""
        storages = [tensor._storage for tensor in inputs]
        with self.lock:
            if self.last.op_count < _FEWEST_OPS or not self.can_read(storages):
                return None
            return self.run(update, key, tuple(map(self.slot_of, storages)))

    def run(
        self, update: Function | None = None, key: object = None, slots: tuple[int, ...] = ()
    ) -> list[Tensor] | None:
        """Compute the results that anything still refers to."""
        with self.lock:
            last, inputs = self.last, self.inputs
            if last is self._root:
                return None
            live = [storage for ref in self._pending if (storage := ref()) is not None]
            fetches = tuple(dict.fromkeys([storage.slot for storage in live]))
            request = Request(last, fetches, frozenset(self.changing), key, slots)
            self.last, self.inputs, self.changing, self._pending = self._root, {}, set(), []
            self.interruptions += 1
            self.next_run, deferring, thread.batch = object(), thread.batch, None
            try:
                planned = self._planned(request, update, inputs)
                computed = planned or run_one_by_one(last, inputs, fetches, self.device)
                results = dict(zip(fetches, computed, strict=False))
                for storage in live:
                    storage.array = results[storage.slot]._storage.share()
            except BaseException as error:
                for storage in live:
                    storage.failure = error
                raise
            finally:
                thread.batch = deferring
                for storage in live:
                    storage.batch = None
        return planned and planned[len(fetches) :]

    def _planned(
        self, request: Request, update: Function | None, inputs: dict[Storage, int]
    ) -> list[Tensor] | None:
        if request.last.op_count < _FEWEST_OPS or not request.fetches:
            return None
        plan = self._deferral.plan_for(request, update, self.device)
        if plan is None or (results := plan.run(inputs)) is None:
            return None
        self._plans_run.append(plan)
        return results
