"""`oarlock predict`."""

from __future__ import annotations

import itertools
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from oarlock.commands import plain_errors, printable
from oarlock.extension.files import write_atomically
from oarlock_hub._api import pipeline
from oarlock_hub._reading.files import read_records
from oarlock_hub._reading.options import column_options
from oarlock_hub._reading.records import Columns
from oarlock_hub._serving import EMBEDDINGS, SampleError, Serving

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from oarlock_hub._pipelines.base import Pipeline
    from oarlock_hub._reading.records import Record

_TEXTS_AT_ONCE, _IMAGES_AT_ONCE = 512, 8


@click.command()
@click.argument("model")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file for the answers, which appears once it is whole.  [default: standard output]",
)
@column_options(with_labels=False)
@click.option("--top-k", type=click.IntRange(1), help="How many labels or answers to give.")
@click.option("--aggregation-strategy", metavar="NAME", help="For entities: simple, first, average or max.")
@click.option("--stride", type=click.IntRange(0), help="Tag all of a long text, in windows that overlap so.")
@click.option("--prompt", help="What goes before each text that is embedded.")
def predict(model: str, file: Path, output: Path | None, text_columns: Sequence[str], **options: Any) -> None:
    """Write MODEL's answer to each sample in FILE, as JSON Lines.

    FILE has a text on each line, or is CSV, TSV or JSON Lines, an image, or a folder of images.
    """
    with plain_errors():
        if (
            output is not None
            and output.exists()
            and any(Path(one).exists() and output.samefile(one) for one in (model, file))
        ):
            raise ValueError(f"{output} is already one of this command's files; choose another name")
        answer = pipeline(model, **{name: one for name, one in options.items() if one is not None})
        serving = Serving.of(answer.model)
        records, total = read_records(file, serving, Columns(text_columns)), None
        if isinstance(records, list):
            total = len(records)
        elif file.is_file():  # this first pass also finds a bad line before any work is done
            total = sum(1 for _ in records)
            records = read_records(file, serving, Columns(text_columns))
        if total == 0:
            raise ValueError(f"{file} holds no {'texts' if serving.text else 'images'}")
        failures: list[str] = []
        console = Console(stderr=True)
        is_hidden = not console.is_terminal or (output is None and sys.stdout.isatty())
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, redirect_stdout=False, disable=is_hidden) as bar:
            task = bar.add_task(answer.task, total=total)

            def blocks() -> Iterator[bytes]:
                for part in _parts(records, _TEXTS_AT_ONCE if serving.text else _IMAGES_AT_ONCE):
                    rows = _rows(answer, part, serving.image is not None)
                    failures.extend(row["error"] for row in rows if "error" in row)
                    yield "".join(f"{json.dumps(row, default=_listed)}\n" for row in rows).encode()
                    bar.advance(task, len(part))

            if output is not None:
                write_atomically(output, blocks())
            elif not _printed(blocks()):
                return
    if failures:
        raise click.ClickException(
            printable(f"{len(failures)} of the samples have an error in place of an answer: {failures[0]}")
        )


def _printed(blocks: Iterable[bytes]) -> bool:
    """False if the reader has had enough, as `head` does."""
    try:
        for block in blocks:
            click.echo(block, nl=False)
    except BrokenPipeError:
        sys.stdout = None  # or it would be flushed again at exit
        return False
    return True


def _parts(records: Iterable[Record], size: int) -> Iterator[list[Record]]:
    remaining = iter(records)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _rows(answer: Pipeline, records: list[Record], are_images: bool) -> list[dict[str, Any]]:
    """One bad sample, such as an unreadable image, costs only its own answer."""
    places = [
        ({"line": one.line} if one.line else {}) | ({"file": str(one.inputs[0])} if are_images else {})
        for one in records
    ]
    try:
        return [place | {"output": one} for place, one in zip(places, _outputs(answer, records), strict=True)]
    except (FileNotFoundError, SampleError) as error:
        if len(records) > 1:
            return [row for one in records for row in _rows(answer, [one], are_images)]
        return [places[0] | {"error": str(error)}]


def _outputs(answer: Pipeline, records: list[Record]) -> Iterable[Any]:
    if answer.task == EMBEDDINGS and len(records[0].inputs) > 1:
        vectors = answer.each(text for one in records for text in one.inputs)
        return list(vectors.reshape(len(records), 2, -1))
    return list(answer.each(one.inputs if len(one.inputs) > 1 else one.inputs[0] for one in records))


def _listed(array: Any) -> Any:
    """Nine decimal places are within float32's precision, in half the digits that a double takes."""
    return np.asarray(array, np.float64).round(9).tolist()
