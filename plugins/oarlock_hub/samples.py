"""Texts and images as a model's input arrays, for a tool that takes samples, as `oarlock compress` does."""

from __future__ import annotations

import os
import random
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_hub import _serving
from oarlock_hub._images import is_image, pixels
from oarlock_hub._pipelines.answering import OVERLAP, WINDOW
from oarlock_hub._reading.files import SUFFIXES, input_counts, read_records
from oarlock_hub._reading.labels import label_numbers
from oarlock_hub._reading.options import column_options
from oarlock_hub._reading.records import Columns, Record
from oarlock_hub._serving import Serving
from oarlock_hub._texts import Tokenizer, padded, windows

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock_hub._texts import Tokens

__all__ = ["Columns", "column_options", "is_raw", "origin_of", "prepared_samples"]

_MOST_BYTES = 1 << 30  # of arrays, in which every text is as long as the longest
_LONGEST_DECODED = 512  # tokens; a language model has a whole vocabulary of logits for each
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".parquet", ".gz")  # which get advice on saving them as text


def origin_of(model: TranslatedLayer) -> dict[str, Any]:
    """Its `task`, `source`, `revision` and any classes' `activation`, if it came from Hugging Face."""
    if _serving.KEY not in model.metadata:
        return {}
    serving = Serving.of(model)
    activation = serving.activation if serving.labels else None
    return {
        "task": serving.task,
        "source": serving.source,
        "revision": serving.revision,
        "activation": activation,
    }


def is_raw(source: object) -> bool:
    """Whether it is a file, a folder or a list of texts or images, and not of arrays."""
    if isinstance(source, Path):
        if source.suffix or not source.is_file():
            return source.is_dir() or source.suffix.lower() in (*SUFFIXES, *_SPREADSHEETS)
        with source.open("rb") as file:
            return not (file.read(6) == np.lib.format.MAGIC_PREFIX or zipfile.is_zipfile(file))
    first = source[0] if isinstance(source, list) and source else None
    first = first[0] if isinstance(first, tuple | list) and first else first
    return isinstance(first, str | os.PathLike) or is_image(first)


def prepared_samples(
    model: TranslatedLayer, source: Path | list[Any], columns: Columns, labels_key: str | None
) -> dict[str, NDArray[Any]]:
    """An array for each input, as the model's pipeline would feed it; and the labels, if a key is given."""
    try:
        serving = Serving.of(model)
    except ValueError as error:
        error.add_note("Or save an array for each of its inputs with numpy.savez, and give that .npz file")
        raise
    name = source if isinstance(source, Path) else "the list"
    if isinstance(source, Path):
        if columns.label and not labels_key:
            warnings.warn("the labels are left out; only a metric such as accuracy reads them", stacklevel=2)
        records = read_records(source, serving, columns, bool(labels_key))
    else:
        records, labels_key = [_record(one, serving) for one in source], None
    if not (chosen := _at_random(_complete(records), _MOST_BYTES // _bytes_each(serving), name)):
        raise ValueError(f"{name} holds no {'texts' if serving.text else 'images'}")
    labels = {labels_key: np.array(label_numbers(chosen, serving))} if labels_key else {}
    if serving.text is not None:
        return padded(_tokens(chosen, serving), model.input_spec, serving.text.pad_id) | labels
    assert serving.image is not None
    values = np.empty((len(chosen), 3, *serving.image.size), np.float32)
    for at, record in enumerate(chosen):
        values[at] = pixels(record.inputs[0], serving.image)
    return {str(model.input_spec[0].name): values} | labels


def _record(item: Any, serving: Serving) -> Record:
    inputs = tuple(item) if isinstance(item, tuple | list) else (item,)
    counts = input_counts(serving.task)
    if len(inputs) not in counts or (serving.text and not all(isinstance(one, str) for one in inputs)):
        each = " or ".join(
            {1: "a text" if serving.text else "an image", 2: "a pair of texts"}[n] for n in counts
        )
        raise TypeError(f"a sample for {serving.task} is {each}, not {item!r:.80}")
    return Record(inputs)


def _complete(records: Iterable[Record]) -> Iterator[Record]:
    """A row with an empty cell is no sample: it may be a total, or a text that was lost."""
    first, count = None, 0
    for record in records:
        if all(not isinstance(one, str) or one.strip() for one in record.inputs):
            yield record
        else:
            first, count = first or record, count + 1
    if first is not None:
        where = f"; the first is at {first.place}" if first.path else ""
        warnings.warn(f"{count} samples have an empty text, and are left out{where}", stacklevel=3)


def _longest(serving: Serving) -> int:
    assert serving.text is not None
    most = {_serving.TEXT_GENERATION: _LONGEST_DECODED, _serving.QUESTION_ANSWERING: WINDOW}
    return min(serving.text.max_length, most.get(serving.task, serving.text.max_length))


def _bytes_each(serving: Serving) -> int:
    if serving.image is not None:
        return 4 * 3 * serving.image.size[0] * serving.image.size[1]
    return 8 * 3 * 2 * min(_longest(serving), 8192)  # three inputs, for both texts of a pair


def _at_random(records: Iterable[Record], most: int, name: object) -> list[Record]:
    """A reservoir, so that a file of any length takes bounded memory."""
    kept: list[Record] = []
    count, choices = 0, random.Random(0)
    for count, record in enumerate(records, 1):
        if count <= most:
            kept.append(record)
        elif (at := choices.randrange(count)) < most:
            kept[at] = record
    if count > most:
        warnings.warn(f"{name} has {count:,} samples, of which {most:,} are taken at random", stacklevel=3)
    return kept


def _tokens(records: list[Record], serving: Serving) -> list[Tokens]:
    assert serving.text is not None
    settings, longest = serving.text, _longest(serving)
    texts: list[Any] = [one.inputs if len(one.inputs) > 1 else one.inputs[0] for one in records]
    if serving.task == _serving.QUESTION_ANSWERING:
        encodings = Tokenizer(settings).encodings(texts)
        return [windows(one, 1, longest, min(OVERLAP, longest // 2))[0].tokens for one in encodings]
    if serving.task == _serving.EMBEDDINGS:  # a pair is two consecutive samples
        prompt = settings.prompts.get(settings.default_prompt or "", "")
        texts = [prompt + text for one in records for text in one.inputs]
    rows = Tokenizer(settings, longest).tokens(texts)
    if settings.pad_id is None and len({len(row.ids) for row in rows}) > 1:
        raise ValueError(
            "this model's texts cannot be padded, so its samples must be of one length, in an .npz"
        )
    return rows
