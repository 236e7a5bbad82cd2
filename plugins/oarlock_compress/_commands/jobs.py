"""`oarlock prune` and `oarlock compress`."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from oarlock.commands import plain_errors
from oarlock.extension.files import format_of, open_model, write_atomically
from oarlock_asp.planning import find_algorithm
from oarlock_compress._job import run
from oarlock_compress._options import DROP_IN_BUDGET, USUAL_MINUTES, Job, Options
from oarlock_compress._progress import Clock, progress_on_stderr
from oarlock_compress._quality.judge import find_metric
from oarlock_compress._recipes import find_recipes
from oarlock_compress._report import page, tables
from oarlock_hub.samples import Columns, column_options, is_raw

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock_hookspecs import ModelSource

_EXISTING = click.Path(exists=True, path_type=Path)
_NEW = click.Path(dir_okay=False, path_type=Path)


def _pattern(context: click.Context, option: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,3}):([0-9]{1,3})", text)
    if not match or not 0 < int(match[1]) < int(match[2]) <= 256:
        raise click.BadParameter(
            f"{text!r} is not how many to keep of how many, as in 2:4; a group has up to 256"
        )
    return int(match[1]), int(match[2])


_FILES = (
    click.argument("model"),
    click.option(
        "-o",
        "--output",
        required=True,
        type=click.Path(),
        help="The new model: .oarlock or .onnx; or for a Hub model, a folder that transformers loads.",
    ),
    click.option(
        "--calibration",
        type=_EXISTING,
        help="Samples: a text on each line; CSV, TSV or JSON Lines; a folder of images; or an .npz file with "
        "an array for each input.",
    ),
    click.option(
        "--held-out",
        type=_EXISTING,
        help="Samples to compare on.  [default: a part of the calibration samples]",
    ),
    column_options(with_labels=True),
    click.option(
        "--metric",
        metavar="NAME",
        help="top-choice, cosine, perplexity, relative-error or a plugin's; with labels, accuracy or "
        "spearman.  [default: the one that suits each output]",
    ),
)
_SETTINGS = (
    click.option(
        "--mask-algo",
        metavar="NAME",
        help="mask_1d, mask_2d_greedy, mask_2d_best, wanda, sparsegpt, or a plugin's.  "
        "[default: sparsegpt with --calibration, or else mask_1d]",
    ),
    click.option(
        "--exclude",
        multiple=True,
        metavar="NAME",
        help="A weight, layer or glob to leave as it is; repeatable.",
    ),
    click.option("--prune-output-layer", is_flag=True, help="Prune that too."),
    click.option(
        "--prune-embedding-copies",
        is_flag=True,
        help="Prune weights that equal an embedding, or its transpose.",
    ),
    click.option("--permute", is_flag=True, help="Reorder channels first, so that more magnitude is kept."),
    click.option(
        "--mask-input",
        metavar="NAME",
        help="The input that marks padding; NAME=0 if it is 0 at real positions.  [default: detected]",
    ),
    click.option("--no-mask-input", is_flag=True, help="Count every position."),
    click.option("--report", type=_NEW, help="Also write one self-contained HTML page, with plots."),
    click.option("--no-peers", is_flag=True, help="Do not time onnxruntime, even if it is installed."),
    click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables."),
)
_OF_PRUNING = ("mask_algo", "prune_output_layer", "prune_embedding_copies", "permute")


def _job_command(*own: Callable[[Any], Any]) -> Callable[[Callable[..., None]], click.Command]:
    """A command with a job's options, and its `own` among them."""

    def decorate(function: Callable[..., None]) -> click.Command:
        for option in reversed([*_FILES, *own, *_SETTINGS]):
            function = option(function)
        return click.command()(function)

    return decorate


@_job_command(
    click.option(
        "--keep",
        "pattern",
        default="2:4",
        show_default=True,
        callback=_pattern,
        metavar="N:M",
        help="Keep N of every M weights.",
    ),
    click.option("--paired", is_flag=True, help="Give each two neighbouring outputs the same mask."),
)
def prune(**given: Any) -> None:
    """Prune MODEL, and show what that saves and costs.

    MODEL is an .onnx or .oarlock file, a Hugging Face NAME or NAME@REVISION, or such a model's folder.
    """
    _run(pruned=True, **given)


