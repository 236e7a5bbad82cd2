"""What all optimizers share: their parameters and state, and the step."""

from __future__ import annotations

import abc
import operator
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import oarlock
from oarlock import Tensor
from oarlock.extension.devices import move_in_place, storage_of
from oarlock.extension.files import keep_with_program
from oarlock.extension.plugins import notify
from oarlock.extension.programs import eager_mode, is_symbolic, program_of
from oarlock.extension.training import (
    assign_rows,
    clear_gradients,
    create_state,
    depends_on,
    gradients_of,
    is_row_sparse,
    is_tracing,
    on_every_call,
    refuse_real_paddle,
    traceable,
    update_sources,
    updating,
)
from oarlock.optimizer import _checkpoint
from oarlock.optimizer._groups import Options, as_parameters, checked_options, read_groups
from oarlock.optimizer._planning import UpdatePlans, are_pure, plan_key, pure
from oarlock.optimizer._rate import LearningRate
from oarlock.optimizer.lr import LRScheduler
from oarlock.utils import unique_name

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from oarlock.static import Program

traceable("oarlock.optimizer", "oarlock.regularizer")

Pairs = list[tuple[Tensor, Tensor]]
_FIRST, _SECOND = operator.itemgetter(0), operator.itemgetter(1)


class Slot(NamedTuple):
    """State that an optimizer keeps for each parameter: in its shape or, if `scalar`, as one number."""

    fill_value: float = 0.0
    scalar: bool = False


