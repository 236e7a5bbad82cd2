"""What a model file carries for serving, in its metadata. docs/formats.md is the specification."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import attrs

if TYPE_CHECKING:
    from oarlock.jit import TranslatedLayer

KEY, VERSION = "serving", 1

EMBEDDINGS, RERANKING, TEXT_CLASSIFICATION = "embeddings", "reranking", "text-classification"
TOKEN_CLASSIFICATION, QUESTION_ANSWERING = "token-classification", "question-answering"
IMAGE_CLASSIFICATION, IMAGE_EMBEDDINGS = "image-classification", "image-embeddings"
TEXT_GENERATION = "text-generation"

OUTPUTS = {
    EMBEDDINGS: ("last_hidden_state",),
    RERANKING: ("logits",),
    TEXT_CLASSIFICATION: ("logits",),
    TOKEN_CLASSIFICATION: ("logits",),
    QUESTION_ANSWERING: ("start_logits", "end_logits"),
    IMAGE_CLASSIFICATION: ("logits",),
    IMAGE_EMBEDDINGS: ("pooler_output",),
    TEXT_GENERATION: ("logits",),
}
"""For each task, which of transformers' outputs it needs."""


class SampleError(ValueError):
    """One text or image cannot be answered, though the others can."""


@attrs.frozen(kw_only=True)
class TextSettings:
    """
    Attributes:
        tokenizer: The text of a `tokenizer.json`.
        pad_id: `None` if texts cannot be padded, so that only those of one length share a batch.
        counted_id: A token that the texts of a batch must have equally often.
        default_prompt: The key in `prompts` of what goes before each text.
        pools_prompt: Whether a prompt's tokens count in the pooling.
    """

    tokenizer: str = attrs.field(repr=False)
    max_length: int
    pad_id: int | None
    counted_id: int | None = None
    unknown_id: int | None = None
    truncation_side: str = "right"
    prompts: dict[str, str] = attrs.field(factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True


@attrs.frozen(kw_only=True)
class ImageSettings:
    """An image is resized, cropped to `size` around its centre, multiplied by `rescale` and normalised.

    Attributes:
        resize: Its height and width, or only its shorter side.
        resample: Pillow's number for the filter.
        rounds_margins: Whether an odd margin is halved to the nearest even number, and not down.
    """

    resize: list[int]
    resample: int
    size: list[int]
    rounds_margins: bool = False
    rescale: float
    mean: list[float]
    std: list[float]
    is_bgr: bool = False


@attrs.frozen(kw_only=True)
class Serving:
    """`pooling` and `normalize` describe the end of the graph, which has them built in.

    Attributes:
        activation: What turns logits into scores: "softmax", "sigmoid" or "none".
    """

    task: str
    source: str
    revision: str | None = None
    labels: list[str] = attrs.field(factory=list)
    activation: str = "none"
    pooling: list[str] = attrs.field(factory=list)
    normalize: bool = False
    text: TextSettings | None = None
    image: ImageSettings | None = None

    def store_in(self, model: TranslatedLayer) -> None:
        model.metadata[KEY] = {"version": VERSION, **attrs.asdict(self)}

    @classmethod
    def of(cls, model: TranslatedLayer) -> Self:
        if KEY not in model.metadata:
            raise ValueError(
                "this model has no tokenizer and no image settings, so it takes only arrays. For texts and "
                "images, start from its Hugging Face name or folder"
            )
        try:
            fields: dict[str, Any] = dict(model.metadata[KEY])
            if (version := fields.pop("version")) > VERSION:
                raise ValueError(f"the model's serving data has version {version}; upgrade oarlock")
            text, image = fields.pop("text"), fields.pop("image")
            return cls(**fields, text=text and TextSettings(**text), image=image and ImageSettings(**image))
        except (KeyError, TypeError) as error:
            raise ValueError(f"the model's serving data is damaged ({error!r}); compress it again") from error
