"""The span of a context that answers a question."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_hub._pipelines.base import TextPipeline, as_text, softmax
from oarlock_hub._texts import windows

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from numpy.typing import NDArray

    from oarlock_hub._texts import Window

WINDOW, OVERLAP = 384, 128  # in tokens, as readers are trained on SQuAD
_SPARE_SPANS = 10  # looked at beyond twice those asked for, since several may come to the same words


class QuestionAnswering(TextPipeline):
    truncates = False

    def __call__(
        self, inputs: Any = None, context: Any = None, *, question: Any = None, **options: Any
    ) -> Any:
        inputs = inputs if question is None else question
        if context is not None and isinstance(inputs, str):
            inputs = {"question": inputs, "context": context}
        elif context is not None:
            questions = list(inputs)
            contexts = [context] * len(questions) if isinstance(context, str) else list(context)
            if len(contexts) != len(questions):
                raise ValueError(f"there are {len(questions)} questions, but {len(contexts)} contexts")
            inputs = zip(questions, contexts, strict=True)
        return super().__call__(inputs, **options)

    def _results(
        self,
        inputs: list[Any],
        batch_size: int | None,
        /,
        top_k: int | None = 1,
        max_answer_len: int = 15,
        max_seq_len: int = WINDOW,
        doc_stride: int | None = None,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> Iterable[Any]:
        pairs: list[Any] = [as_text(one, ("question", "context")) for one in inputs]
        if any(isinstance(one, str) for one in pairs):
            raise TypeError("each input needs a question and a context, as in answer(question=…, context=…)")
        length, count = min(max_seq_len, self._settings.max_length), top_k or 1
        overlap = min(OVERLAP, length // 2) if doc_stride is None else doc_stride
        encodings = self._tokenizer.encodings(pairs)
        parts = [windows(one, 1, length, overlap) for one in encodings]
        outputs = iter(self._outputs([window.tokens for own in parts for window in own], batch_size))
        for (_, context), encoding, own in zip(pairs, encodings, parts, strict=True):
            starts, ends = _edges(encoding, align_to_words)
            answers: dict[str, dict[str, Any]] = {}
            unanswered = 1.0
            for window, logits in zip(own, outputs, strict=False):
                opens, closes = (_chances(one, window) for one in logits)
                unanswered = min(unanswered, float(opens[0] * closes[0]))
                wanted = 2 * count + _SPARE_SPANS if align_to_words else count
                for first, last, score in _likeliest(opens[1:], closes[1:], max_answer_len, wanted):
                    start, end = starts[window.first + first], ends[window.first + last]
                    answer = {"score": 0.0, "start": start, "end": end, "answer": context[start:end]}
                    answers.setdefault(context[start:end].lower(), answer)["score"] += score
            ranked = list(answers.values())
            if handle_impossible_answer or not ranked:
                ranked.append({"score": unanswered, "start": 0, "end": 0, "answer": ""})
            ranked.sort(key=lambda one: -one["score"])
            yield ranked[0] if count == 1 else ranked[:count]


def _edges(encoding: Any, of_words: bool) -> tuple[list[int], list[int]]:
    """The characters at which each token, or its word, starts and ends."""
    offsets = encoding.offsets
    words: list[Any] = list(zip(encoding.sequence_ids, encoding.word_ids, strict=True))
    words = words if of_words else list(range(len(offsets)))
    starts = {word: start for word, (start, _) in zip(words[::-1], offsets[::-1], strict=True)}
    ends = {word: end for word, (_, end) in zip(words, offsets, strict=True)}
    return [starts[word] for word in words], [ends[word] for word in words]


def _chances(logits: NDArray[Any], window: Window) -> NDArray[Any]:
    """Of the first token, which stands for no answer, and then of the context's."""
    return softmax(np.concatenate([logits[:1], logits[window.own]]))


def _likeliest(
    opens: NDArray[Any], closes: NDArray[Any], longest: int, count: int
) -> Iterator[tuple[int, int, float]]:
    """Spans, as their first and last token and their score."""
    lasts = np.arange(len(opens))[:, None] + np.arange(min(longest, len(opens)))
    firsts, extents = np.nonzero(lasts < len(opens))
    scores = opens[firsts] * closes[firsts + extents]
    for at in np.argsort(-scores, kind="stable")[:count]:
        yield int(firsts[at]), int(firsts[at] + extents[at]), float(scores[at])
