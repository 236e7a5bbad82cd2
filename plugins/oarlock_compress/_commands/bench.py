"""`oarlock bench`."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from oarlock.commands import plain_errors, print_table
from oarlock.extension.files import open_model
from oarlock.extension.ops import Dim
from oarlock_asp.samples import find_mask_input
from oarlock_compress._samples.batching import Batcher
from oarlock_compress._samples.files import are_calls, read_samples
from oarlock_compress._samples.inputs import USUAL_LENGTH, decoding_sizes, describe_inputs, synthetic_inputs
from oarlock_compress._timing import latencies
from oarlock_hub.samples import Columns, column_options, is_raw

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer


def _sizes(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    pairs = [one.rpartition("=")[::2] for one in given]
    if not all(name and size.isdecimal() for name, size in pairs):
        raise click.BadParameter("write a free size's name and a number, as in sequence=64")
    return {name: int(size) for name, size in pairs}


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--batch",
    "batches",
    multiple=True,
    type=click.IntRange(1, 1 << 24),
    help="Samples in a call; repeatable.  [default: 1 and 8]",
)
@click.option(
    "--size",
    "sizes",
    multiple=True,
    callback=_sizes,
    metavar="NAME=N",
    help=f"Another free size.  [default: {USUAL_LENGTH}; for a decoder, one new token after that many]",
)
@click.option(
    "--samples",
    type=click.Path(exists=True, path_type=Path),
    help="Real inputs in place of made-up ones: texts, a table, a folder of images, or an .npz or .npy file.",
)
@column_options(with_labels=False)
@click.option(
    "--seconds", default=1.0, show_default=True, type=click.FloatRange(0, 3600), help="Spent on each figure."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def bench(
    files: Sequence[str],
    batches: Sequence[int],
    sizes: dict[str, int],
    samples: Path | None,
    text_columns: Sequence[str],
    seconds: float,
    as_json: bool,
) -> None:
    """Time a model, or several that take the same inputs."""
    if samples and sizes:
        raise click.UsageError("--samples has its own sizes; leave out --size")
    rows: list[dict[str, Any]] = []
    with plain_errors():
        models = [open_model(file).load() for file in files]
        specs = models[0].input_spec
        for inputs in _cases(
            models[0], batches, decoding_sizes(models[0], sizes), samples, Columns(text_columns)
        ):
            try:
                times = latencies(models, inputs, seconds)
            except (IndexError, TypeError, ValueError) as error:
                if rows and not batches:  # the default of 8 was nobody's wish
                    warnings.warn(f"the model only runs at batch 1 ({error})", stacklevel=1)
                    continue
                raise ValueError(
                    f"{error}\nThe inputs were for {describe_inputs(specs)}; choose others with --size or "
                    "--samples"
                ) from error
            shapes = {spec.name: list(array.shape) for spec, array in zip(specs, inputs, strict=True)}
            rows += [
                {"file": str(file), "inputs": shapes, "seconds": time, "speedup": times[0] / time}
                for file, time in zip(files, times, strict=True)
            ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    cells = [
        (row["file"], _shapes(row["inputs"]), f"{row['seconds'] * 1e3:.3f} ms", f"{row['speedup']:.2f}x")
        for row in rows
    ]
    count = 4 if len(files) > 1 else 3
    print_table(
        ["model", "inputs", ">median latency", ">speed against the first"][:count],
        [row[:count] for row in cells],
    )


def _shapes(inputs: Any) -> str:
    """A decoder has a cache of one shape for each layer, and they are counted."""
    names: dict[str, list[str]] = {}
    for name, shape in inputs.items():
        names.setdefault(str(shape), []).append(name)
    return ", ".join(
        f"{own[0]} and {len(own) - 1} more {shape}"
        if len(own) > 3
        else ", ".join(f"{one} {shape}" for one in own)
        for shape, own in names.items()
    )


def _cases(
    model: TranslatedLayer,
    batches: Sequence[int],
    sizes: dict[str, int],
    samples: Path | None,
    columns: Columns,
) -> list[list[NDArray[Any]]]:
    specs, arrays = model.input_spec, None if samples is None else read_samples(samples, model, columns)
    if arrays is not None and are_calls(arrays, specs):
        if batches:
            raise ValueError(f"each entry in {samples} is a whole call, so leave out --batch")
        return [[array[0, ...] for array in arrays.values()]]
    first = specs[0].shape[0] if specs and specs[0].shape else 1
    given = sizes.get(str(first.name)) if isinstance(first, Dim) else first
    if isinstance(given, int) and set(batches) - {given}:
        raise ValueError(
            f"the first axis is fixed at {given}, so leave out --batch; the model takes "
            f"{describe_inputs(specs)}"
        )
    counts = [given] if isinstance(given, int) else batches or (1, 8)
    if arrays is None:
        return [synthetic_inputs(specs, count, sizes) for count in counts]
    if is_raw(samples):  # texts were padded to the longest, which is not how they would be run
        batcher = Batcher(model, arrays, find_mask_input([arrays], True))
        return [list(batcher.typical(arrays, count, is_exact=True).values()) for count in counts]
    return [[array[np.arange(count) % len(array)] for array in arrays.values()] for count in counts]
