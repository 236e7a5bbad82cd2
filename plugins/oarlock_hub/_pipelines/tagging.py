"""A label for each token, and the entities that runs of them make."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock_hub._pipelines.base import TextPipeline, as_text, softmax
from oarlock_hub._texts import windows

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator

    from numpy.typing import NDArray

    from oarlock_hub._texts import Window

# A word's scores from its tokens'. The other two strategies label each token on its own.
_OF_WORDS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "first": lambda scores: scores[0],
    "average": lambda scores: scores.mean(0),
    "max": lambda scores: scores[scores.max(1).argmax()],
}
_STRATEGIES = ("none", "simple", *_OF_WORDS)


@attrs.frozen
class _Piece:
    """A token or a word."""

    text: str
    scores: NDArray[Any]
    start: int
    end: int
    index: int
    continues_word: bool


class TokenClassification(TextPipeline):
    truncates = False

    def _results(
        self,
        inputs: list[Any],
        batch_size: int | None,
        /,
        aggregation_strategy: str | None = None,
        ignore_labels: Collection[str] = ("O",),
        stride: int | None = None,
    ) -> Iterable[Any]:
        if (strategy := str(aggregation_strategy).lower()) not in _STRATEGIES:
            raise ValueError(f"aggregation_strategy is one of {_STRATEGIES}, not {aggregation_strategy!r}")
        texts: Any = [as_text(one) for one in inputs]
        encodings = self._tokenizer.encodings(texts)
        parts = [
            windows(one, 0, self._settings.max_length, stride or 0)[: 1 if stride is None else None]
            for one in encodings
        ]
        outputs = iter(self._outputs([window.tokens for own in parts for window in own], batch_size))
        for text, encoding, own in zip(texts, encodings, parts, strict=True):
            tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
            found = [
                entity
                for window, (logits,) in zip(own, outputs, strict=False)
                for entity in self._entities(list(self._pieces(text, tokens, window, logits)), strategy)
                if entity.get("entity", entity.get("entity_group")) not in ignore_labels
            ]
            yield _without_overlaps(found) if len(own) > 1 else found

    def _pieces(self, text: str, tokens: list[Any], window: Window, logits: NDArray[Any]) -> Iterator[_Piece]:
        library = self._tokenizer.library
        prefix = getattr(library.model, "continuing_subword_prefix", None)
        for at, scores in enumerate(softmax(logits[window.own])):
            number, (start, end) = tokens[window.first + at]
            if number == self._settings.unknown_id:
                token, continues = text[start:end], False
            else:
                token = library.id_to_token(number)
                is_joined = start > 0 and " " not in text[start - 1 : start + 1]
                continues = token.startswith(prefix) if prefix else is_joined
            yield _Piece(token, scores, start, end, window.own.start + at, continues)

    def _entities(self, pieces: list[_Piece], strategy: str) -> list[dict[str, Any]]:
        if strategy == "none":
            return [
                {"entity": self._label(one), "score": float(one.scores.max()), "index": one.index}
                | {"word": one.text, "start": one.start, "end": one.end}
                for one in pieces
            ]
        if strategy in _OF_WORDS:
            pieces = [
                attrs.evolve(
                    word[0],
                    text=self._joined(word),
                    scores=_OF_WORDS[strategy](np.stack([one.scores for one in word])),
                    end=word[-1].end,
                )
                for word in _runs(pieces, lambda _, piece: piece.continues_word)
            ]
        return [
            {
                "entity_group": self._label(run[0]).split("-", 1)[-1],
                "score": float(np.mean([one.scores.max() for one in run])),
                "word": self._joined(run),
                "start": run[0].start,
                "end": run[-1].end,
            }
            for run in _runs(pieces, self._continues_entity)
        ]

    def _continues_entity(self, before: _Piece, piece: _Piece) -> bool:
        """In the BIO scheme."""
        earlier, label = self._label(before), self._label(piece)
        kind = earlier[2:] if earlier.startswith(("B-", "I-")) else earlier
        return not label.startswith("B-") and label.removeprefix("I-") == kind

    def _label(self, piece: _Piece) -> str:
        return self.labels[piece.scores.argmax()]

    def _joined(self, pieces: list[_Piece]) -> str:
        return self._tokenizer.joined([one.text for one in pieces])


def _runs(pieces: list[_Piece], continues: Callable[[_Piece, _Piece], bool]) -> list[list[_Piece]]:
    starts = [at for at, piece in enumerate(pieces) if not (at and continues(pieces[at - 1], piece))]
    return [pieces[start:stop] for start, stop in itertools.pairwise([*starts, len(pieces)])]


def _without_overlaps(entities: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where two windows saw the same text, the longer entity stays, or else the surer."""
    kept: list[dict[str, Any]] = []
    for entity in sorted(entities, key=lambda one: one["start"]):
        rivals = [kept.pop()] if kept and entity["start"] < kept[-1]["end"] else []
        kept.append(max([*rivals, entity], key=lambda one: (one["end"] - one["start"], one["score"])))
    return kept
