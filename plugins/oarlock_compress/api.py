"""`oarlock.compress`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock import Tensor
from oarlock.extension.files import open_model
from oarlock.extension.programs import eager_mode
from oarlock_asp.samples import find_mask_input
from oarlock_compress._compressing import with_recipe
from oarlock_compress._job import run
from oarlock_compress._options import Job, Options
from oarlock_compress._progress import Clock
from oarlock_compress._quality.judge import find_metric
from oarlock_compress._recipes import Calibration, Choices, find_recipes
from oarlock_compress._samples.batching import Batcher, chosen, count_of
from oarlock_compress._samples.files import are_calls, read_samples
from oarlock_hub.samples import Columns, is_raw

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock.static import InputSpec
    from oarlock_hookspecs import DriftMetric

    Samples = str | os.PathLike[str] | Tensor | NDArray[Any] | Mapping[str, Any] | Sequence[Any]

__all__ = ["compress"]


def compress(
    model: object,
    calibration: Samples | Iterable[Any] | None = None,
    *,
    budget: float | None = None,
    metric: str | DriftMetric | Callable[..., Any] | None = None,
    minutes: float | None = None,
    held_out: Samples | None = None,
    recipe: str | None = None,
    input_spec: Sequence[InputSpec | Tensor] | None = None,
    text_column: str | int | Sequence[str | int] = (),
    label_column: str | int | None = None,
    exclude: str | Iterable[str] = (),
    mask_algo: str | None = None,
    mask_input: str | bool = True,
    prune_output_layer: bool = False,
    prune_embedding_copies: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
) -> TranslatedLayer:
    """The fastest form of `model` within a budget, as `oarlock compress` writes it. `model` is left as it is.

    The result has a `report`, which prints as its verdict. Only a recipe with none of `budget`, `metric`,
    `minutes` and `held_out` holds no samples out, and has no report.

    Args:
        model: An `.onnx` or `.oarlock` file, a loaded model, any Layer, which is traced in eval mode,
            or what `hub.load` takes: a Hugging Face name, a folder or a torch module.
        calibration: A file or folder, as the command takes it; a list of texts, of pairs of texts or of
            images; all the samples as one array, or a dict of them by input name.
            If none are held out, also a list or an iterator of batches, as `prune_model` takes them.
        budget: The drift that is allowed; 0.01 by default. It is a `ValueError` if nothing is within it.
        metric: A name, a `DriftMetric`, or a function of `(original, compressed)` outputs, and of `labels`
            if it has that argument. It gives 0 if nothing is lost. By default, what suits each output.
        minutes: A limit on the whole call; 10 by default. With a recipe, it turns recovery on.
        held_out: The samples that confirm the result, with any "labels". By default, a part of `calibration`.
        recipe: In place of the search: "int8", "2:4-int8", "paired-int8", or a plugin's.
        input_spec: For a Layer or a torch module, as `jit.save` takes it.
        text_column: In a table, the name or number of the column with the texts or images; two for pairs.
        label_column: That of the labels.
        exclude: The weights, layers or globs that stay floats.
        mask_algo: For a sparse recipe. By default "sparsegpt" with samples, or else "mask_1d".
        mask_input: The input that marks padding. True detects it, and False counts every position.
        prune_output_layer: Under a sparse recipe, prune that too.
        prune_embedding_copies: Under a sparse recipe, prune weights that equal an embedding too.
        progress: Called with an activity, how much of it is done, and how much there is.
    """
    chosen_recipe = find_recipes(recipe).get(recipe or "")
    is_sparse = chosen_recipe is None or chosen_recipe.prunes
    if not is_sparse and (mask_algo or prune_output_layer or prune_embedding_copies):
        raise ValueError(
            f"the recipe {recipe!r} prunes nothing, so leave out mask_algo and the prune_ options"
        )
    if calibration is None and held_out is None and isinstance(mask_input, str):
        raise ValueError("mask_input marks the padding in samples; give calibration, or leave it out")
    options = Options(
        recipe=recipe,
        algorithm=mask_algo or ("sparsegpt" if is_sparse and calibration is not None else "mask_1d"),
        exclude=_names(exclude),
        prune_output_layer=prune_output_layer,
        prune_embedding_copies=prune_embedding_copies,
    )
    progress = progress or (lambda *_: None)
    source, columns = open_model(model, input_spec), Columns(text_column, label_column)
    if recipe is not None and all(one is None for one in (budget, metric, minutes, held_out)):
        choices = Choices(layer := source.load(), options)
        batches = _calibration(layer, calibration, mask_input, columns)
        return with_recipe(choices, recipe, batches, progress).model
    job = Job(
        source=source,
        columns=columns,
        output=None,
        calibration=_as_source(calibration),
        held_out=_as_source(held_out),
        mask_input=mask_input,
        options=options,
        metric=find_metric(metric),
        budget=budget,
        minutes=minutes,
    ).with_defaults()
    with eager_mode():
        result, report = run(job, Clock(job.minutes), progress)
    vars(result)["report"] = report
    return result


def _as_source(given: object) -> object:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if given is None or isinstance(given, Tensor | np.ndarray | Mapping) or is_raw(given):
        return given
    raise TypeError(
        f"samples cannot be held out of a {type(given).__name__} of batches; give a file, one array with "
        "all the samples, or a dict of such arrays by input name"
    )


def _names(exclude: object) -> list[str]:
    names: list[Any] = (
        list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    )
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"exclude takes names, such as 'head' or '*.pooler', not {type(name).__name__}")
    return names


def _calibration(
    model: TranslatedLayer, given: object, mask_input: str | bool, columns: Columns
) -> Calibration:
    if not isinstance(given, str | os.PathLike | Tensor | np.ndarray | Mapping) and not is_raw(given):
        return Calibration(given, mask_input)
    samples = read_samples(_as_source(given), model, columns)
    is_calls = are_calls(samples, model.input_spec)
    feeds = (chosen(samples, at) for at in range(count_of(samples))) if is_calls else [samples]
    batcher = Batcher(model, samples, find_mask_input(feeds, mask_input))
    return Calibration(batcher.batches(batcher.usable(samples)), batcher.mask or False)
