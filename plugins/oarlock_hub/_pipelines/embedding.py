"""Embeddings, as an array with a row for each input."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_hub._pipelines.base import ImagePipeline, Pipeline, TextPipeline, as_text

if TYPE_CHECKING:
    from collections.abc import Iterable

    from numpy.typing import NDArray


class _Embedding(Pipeline):
    def each(self, inputs: Iterable[Any], **options: Any) -> NDArray[np.float32]:
        rows = super().each(inputs, **options)
        width = self.model.output_values()[0].spec.shape[-1]
        return np.array(rows, np.float32) if rows else np.empty((0, int(width)), np.float32)


class TextEmbedding(_Embedding, TextPipeline):
    def _results(
        self,
        inputs: list[Any],
        batch_size: int | None,
        /,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize_embeddings: bool = False,
    ) -> Iterable[Any]:
        start = self._prompt(prompt_name) if prompt is None else prompt
        if start and not self._settings.pools_prompt:
            raise ValueError("this model leaves a prompt out of its pooling, which oarlock cannot; give none")
        rows = self._tokenizer.tokens([f"{start}{as_text(one)}" for one in inputs])
        vectors = np.array([one for (one,) in self._outputs(rows, batch_size)])
        if normalize_embeddings:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _prompt(self, name: str | None) -> str:
        name, prompts = name or self._settings.default_prompt, self._settings.prompts
        if name is not None and name not in prompts:
            raise ValueError(f"the model has no prompt {name!r}, only {list(prompts)}; give one as `prompt`")
        return "" if name is None else prompts[name]


class ImageEmbedding(_Embedding, ImagePipeline):
    def _results(self, inputs: list[Any], batch_size: int | None, /) -> Iterable[Any]:
        return self._outputs(inputs, batch_size)