class Optimizer(abc.ABC):
    """The base of all optimizers. A subclass writes `update` in oarlock's ops, and declares its `slots`.

    Args:
        learning_rate: A number or an `lr` scheduler. Prepared plans follow its changes.
        parameters: Tensors, or groups: dicts with "params" and options of their own. A group's
            "learning_rate" multiplies the optimizer's, in place of a `ParamAttr`'s. In static mode, the
            program's parameters by default.
        weight_decay: A regularizer, or a number for `L2Decay`. A parameter's own regularizer comes first.
        grad_clip: Such as `nn.ClipGradByGlobalNorm`. It acts on each group, before the weight decay.
        name: A prefix for the names of the state's variables.
        multi_precision: Keep a float32 copy of each 16-bit parameter, so that small updates are not lost.
        options: The rule's own settings, which `update` is given and a group may override.
    """

    untraced_members: tuple[str, ...] = (  # see `extension.traceable`
        *("_rate", "_state", "_recorded", "_plans", "_ungrouped_plans", "_learning_rate", "set_lr_scheduler"),
        *("_masks", "state_dict", "set_state_dict", "load_state_dict", "set_dict"),
    )

    _asks_user = False  # whether `options_for` calls a function of the user's

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        parameters: Iterable[Any] | None = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
        multi_precision: bool = False,
        **options: Any,
    ) -> None:
        self.annotations: dict[str, Any] = {}  # whatever plugins keep with this optimizer, by their names
        self._rate = LearningRate(learning_rate)
        self._prefix, self._multi_precision = f"{name}_" if name else "", multi_precision
        self._defaults = checked_options(
            {"learning_rate": None, "weight_decay": weight_decay, "grad_clip": grad_clip, **options}
        )
        self._groups = {} if parameters is None else read_groups(parameters, self._defaults)
        self._has_one_group = all(options is self._defaults for options in self._groups.values())
        self._recorded: dict[Tensor, None] = {}  # what it has updated, when it was given no parameters
        self._masks: dict[Tensor, Tensor] = {}  # of the present step
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        by_group = {id(options): UpdatePlans() for options in self._groups.values()}
        self._plans = {parameter: by_group[id(options)] for parameter, options in self._groups.items()}
        self._ungrouped_plans = UpdatePlans()
        for own in (self._defaults, *self._groups.values()):
            self.slots(own)

    # The rule

    def slots(self, options: Options) -> Mapping[str, Slot]:
        """The state that `update` needs, by name. This is also the place to refuse bad options."""
        return {}

    @abc.abstractmethod
    def update(
        self, parameter: Tensor, grad: Tensor, rate: Tensor, state: dict[str, Tensor], options: Options
    ) -> Tensor:
        """The parameter's next values. Put the next values of the slots into `state`."""

    @pure
    def options_for(self, parameter: Tensor, options: Options) -> Options:
        """The options for one parameter, from those of its group."""
        factor = _factor(parameter) if options["learning_rate"] is None else options["learning_rate"]
        decay = getattr(parameter, "regularizer", None) or options["weight_decay"]
        return {**options, "learning_rate": factor, "weight_decay": decay}

    def updates_rows_alone(self, options: Options) -> bool:
        """Whether a row-sparse gradient leaves other rows as they are. If so, `update` sees just its rows."""
        return False

    # The learning rate

    def get_lr(self) -> float:
        depends_on(lambda: self._rate.value, self._rate.scheduler or self._rate)
        return self._rate.value

    @pure
    def rate_for(self, parameter: Tensor) -> Tensor:
        """The rate of this step's update of `parameter`. As a tensor, it stays current in a plan too."""
        options = self.options_for(parameter, self._groups.get(parameter, self._defaults))
        dtype = oarlock.float32 if parameter.dtype.itemsize == 2 else parameter.dtype
        rate, factor = self._rate.tensor(dtype, parameter.place), options["learning_rate"]
        return rate if factor == 1 else rate * factor

    def set_lr(self, value: float) -> None:
        if self._rate.scheduler is not None:
            raise RuntimeError(
                "this optimizer's scheduler sets its learning rate; call the scheduler's step()"
            )
        on_every_call(lambda: self._rate.set(value), self._rate)

    def set_lr_scheduler(self, scheduler: LRScheduler) -> None:
        if not isinstance(scheduler, LRScheduler):
            refuse_real_paddle(scheduler)
            raise TypeError(
                f"expected an lr scheduler, not {type(scheduler).__name__}; for a number use set_lr"
            )
        self._rate.follow(scheduler)

    # Paddle's private names, which scripts use

    @property
    def _learning_rate(self) -> float | LRScheduler:
        return self._rate.scheduler or self.get_lr()

    @_learning_rate.setter
    def _learning_rate(self, source: float | LRScheduler) -> None:
        if isinstance(source, LRScheduler):
            self.set_lr_scheduler(source)
        else:
            self.set_lr(source)

    @property
    def _parameter_list(self) -> list[Tensor]:
        return self.parameters()

    @property
    def _grad_clip(self) -> Any:
        return self._defaults["grad_clip"]

    # Training

    def parameters(self) -> list[Tensor]:
        """What this optimizer trains."""
        if self._groups or self._recorded:
            return list(self._groups or self._recorded)
        if oarlock.in_dynamic_mode():
            raise ValueError("in eager mode an optimizer needs parameters=model.parameters()")
        return list(oarlock.static.default_main_program().all_parameters())

    def gradients(self) -> Pairs:
        """Each trainable parameter that has a gradient, with that gradient."""
        return gradients_of(self.parameters())

    def step(self) -> None:
        """Update every trainable parameter that has a gradient."""
        self.apply_gradients(self.gradients())

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Leave zeros, or `None`, in every parameter's `.grad`."""
        clear_gradients(self.parameters(), set_to_zero)

    clear_gradients = clear_grad

    def minimize(
        self,
        loss: Tensor,
        startup_program: Program | None = None,
        parameters: Iterable[Tensor | str] | None = None,
        no_grad_set: Iterable[Tensor | str] | None = None,
    ) -> tuple[None, Pairs]:
        """Add the backward pass and the update to the program of `loss`.

        In eager mode, as in Paddle, this only steps: call `loss.backward()` first.

        Returns:
            `None` where Paddle has its ops, and each updated parameter with its gradient.
        """
        pairs = self.backward(loss, startup_program, parameters, no_grad_set)
        with recording_into(loss, startup_program):
            self.apply_gradients(pairs)
        return None, pairs

    def backward(
        self,
        loss: Tensor,
        startup_program: Program | None = None,
        parameters: Iterable[Tensor | str] | None = None,
        no_grad_set: Iterable[Tensor | str] | None = None,
    ) -> Pairs:
        """The first half of `minimize`: each parameter to update, with its gradient."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"minimize takes the loss as a Tensor, not {type(loss).__name__}")
        program = program_of(loss)
        if parameters is not None:
            chosen = as_parameters(
                program.var(p) if program and isinstance(p, str) else p for p in parameters
            )
        else:
            chosen = list(program.all_parameters()) if program and not self._groups else self.parameters()
        if program is not None and not is_tracing():
            with recording_into(loss, startup_program):
                pairs = oarlock.static.append_backward(loss, chosen, no_grad_set)
        else:
            left_out = {item if isinstance(item, str) else item.name for item in no_grad_set or ()}
            if unknown := left_out - {parameter.name for parameter in chosen}:
                raise ValueError(f"no_grad_set names {sorted(unknown)}, which this optimizer does not train")
            pairs = gradients_of(one for one in chosen if not left_out or one.name not in left_out)
        if not pairs:
            remedy = "check stop_gradient along the way" if program else "call loss.backward() first"
            raise RuntimeError(f"no trainable parameter has a gradient from {loss.name}; {remedy}")
        return pairs

    def apply_gradients(self, params_grads: Sequence[tuple[Tensor, Tensor]]) -> None:
        """The second half of `minimize`: clip these gradients, and update their parameters."""
        parameters = [*map(_FIRST, params_grads)]
        if (
            parameters
            and not is_symbolic(parameters[0])
            and storage_of(parameters[0]).device != oarlock.get_device()
        ):
            with oarlock.device.device_guard(parameters[0].place):
                Optimizer.apply_gradients(self, params_grads)
            return
        if not (is_eager := oarlock.in_dynamic_mode()):
            depends_on(lambda: self._rate.scheduler)
            keep_with_program(self._rate, parameters)
        if not self._groups:
            self._recorded |= dict.fromkeys(parameters)
        groups = self._by_group(params_grads)
        pure_options = not self._asks_user and are_pure(self, "update", "rate_for", "options_for")
        masks = self._masks = {}
        with updating():
            notify("oarlock_optimizer_step_pre", optimizer=self, parameters=parameters)
            for options, pairs in groups:
                clipped = list(options["grad_clip"](pairs)) if options["grad_clip"] else pairs
                if is_eager and clipped and (pure_options or are_pure(self, "update", "rate_for")):
                    self._update_together(clipped, options, pure_options)
                else:
                    for parameter, grad in clipped:
                        self._update(parameter, grad, self.options_for(parameter, options))
            versions = {one: storage_of(one).version for one in masks} if masks and is_eager else {}
            notify("oarlock_optimizer_step", optimizer=self, parameters=parameters)
            for parameter in masks:  # a hook may have edited it; in a plan, masking twice costs nothing
                if not is_eager or storage_of(parameter).version != versions.get(parameter):
                    _apply_mask(masks[parameter], parameter)

    def mask_update(self, parameter: Tensor, mask: Tensor) -> None:
        """For `oarlock_optimizer_step_pre`: have this step leave `parameter` zero wherever `mask` is false.

        A built-in rule's moments become zero there too. Another rule may take norms, and so keeps them whole.
        """
        if mask.dtype != oarlock.bool or mask.shape != parameter.shape:
            raise ValueError(f"the mask of {parameter.name} must be bool{parameter.shape}, not {mask.spec}")
        self._masks[parameter] = mask

    def _by_group(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterable[tuple[Options, Pairs]]:
        if self._has_one_group:
            return [(self._defaults, list(pairs))] if pairs else []
        found: dict[int, tuple[Options, Pairs]] = {}
        for parameter, grad in pairs:
            options = self._groups.get(parameter, self._defaults)
            found.setdefault(id(options), (options, []))[1].append((parameter, grad))
        return found.values()

    def _update_together(self, pairs: Pairs, group: Options, pure_options: bool) -> None:
        """Those eager updates that are known to be pure run as one compiled plan."""
        plans = self._plans.get(pairs[0][0], self._ungrouped_plans)
        sources = update_sources(pairs) if pure_options else None
        sources = sources and [*sources, *group.values()]  # all that `options_for` and `plan_key` then read
        last_sources, key, waiting = plans.last
        if sources is not None and sources == last_sources:
            grads = [*map(_SECOND, pairs)]
        else:
            keys, waiting, grads = [], [], []
            for parameter, grad in pairs:
                options = self.options_for(parameter, group)
                if own_key := plan_key(parameter, grad, options):
                    keys.append(own_key)
                    waiting.append((parameter, options))
                    grads.append(grad)
                else:
                    self._update(parameter, grad, options)
            key = tuple(keys)
            plans.last = sources if len(waiting) == len(pairs) else None, key, waiting

        def update_all(grads: Sequence[Tensor]) -> list[Tensor]:
            for (parameter, options), grad in zip(waiting, grads, strict=True):
                self._update(parameter, grad, options)
            return []

        if self._masks:
            key = key, *[storage_of(one) for pair in self._masks.items() for one in pair]
        if plans.run(key, update_all, grads) is None:
            update_all(grads)

    def _update(self, parameter: Tensor, grad: Tensor, options: Options) -> None:
        variables = {"": parameter, **self._slots_of(parameter)}
        rows = None
        if is_row_sparse(grad) and options["weight_decay"] is None and self.updates_rows_alone(options):
            # Every mention of a row gets the row's total, so that all of them write the same.
            rows, grad = grad.indices(), grad.row_totals()[0]
        state = {name: one if rows is None or not one.ndim else one[rows] for name, one in variables.items()}
        values = state.pop("")
        if parameter.dtype.itemsize == 2:
            # A master copy holds for as long as it rounds to the parameter, which pruning or loading ends.
            master, wide = state.pop("master_weight", None), values.astype("float32")
            values = (
                wide if master is None else oarlock.where(master.astype(values.dtype) == values, master, wide)
            )
            grad = grad.astype("float32")

        grad = grad if options.get("rescale_grad", 1) == 1 else grad * options["rescale_grad"]
        grad = grad if options["weight_decay"] is None else grad + options["weight_decay"](values)
        values = self.update(values, grad, self.rate_for(parameter), state, options)
        results = {**state, "master_weight": values, "": values.astype(parameter.dtype)}
        for name, variable in reversed(variables.items()):
            if rows is None or not variable.ndim:
                oarlock.assign(results[name], variable)
            else:
                assign_rows(variable, rows, results[name])
        if (mask := self._masks.get(parameter)) is not None:
            for variable in variables.values() if are_pure(self, "update") else [parameter]:
                if variable.ndim == mask.ndim:
                    _apply_mask(mask, variable)

    # State

    def _slots_of(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter not in self._state:
            slots, narrow = (
                dict(self.slots(self._groups.get(parameter, self._defaults))),
                parameter.dtype.itemsize == 2,
            )
            if narrow and self._multi_precision:
                slots["master_weight"] = Slot()
            self._state[parameter] = {
                name: create_state(
                    unique_name.generate(f"{self._prefix}{parameter.name}_{name}"),
                    [] if slot.scalar else parameter.shape,
                    "float32" if narrow else parameter.dtype,
                    slot.fill_value,
                )
                for name, slot in slots.items()
            }
        for slot in self._state[parameter].values():
            move_in_place(slot, parameter.place)  # it may have moved, or not be on the current device
        return self._state[parameter]

    def _saved_slots(self, parameter: Tensor, even_if_frozen: bool) -> Mapping[str, Tensor]:
        """An eager parameter's state is made now if need be. A Program's is made by `minimize`."""
        if is_symbolic(parameter) or (parameter.stop_gradient and not even_if_frozen):
            return self._state.get(parameter, {})
        with eager_mode():
            return self._slots_of(parameter)

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """The slots that it keeps for `parameter` so far, by name."""
        return dict(self._state.get(parameter, {}))

    def state_dict(self) -> dict[str, Any]:
        """The state itself, with the scheduler's and what plugins keep for the parameters, such as masks."""
        return _checkpoint.export(self.parameters(), self._saved_slots) | self._rate.state()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. It must fit whole, or nothing changes."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected a state dict, not {type(state_dict).__name__}; see oarlock.load")
        state = {
            key: value for key, value in state_dict.items() if key not in ("LR_Scheduler", "learning_rate")
        }
        parameters = self.parameters()
        if any(map(is_symbolic, parameters)) and not (self._state or self._recorded):
            raise RuntimeError("in static mode, load an optimizer's state after minimize and the startup run")
        with eager_mode():
            _checkpoint.restore(parameters, self._saved_slots, state, self._rate.restorer(state_dict))

    load_state_dict = set_dict = set_state_dict


def _apply_mask(mask: Tensor, variable: Tensor) -> None:
    """A product with the mask would turn an infinite update into NaN, not zero."""
    oarlock.assign(oarlock.where(mask, variable, 0), variable)


def _factor(parameter: Tensor) -> float:
    return parameter.optimize_attr["learning_rate"] if isinstance(parameter, oarlock.Parameter) else 1.0


def recording_into(loss: Tensor, startup_program: Program | None) -> AbstractContextManager[None]:
    program = program_of(loss)
    if program is None or is_tracing():
        return nullcontext()
    return oarlock.static.program_guard(program, startup_program)
