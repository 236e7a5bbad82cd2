"""Comparing a loaded model with its source, on inputs of several shapes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_hub._texts import CACHE, Tokenizer, padded

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from pathlib import Path

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock.static import InputSpec
    from oarlock_hub._serving import TextSettings

    Arrays = dict[str, NDArray[Any]]
    Probes = list[tuple[Arrays, Arrays]]  # inputs, and the outputs that are right for them
    Reference = Callable[[Arrays], Arrays]

PRESENT = "present."
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 2e-2  # of an output's norm
_LONGEST_PROBE = 300  # tokens: more than the local attention windows of encoders
_SENTENCE = "Two rowers left the harbour of Bergen at dawn, and by noon the wind had turned against them. "
_TEXTS: list[list[Any]] = [
    [_SENTENCE[:40], _SENTENCE[:22]],
    [("Who left?", _SENTENCE), ("Yes.", "No."), (_SENTENCE, _SENTENCE[:22])],
    [_SENTENCE * 20],
]
_FREE_SIZES = ((2, 32), (3, 64))  # of a first axis, and of any other


def text_probes(settings: TextSettings, specs: Sequence[InputSpec], reference: Reference) -> Probes:
    """Inputs and outputs: padded and not, short and long, and for a decoder, with a cache and without."""
    tokenizer = Tokenizer(settings, min(settings.max_length, _LONGEST_PROBE))
    groups = _TEXTS if settings.pad_id is not None else [[own[0]] * len(own) for own in _TEXTS]
    feeds = [padded(tokenizer.tokens(texts), specs, settings.pad_id) for texts in groups]
    if any(name.startswith(CACHE) for name in feeds[0]):
        start = padded(Tokenizer(settings, 5).tokens([_SENTENCE] * 2), specs, settings.pad_id)
        feeds[:0] = [_continued(start, reference(start), count) for count in (3, 1)]
    return [(feed, reference(feed)) for feed in feeds]


def _continued(feed: Arrays, outputs: Arrays, count: int) -> Arrays:
    past = feed["input_ids"].shape[1]
    step = {
        name: outputs[name.replace(CACHE, PRESENT)] if name.startswith(CACHE) else one[:, :count]
        for name, one in feed.items()
    }
    step["attention_mask"] = np.ones_like(feed["attention_mask"], shape=(2, past + count))
    return step | {name: step[name] + past for name in {"position_ids"} & set(step)}


def random_probes(specs: Sequence[InputSpec], reference: Reference) -> Probes:
    """Integers are 0 and 1, which any table has rows for."""
    random, feeds = np.random.default_rng(0), []
    for first, other in _FREE_SIZES:
        sizes = {size: other if axis else first for spec in specs for axis, size in enumerate(spec.shape)}
        feed = {}
        for spec in specs:
            shape = [size if isinstance(size, int) else sizes[size] for size in spec.shape]
            values = random.standard_normal(shape) if spec.dtype.kind == "f" else random.random(shape) < 0.8
            feed[str(spec.name)] = np.asarray(values, spec.dtype)
        feeds.append(feed)
    return [(feed, reference(feed)) for feed in feeds]


def in_onnxruntime(file: Path, names: Sequence[str]) -> Reference:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def require_agreement(layer: TranslatedLayer, probes: Probes) -> None:
    for feed, wanted in probes:
        own = {str(one.name): feed[str(one.name)].astype(one.dtype) for one in layer.input_spec}
        results = dict(zip(layer.output_names, layer.plan()(own), strict=True))
        for name, right in wanted.items():
            if (got := results.get(name)) is None or got.shape != right.shape:
                raise ValueError(f"it lacks the output {name!r} in the shape {list(right.shape)}")
            tolerance = _TOLERANCE if right.itemsize > 2 else _TOLERANCE_IN_16_BITS
            if not (error := _error(got, right, feed.get("attention_mask"))) <= tolerance:
                shapes = [list(one.shape) for one in feed.values()][:3]
                raise ValueError(f"its {name!r} is off by {error:.2%} for inputs of the shapes {shapes}")


def _error(got: NDArray[Any], right: NDArray[Any], mask: NDArray[Any] | None) -> float:
    if mask is not None and right.shape[:2] == mask.shape:  # what stands at the padding means nothing
        got, right = got[mask != 0], right[mask != 0]
    got, right = got.astype(np.float64), right.astype(np.float64)
    differs = (got != right) & ~(np.isnan(got) & np.isnan(right))
    norm = np.linalg.norm(right[np.isfinite(right)])
    return float(np.linalg.norm(got[differs] - right[differs]) / (norm or 1))
