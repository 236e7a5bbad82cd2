"""A score for each label: of a text, a pair of texts, or an image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_hub._pipelines.base import ImagePipeline, TextPipeline, as_text, softmax

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from numpy.typing import NDArray

    from oarlock_hub._serving import Serving

_ACTIVATIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "softmax": softmax,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "none": lambda logits: logits,
}
_BEST_ALONE: Any = object()


def _ranked(serving: Serving, logits: NDArray[Any], function: str | None, count: int | None) -> list[Any]:
    if (name := str(function or serving.activation).lower()) not in _ACTIVATIONS:
        raise ValueError(f"function_to_apply is one of {list(_ACTIVATIONS)}, not {function!r}")
    scores = _ACTIVATIONS[name](logits)
    best = np.argsort(-scores, kind="stable")[:count]
    return [{"label": serving.labels[at], "score": float(scores[at])} for at in best]


class TextClassification(TextPipeline):
    def __call__(self, inputs: Any, **options: Any) -> Any:
        result = super().__call__(inputs, **options)
        # As in transformers, a lone string's answer comes in a list.
        return [result] if isinstance(inputs, str) and "top_k" not in options else result

    def _results(
        self,
        inputs: list[Any],
        batch_size: int | None,
        /,
        top_k: int | None = _BEST_ALONE,
        function_to_apply: str | None = None,
    ) -> Iterable[Any]:
        rows = self._tokenizer.tokens([as_text(one, ("text", "text_pair")) for one in inputs])
        for (logits,) in self._outputs(rows, batch_size):
            ranked = _ranked(self._serving, logits, function_to_apply, 1 if top_k is _BEST_ALONE else top_k)
            yield ranked[0] if top_k is _BEST_ALONE else ranked


class Reranking(TextClassification):
    def __call__(self, inputs: Any, **options: Any) -> Any:
        is_pair = isinstance(inputs, tuple | list) and [isinstance(one, str) for one in inputs] == [True] * 2
        return self.each([inputs], **options)[0] if is_pair else super().__call__(inputs, **options)

    def rank(self, query: str, documents: Iterable[str], top_k: int | None = None) -> list[dict[str, Any]]:
        """The documents' positions as `corpus_id`, each with its `score`, the best first."""
        if isinstance(documents, str):
            raise TypeError("documents is a list of strings, not one string")
        self._checked({"top_k": top_k})
        scores = [best["score"] for (best,) in self.each([(query, one) for one in documents], top_k=1)]
        order = sorted(range(len(scores)), key=lambda at: -scores[at])
        return [{"corpus_id": at, "score": scores[at]} for at in order[:top_k]]


class ImageClassification(ImagePipeline):
    def _results(
        self,
        inputs: list[Any],
        batch_size: int | None,
        /,
        top_k: int | None = 5,
        function_to_apply: str | None = None,
    ) -> Iterable[Any]:
        return (
            _ranked(self._serving, logits, function_to_apply, top_k)
            for logits in self._outputs(inputs, batch_size)
        )
