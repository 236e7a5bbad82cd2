"""`oarlock.hub.load` and `oarlock.pipeline`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock.extension.files import open_model
from oarlock_hub._pipelines import PIPELINES
from oarlock_hub._serving import Serving

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.jit import TranslatedLayer
    from oarlock_hub._pipelines.base import Pipeline


def load(
    model: object, *, revision: str | None = None, input_spec: Sequence[Any] | None = None
) -> TranslatedLayer:
    """A Hugging Face model or a torch module as a loaded model, once that has given the same outputs.

    Args:
        model: A name on the Hub, a folder from `save_pretrained`, or a torch module.
        revision: With a name: a branch, tag or commit. `NAME@REVISION` says the same.
        input_spec: An `InputSpec` or an example for each argument of a torch module. A model from
            transformers or sentence-transformers needs none, and without it keeps its tokenizer.
    """
    from oarlock_hub._loading.sources import source_of

    source = source_of(model, input_spec, revision)
    if source is None:
        raise ValueError(
            f"{model!r} is not a Hugging Face name, a model's folder or a torch module. For a file, use "
            "oarlock.jit.load or oarlock.onnx.load"
        )
    return source.load()


def pipeline(model: object, **defaults: Any) -> Pipeline:
    """A function from texts or images to the model's answers, for the task that the model was made for.

    Args:
        model: A file made from a Hugging Face model, such a model once loaded, or whatever `load` takes.
        defaults: Options for every call, such as `top_k`.
    """
    layer = open_model(model).load()
    serving = Serving.of(layer)
    if serving.task not in PIPELINES:
        raise ValueError(
            f"there is no pipeline for {serving.task}, only for {', '.join(PIPELINES)}; run this model with "
            "oarlock.jit.load"
        )
    return PIPELINES[serving.task](layer, serving, defaults)
