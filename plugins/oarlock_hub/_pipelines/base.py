"""What all pipelines share: options, and running the model in batches."""

from __future__ import annotations

import abc
import inspect
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_hub._images import pixels
from oarlock_hub._texts import Tokenizer, by_length, padded

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock_hub._serving import Serving
    from oarlock_hub._texts import Text, Tokens

_IMAGES_IN_A_BATCH = 8
_AT_ONCE = 4096  # inputs that are tokenized, and sorted by length, together


class Pipeline(abc.ABC):
    """Call it with one input, or with any number in a list. Several threads may do so at once.

    Attributes:
        model: The loaded model.
        task: Such as "embeddings".
        labels: The classes' names.
        source: The name or folder that the model came from.
        revision: The commit that it came from, if that is known.
    """

    def __init__(self, model: TranslatedLayer, serving: Serving, defaults: Mapping[str, Any]) -> None:
        self.model, self.task, self.labels = model, serving.task, serving.labels
        self.source, self.revision = serving.source, serving.revision
        self._serving, self._defaults = serving, self._checked(defaults)
        model.plan()  # here, so that threads do not each prepare one

    def __repr__(self) -> str:
        return f"<oarlock pipeline for {self.task}, from {self.source}>"

    def __call__(self, inputs: Any, **options: Any) -> Any:
        if _is_one(inputs):
            return self.each([inputs], **options)[0]
        return self.each(inputs, **options)

    def each(self, inputs: Iterable[Any], **options: Any) -> Any:
        """One result for each input, however many there are."""
        if hasattr(inputs, "columns"):  # iterating over it would give its headings
            raise TypeError("the inputs are a whole table; give one of its columns")
        options = self._defaults | self._checked(options)
        most, remaining = options.pop("batch_size", None), iter(inputs)
        parts = iter(lambda: list(itertools.islice(remaining, _AT_ONCE)), [])
        return [result for part in parts for result in self._results(part, most, **options)]

    @abc.abstractmethod
    def _results(self, inputs: list[Any], batch_size: int | None, /) -> Iterable[Any]:
        """Its keyword arguments are the pipeline's options."""

    def _checked(self, options: Mapping[str, Any]) -> dict[str, Any]:
        known = [*list(inspect.signature(self._results).parameters)[2:], "batch_size"] if options else []
        for name, value in options.items():
            if name not in known:
                raise ValueError(f"a pipeline for {self.task} has no option {name!r}; it knows {known}")
            least = 0 if name.endswith("stride") else 1
            is_count = name in ("batch_size", "top_k") or name.endswith(("stride", "_len", "_dim"))
            if (
                is_count
                and value is not None
                and not (isinstance(value, int | np.integer) and value >= least)
            ):
                raise ValueError(f"{name} must be a whole number from {least} on, not {value!r}")
        return dict(options)


class TextPipeline(Pipeline):
    truncates = True

    def __init__(self, model: TranslatedLayer, serving: Serving, defaults: Mapping[str, Any]) -> None:
        super().__init__(model, serving, defaults)
        assert serving.text is not None
        self._settings = serving.text
        self._tokenizer = Tokenizer(serving.text, serving.text.max_length if self.truncates else None)

    def _outputs(self, rows: Sequence[Tokens], batch_size: int | None) -> list[list[NDArray[Any]]]:
        """For each row, its part of each output."""
        found: list[list[NDArray[Any]]] = [[] for _ in rows]
        settings, plan = self._settings, self.model.plan()
        groups: dict[int, list[int]] = {}
        for at, row in enumerate(rows):
            count = 0 if settings.counted_id is None else row.ids.count(settings.counted_id)
            groups.setdefault(count, []).append(at)
        for group in groups.values():
            for batch in by_length([rows[at] for at in group], settings.pad_id is not None, batch_size):
                feed = padded([rows[group[at]] for at in batch], self.model.input_spec, settings.pad_id)
                for output in plan(feed):
                    for at, part in zip(batch, output, strict=True):
                        found[group[at]].append(part)
        return found


class ImagePipeline(Pipeline):
    def _outputs(self, images: Sequence[object], batch_size: int | None) -> Iterator[NDArray[Any]]:
        assert self._serving.image is not None
        (spec,), size = self.model.input_spec, batch_size or _IMAGES_IN_A_BATCH
        for start in range(0, len(images), size):
            batch = np.stack([pixels(one, self._serving.image) for one in images[start : start + size]])
            yield from self.model.plan()({str(spec.name): batch})[0]


def _is_one(inputs: object) -> bool:
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind not in "OUT":
        return inputs.ndim < 4
    return isinstance(inputs, str | bytes | os.PathLike | Mapping) or not isinstance(inputs, Iterable)


def as_text(item: object, keys: tuple[str, str] | None = None) -> Text:
    """With `keys` it may be a pair: two strings in a tuple or a list, or in a dict under those keys."""
    parts = item
    if keys and isinstance(item, Mapping) and keys[0] in item:
        parts = [item[key] for key in keys if key in item]
    if isinstance(parts, str):
        return parts
    if keys and isinstance(parts, tuple | list | np.ndarray) and all(isinstance(one, str) for one in parts):
        if len(parts) == 2:
            return parts[0], parts[1]
        if isinstance(item, Mapping):
            return str(parts[0])
    pair = f", a pair of them, or a dict with {keys[0]!r} and {keys[1]!r}" if keys else ""
    raise TypeError(f"an input must be a string{pair}, not {item!r:.80}")


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))
