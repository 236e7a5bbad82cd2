"""Texts as token ids, and those as a model's inputs."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_hub._missing import require
from oarlock_hub._serving import SampleError

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from numpy.typing import NDArray

    from oarlock.static import InputSpec
    from oarlock_hub._serving import TextSettings

Text = str | tuple[str, str]
CACHE = "past_key_values."
INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")

_TOKENS_IN_A_BATCH = 1024  # more no longer speeds the products up, and pushes activations out of the cache
_CALL_IN_TOKENS = 16  # what starting another batch costs


class Tokens(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int]


class Window(NamedTuple):
    """Tokens whose positions `own` hold the whole text's tokens from `first` on."""

    tokens: Tokens
    own: slice
    first: int


class Tokenizer:
    """Its settings never change after this, which makes it safe in threads."""

    def __init__(self, settings: TextSettings, max_length: int | None = None) -> None:
        require("serve", "tokenizers")
        import tokenizers

        if not hasattr(tokenizers.Tokenizer, "enable_truncation"):
            raise ImportError("this needs a version of tokenizers before 1: pip install 'oarlock[serve]'")
        try:
            self.library: Any = tokenizers.Tokenizer.from_str(settings.tokenizer)
        except Exception as error:  # it raises no narrower kind
            raise ValueError(f"the model's tokenizer cannot be read ({error}); upgrade tokenizers") from error
        self.library.no_padding()
        self.library.no_truncation()
        if max_length is not None:
            self.library.enable_truncation(max_length, direction=settings.truncation_side)

    def tokens(self, texts: Sequence[Text]) -> list[Tokens]:
        encodings = self.library.encode_batch_fast(_encodable(texts))
        return [Tokens(one.ids, one.type_ids) for one in encodings]

    def encodings(self, texts: Sequence[Text]) -> list[Any]:
        """With offsets, which take longer."""
        return list(self.library.encode_batch(_encodable(texts)))

    def joined(self, tokens: list[str]) -> str:
        decoder = self.library.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))


def _encodable(texts: Sequence[Text]) -> list[Text]:
    for at, text in enumerate(texts):
        try:
            "".join(text if isinstance(text, tuple) else [text]).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"text {at} is not valid Unicode ({error}); decode it again as UTF-8") from None
    return list(texts)


def windows(encoding: Any, sequence: int, max_length: int, overlap: int) -> list[Window]:
    """One of an encoding's texts in overlapping pieces, each with all the tokens around that text."""
    ids, types = encoding.ids, encoding.type_ids
    own = [at for at, which in enumerate(encoding.sequence_ids) if which == sequence]
    start, stop = (own[0], own[-1] + 1) if own else (len(ids), len(ids))
    room = max_length - (len(ids) - len(own))
    if len(ids) > max_length and room <= overlap:
        raise SampleError(
            f"a window of {max_length} tokens has room for {max(room, 0)} of the text, which must be more "
            f"than the stride of {overlap}; lower the stride, or shorten any question"
        )
    found = []
    for first in range(start, stop - overlap, room - overlap) if len(ids) > max_length else [start]:
        last = min(first + room, stop)
        parts = (one[:start] + one[first:last] + one[stop:] for one in (ids, types))
        found.append(Window(Tokens(*parts), slice(start, start + last - first), first))
    return found


def padded(rows: Sequence[Tokens], specs: Sequence[InputSpec], pad_id: int | None) -> dict[str, NDArray[Any]]:
    """A model's inputs, padded on the right. A decoder's cache is empty."""
    lengths = np.array([len(row.ids) for row in rows])
    real = np.arange(lengths.max(initial=1)) < lengths[:, None]
    feed = {}
    for spec in specs:
        name = str(spec.name)
        if name.startswith(CACHE):
            sizes = [size if isinstance(size, int) else 0 for size in spec.shape[1:]]
            feed[name] = np.zeros([len(rows), *sizes], spec.dtype)
        elif name == "attention_mask":
            feed[name] = real.astype(spec.dtype)
        elif name == "position_ids":
            feed[name] = (real * np.arange(real.shape[1])).astype(spec.dtype)
        else:
            is_ids = name == "input_ids"
            feed[name] = np.full(real.shape, (pad_id or 0) * is_ids, spec.dtype)
            parts = (row.ids if is_ids else row.types for row in rows)
            feed[name][real] = np.fromiter(itertools.chain.from_iterable(parts), spec.dtype)
    return feed


def by_length(rows: Sequence[Tokens], can_pad: bool, most: int | None) -> Iterator[list[int]]:
    """The rows' positions in batches, each of which ends when padding would cost more than a new one."""
    batch: list[int] = []
    longest = padding = 0
    for at in sorted(range(len(rows)), key=lambda at: -len(rows[at].ids)):
        padding += longest - len(rows[at].ids)
        is_full = len(batch) == most if most else (len(batch) + 1) * longest > _TOKENS_IN_A_BATCH
        if not batch or is_full or padding > _CALL_IN_TOKENS * can_pad:
            yield from [batch] * bool(batch)
            batch, longest, padding = [], len(rows[at].ids), 0
        batch.append(at)
    yield from [batch] * bool(batch)