@_job_command(
    click.option(
        "--budget",
        type=float,
        help=f"The drift that you can afford, in the metric's units.  "
        f"[default: {DROP_IN_BUDGET}; none with --recipe]",
    ),
    click.option(
        "--minutes",
        type=float,
        help=f"A limit on the whole command. With --recipe, it turns recovery on.  "
        f"[default: {USUAL_MINUTES:g}]",
    ),
    click.option(
        "--recipe",
        metavar="NAME",
        help="In place of the search, give every layer int8, 2:4-int8, paired-int8, or a plugin's recipe.",
    ),
)
def compress(**given: Any) -> None:
    """Write the fastest form of MODEL that stays within a budget of drift.

    MODEL is an .onnx or .oarlock file, a Hugging Face NAME or NAME@REVISION, or such a model's folder.
    """
    with plain_errors():
        recipe = find_recipes(given["recipe"]).get(given["recipe"])
    if recipe is None and not given["calibration"]:
        raise click.UsageError("the search needs samples; add --calibration FILE, or choose a --recipe")
    if recipe is not None and not recipe.prunes:
        if idle := [name for name in _OF_PRUNING if given[name]]:
            raise click.UsageError(
                f"--recipe {given['recipe']} prunes nothing, so leave out --{idle[0].replace('_', '-')}"
            )
        given["mask_algo"] = "mask_1d"
    if given["output"].endswith(".onnx") and not given["calibration"]:
        raise click.UsageError(
            "an .onnx output takes its activations' scales from samples; add --calibration FILE, or "
            "write an .oarlock file, which needs none"
        )
    _run(**given)


def _run(
    model: str,
    output: str,
    text_columns: Sequence[str],
    label_column: str | None,
    mask_algo: str | None,
    mask_input: str | None,
    no_mask_input: bool,
    metric: str | None,
    report: Path | None,
    no_peers: bool,
    as_json: bool,
    budget: float | None = None,
    minutes: float | None = None,
    **given: Any,
) -> None:
    files = {name: given.pop(name) for name in ("calibration", "held_out")}
    if (text_columns or label_column) and not any(map(is_raw, files.values())):
        raise click.UsageError("columns are those of a table; give one as --calibration or --held-out")
    algorithm = mask_algo or ("sparsegpt" if files["calibration"] else "mask_1d")
    try:
        is_calibrated = find_algorithm(algorithm).is_calibrated
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--mask-algo") from None
    if is_calibrated and not files["calibration"]:
        raise click.UsageError(f"--mask-algo {algorithm} needs samples; add --calibration FILE")
    if mask_input is not None and (no_mask_input or not (files["calibration"] or files["held_out"])):
        raise click.UsageError("--mask-input needs samples, and cannot go with --no-mask-input")
    mask = not no_mask_input if mask_input is None else mask_input
    with plain_errors():
        limits: dict[str, Any] = {"metric": find_metric(metric), "budget": budget, "minutes": minutes}
        options = Options(algorithm=algorithm, **given)
        source, target = open_model(model), Path(output)
        # Whatever could fail at the end is checked before the minutes of work.
        _require_writable([target, report], [source.file, Path(model), *files.values()])
        is_folder = target.is_dir() or not target.suffix or output.endswith(("/", os.sep))
        if is_folder:
            source = _as_folder(source, target)
        else:
            format_of(target)
        job = Job(
            source=source,
            output=target,
            writes_folder=is_folder,
            columns=Columns(text_columns, label_column),
            mask_input=mask,
            options=options,
            with_peers=not no_peers,
            **limits,
            **files,
        ).with_defaults()
        if report is not None:
            page.require_matplotlib()
        with progress_on_stderr(clock := Clock(job.minutes)) as progress:
            _, outcome = run(job, clock, progress)
        if as_json:
            click.echo(json.dumps(outcome.as_json(), indent=2))
        else:
            tables.show(outcome)
        if report is not None:
            write_atomically(report, page.render(outcome).encode(errors="replace"))


def _as_folder(source: ModelSource, target: Path) -> ModelSource:
    if not hasattr(source, "as_folder"):
        raise ValueError(
            f"only a Hugging Face model can be written as a folder; give a file, as in -o {target}.oarlock"
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} exists already, and is not an empty folder; choose another name")
    writable: ModelSource = source.as_folder()
    return writable


def _require_writable(targets: list[Path | None], sources: list[Path | None]) -> None:
    taken = [Path(os.path.realpath(path)) for path in sources if path is not None]
    for target in filter(None, targets):
        if (real := Path(os.path.realpath(target))) in taken:
            raise ValueError(f"{target} is already one of this command's files; choose another name")
        taken.append(real)
        folder = next(parent for parent in real.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"{target} cannot be written, since {folder} is not a folder open to you")
