"""Every hook, in the order of a program's life. An implementation takes only the arguments it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from contextlib import ExitStack

    import click

    from oarlock import Tensor
    from oarlock.extension import Op, Value
    from oarlock.jit import TranslatedLayer
    from oarlock.nn import Layer
    from oarlock.optimizer import Optimizer
    from oarlock.static import InputSpec, Program
    from oarlock_hookspecs._protocols import (
        Backend,
        Collective,
        DriftMetric,
        Kernel,
        MaskAlgorithm,
        ModelFormat,
        ModelSource,
        ParameterState,
        PlanCompiler,
        Recipe,
        StartupStrategy,
    )

__all__ = [
    "hookimpl",
    "oarlock_backends",
    "oarlock_backward_final",
    "oarlock_collective",
    "oarlock_commands",
    "oarlock_fleets",
    "oarlock_gradient",
    "oarlock_kernels",
    "oarlock_load_post",
    "oarlock_mask_algorithms",
    "oarlock_metrics",
    "oarlock_model_formats",
    "oarlock_model_source",
    "oarlock_namespaces",
    "oarlock_ops",
    "oarlock_optimizer_step",
    "oarlock_optimizer_step_pre",
    "oarlock_parameter_state",
    "oarlock_plan_compiler",
    "oarlock_program_pass",
    "oarlock_recipes",
    "oarlock_reduce",
    "oarlock_save_pre",
    "oarlock_startup_strategies",
    "oarlock_unavailable",
]

hookimpl = pluggy.HookimplMarker("oarlock")
_hookspec = pluggy.HookspecMarker("oarlock")


# What a plugin brings. Answers may be kept until the set of plugins changes.


@_hookspec
def oarlock_unavailable() -> str | None:
    """Say why this plugin cannot do its job here, and the remedy, when plugins are listed.

    Each plugin answers for itself, so answers are not combined. `None` means that it is available.
    """


@_hookspec
def oarlock_backends(device: str | None) -> Iterable[Backend] | None:
    """Offer devices to compute on, when one is first used or all are listed.

    `device` is the name that is looked for, or `None` for a listing. A plugin whose devices are costly to
    find may answer only for its own names, and raise for one of those to say what is missing.

    All answers are merged, and two backends for one device are an error. `None` offers nothing.
    """


@_hookspec
def oarlock_ops() -> Iterable[Op] | None:
    """Declare new ops, when a model that has one is first saved or loaded.

    All answers are merged, and two ops with one name are an error. `None` declares nothing.
    """


@_hookspec
def oarlock_kernels(backend: Backend) -> Mapping[str, Kernel] | None:
    """Add kernels to `backend`, by op name, when its device is first used.

    They take precedence over the backend's own. A built-in op that gets one is no longer compiled.

    All answers are merged, and two kernels for one op are an error. `None` adds nothing.
    """


@_hookspec(firstresult=True)
def oarlock_plan_compiler(backend: Backend) -> PlanCompiler | None:
    """Offer to compile the plans that run on `backend`, when the first is prepared.

    The first answer wins. With `None` from every plugin, plans run on the backend's kernels, op by op.
    """


@_hookspec
def oarlock_program_pass(program: Program, fetches: Sequence[Value], backend: Backend) -> Program | None:
    """Transform a program, when a plan is prepared from it for `backend` and before that is compiled.

    `program` is a copy with only the ops that the plan needs, and `fetches` are the values that it returns.
    Make the answer with `extension.rewrite_program`. It must compute the same, up to rounding. Variables may
    change between runs, so a pass must not build their present values into it.

    Passes form a chain in registration order, each on the answer before it. `None` leaves the program alone.
    """


@_hookspec
def oarlock_namespaces() -> Mapping[str, str] | None:
    """Mount modules inside oarlock, when a name that oarlock lacks is first looked up.

    The answer is like `{"oarlock.incubate.mine": "my_package"}`, and `"my_package:Name"` mounts one object.
    A name goes directly under `oarlock`, `oarlock.static`, `oarlock.device` or `oarlock.incubate`, and never
    replaces one of their own. The module is imported when its name is used. An unavailable plugin should
    still answer, so that using a name can say what is missing.

    All answers are merged, and two for one name are an error. `None` mounts nothing.
    """


@_hookspec
def oarlock_parameter_state() -> Mapping[str, ParameterState] | None:
    """Put what this plugin keeps for parameters into checkpoints, when one is first made or restored.

    It becomes part of `Optimizer.state_dict` and `static.save`, under a prefix such as "asp".

    All answers are merged, and two for one prefix are an error. `None` adds nothing.
    """


@_hookspec
def oarlock_mask_algorithms() -> Mapping[str, MaskAlgorithm] | None:
    """Offer choices for `mask_algo` by name, when a model is pruned.

    Each is a function that prunes one matrix, and takes by name those it needs of these NumPy values:

    - `weight`: floats of shape `[inputs, outputs]`. A convolution comes as several such matrices.
    - `keep` and `m`: at most `keep` may stay of each `m` neighbouring rows of a column. The last group may
      be short.
    - `gram`: XᵀX of the layer's inputs X. An algorithm that takes it needs `calibration`.
    - `drift`: XᵀD, where D is what the dense model's results have that X times `weight` lacks, now that
      the earlier layers are pruned.
    - `paired`: whether columns 2j and 2j + 1 must have the same mask. An algorithm that does not take it
      is given each pair as one column, which holds the pair's L2 norms.

    It returns a bool mask of the weight's shape; or `(mask, values)`, to change the kept weights too; or
    `(mask, values, target)`, where `target` is the dense weight to report the error against.

    All answers are merged, and two for one name are an error. `None` offers nothing.
    """


@_hookspec
def oarlock_recipes() -> Mapping[str, Recipe] | None:
    """Offer forms for a layer by name, when a model is compressed.

    `--recipe` can name each, and the search times and tries them all. "float32" is the layer as it is.

    All answers are merged, and two for one name are an error. `None` offers nothing.
    """


@_hookspec
def oarlock_metrics() -> Mapping[str, DriftMetric] | None:
    """Offer choices for `--metric` by name, when a model is pruned or compressed.

    All answers are merged, and two for one name are an error. `None` offers nothing.
    """


@_hookspec
def oarlock_commands() -> Iterable[click.Command] | None:
    """Add subcommands to the `oarlock` command, when it starts.

    All answers are merged, and two commands with one name are an error. `None` adds nothing.
    """


@_hookspec
def oarlock_model_formats() -> Mapping[str, ModelFormat] | None:
    """Offer kinds of model file, when a command opens or writes one.

    They go by extension: `{".mine": format}`.

    All answers are merged, and two for one extension are an error. `None` offers nothing.
    """


@_hookspec(firstresult=True)
def oarlock_model_source(model: object, input_spec: Sequence[Any] | None) -> ModelSource | None:
    """Offer to open a model, when a command or a function is given one that is no file and no Layer.

    `model` may be a name, a folder, or another library's object. `input_spec` is what the caller gave for it.

    The first answer wins. `None` leaves it to the other plugins.
    """


@_hookspec
def oarlock_startup_strategies() -> Mapping[str, Callable[[Any], StartupStrategy]] | None:
    """Offer startup strategies by name, when a runner's config is checked and run.

    Each is a class that is built with the run's context.

    All answers are merged, and two for one name are an error. `None` offers nothing.
    """


@_hookspec
def oarlock_fleets() -> Mapping[str, type[Any]] | None:
    """Offer ways for processes to train together, when a runner's config is checked and run.

    They are subclasses of `oarlock.runner.Fleet`, by `fleet_mode`. Offer a startup strategy of the same name
    too.

    All answers are merged, and two for one name are an error. `None` offers nothing.
    """


@_hookspec(firstresult=True)
def oarlock_collective(device: str, rank: int, all_gather: Callable[[Any], list[Any]]) -> Collective | None:
    """Offer to sum the ranks' gradients on `device`, when a job first trains together.

    All ranks are asked at once, and must answer alike. `all_gather(value)` returns every rank's value, for
    setting up. The first answer wins. With `None` from every plugin, gradients go through the host.
    """


# What happens while a model trains, and is saved and loaded.


@_hookspec
def oarlock_gradient(tensor: Tensor, grad: Tensor) -> Tensor | None:
    """See, or replace, the summed gradient of a trainable leaf before it is added to `tensor.grad`.

    Fires after the leaf's own hooks, eagerly and on every run of a plan. Implementations form a chain in
    registration order, honouring `tryfirst` and `trylast`: a result replaces the gradient for the next
    one, and `None` keeps it. Wrappers are refused.
    """


@_hookspec
def oarlock_reduce(tensor: Tensor) -> None:
    """React to a leaf whose `.grad` has been updated.

    Fires once for each leaf in each outermost backward, after the leaf's own reduce hooks, eagerly and on
    every run of a plan. The backward pass may still be under way, so other leaves may have no gradient yet.

    All implementations run, and results are ignored, so return `None`.
    """


@_hookspec
def oarlock_backward_final(leaves: Sequence[Tensor]) -> None:
    """React to the end of the outermost backward; `leaves` are the tensors whose `.grad` it updated.

    Fires after all reduce hooks and the one-shot final hooks, eagerly and on every run of a plan. The
    optimizer uses whatever is left in `.grad`.

    All implementations run, and results are ignored, so return `None`.
    """


@_hookspec
def oarlock_optimizer_step_pre(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """Extend an optimizer's step, before it updates `parameters`.

    Like `oarlock_optimizer_step`, it runs on every eager step, and once for a Program.

    All implementations run, and results are ignored, so return `None`.
    """


@_hookspec
def oarlock_optimizer_step(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """Extend an optimizer's step, after it has updated `parameters`.

    This is part of the step's definition, so write it in oarlock's ops. It runs on every eager step. For
    a Program it runs once, inside `minimize`, and the ops that it records are compiled with the update.
    All implementations run, and results are ignored, so return `None`.
    """


@_hookspec
def oarlock_save_pre(
    layer: Layer,
    input_spec: Sequence[InputSpec | Tensor] | None,
    configs: dict[str, Any],
    afterwards: ExitStack,
) -> None:
    """Inspect or edit `layer` and `configs` before `jit.save`, or an export, traces.

    Fires after the functions given to `jit.register_save_pre_hook`. An exception stops the save before
    anything is written. To edit the layer for the file alone, give what undoes that to
    `afterwards.callback`; it is called when the save has ended or failed.

    All implementations run, and results are ignored, so return `None`.
    """


@_hookspec
def oarlock_load_post(layer: TranslatedLayer) -> None:
    """Inspect or edit a model that `jit.load`, or an import, is about to return.

    It fires again after that model's `set_state_dict`.

    All implementations run, and results are ignored, so return `None`.
    """
