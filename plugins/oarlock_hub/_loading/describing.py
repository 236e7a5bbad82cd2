"""What a repository's files say about a model: its task, its labels, and how its inputs are prepared."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import transformers

from oarlock_hub import _serving
from oarlock_hub._images import pixels
from oarlock_hub._loading.pooling import Head
from oarlock_hub._missing import require
from oarlock_hub._serving import ImageSettings, Serving, TextSettings

if TYPE_CHECKING:
    from oarlock_hub._loading.repository import Repository

_TASKS = {
    "ForSequenceClassification": _serving.TEXT_CLASSIFICATION,
    "ForTokenClassification": _serving.TOKEN_CLASSIFICATION,
    "ForQuestionAnswering": _serving.QUESTION_ANSWERING,
    "ForImageClassification": _serving.IMAGE_CLASSIFICATION,
    "ForCausalLM": _serving.TEXT_GENERATION,
    "LMHeadModel": _serving.TEXT_GENERATION,
    "ForMaskedLM": _serving.EMBEDDINGS,
    "ForPreTraining": _serving.EMBEDDINGS,
    "Model": _serving.EMBEDDINGS,
}
_LABELLED = (_serving.TEXT_CLASSIFICATION, _serving.TOKEN_CLASSIFICATION, _serving.IMAGE_CLASSIFICATION)
_UNLIMITED = 1 << 20  # tokens; transformers writes a larger number for a tokenizer without a limit
_LOCAL = {"trust_remote_code": False, "local_files_only": True}
_OTHERWISE = "Build it in Python, and give oarlock.hub.load the module with an input_spec"


@attrs.frozen
class Description:
    """
    Attributes:
        inputs: The names of those that its tokenizer or image processor makes.
        head: For text embeddings, what follows the transformer.
    """

    serving: Serving
    config: Any
    inputs: list[str]
    head: Head | None


def describe(repository: Repository, module: Any = None) -> Description:
    """Of the repository's own model, or of a `module` that was made from it."""
    config = _config(repository) if module is None else module.config
    names = config.architectures if module is None else [one.__name__ for one in type(module).__mro__[:-1]]
    has_images = any(repository.json(name) for name in ("preprocessor_config.json", "processor_config.json"))
    if config.model_type == "timm_wrapper":  # whose config names no class
        has_images, names = True, names or ["ForImageClassification" if config.num_labels else "Model"]
    task = _task(
        repository.name, names or ["Model"], config, has_images, module is None and Head.pools(repository)
    )
    labels = [str(config.id2label[at]) for at in range(config.num_labels)] if task in _LABELLED else []
    task, activation = _scoring(repository, task, config, labels)
    serving = Serving(
        task=task, source=repository.name, revision=repository.commit, labels=labels, activation=activation
    )
    if task in (_serving.IMAGE_CLASSIFICATION, _serving.IMAGE_EMBEDDINGS):
        return Description(
            attrs.evolve(serving, image=_image_settings(repository)), config, ["pixel_values"], None
        )
    text, inputs = _text_settings(repository, config, task)
    head = Head(repository) if task == _serving.EMBEDDINGS else None
    if head is not None:
        text = attrs.evolve(text, pools_prompt=head.pools_prompt)
        serving = attrs.evolve(serving, pooling=head.modes, normalize=head.normalizes)
    return Description(attrs.evolve(serving, text=text), config, inputs, head)


def _config(repository: Repository) -> Any:
    stated = repository.json("config.json")
    is_known = all(hasattr(transformers, name) for name in stated.get("architectures") or ["?"])
    if stated.get("auto_map") and not is_known:
        raise ValueError(
            f"{repository.name} needs code from its repository, which oarlock never runs. If you trust it: "
            f"{_OTHERWISE.lower()}"
        )
    if stated.get("quantization_config"):
        raise ValueError(f"{repository.name} is quantized already; start from the original model")
    return transformers.AutoConfig.from_pretrained(repository.folder, **_LOCAL)


def _task(name: str, architectures: list[str], config: Any, has_images: bool, is_pooled: bool) -> str:
    if is_pooled:
        return _serving.EMBEDDINGS
    known = [one for one in architectures if hasattr(transformers, one)] or architectures
    task = next(
        (task for ending, task in _TASKS.items() if known[0].removesuffix("WithTeacher").endswith(ending)),
        None,
    )
    if task == _serving.EMBEDDINGS and (config.is_encoder_decoder or hasattr(config, "text_config")):
        task = None
    if task is None:
        raise ValueError(
            f"{name} is a {known[0]}, and oarlock knows those for {', '.join(_serving.OUTPUTS)}. {_OTHERWISE}"
        )
    return _serving.IMAGE_EMBEDDINGS if task == _serving.EMBEDDINGS and has_images else task


def _scoring(repository: Repository, task: str, config: Any, labels: list[str]) -> tuple[str, str]:
    """The task, now that a reranker is told from a classifier, and its activation."""
    if task not in (_serving.TEXT_CLASSIFICATION, _serving.IMAGE_CLASSIFICATION):
        return task, "softmax" if labels else "none"
    problem = getattr(config, "problem_type", None)
    stated = (
        repository.json("config_sentence_transformers.json").get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if task == _serving.TEXT_CLASSIFICATION and len(labels) == 1:
        if stated:
            name = stated.rpartition(".")[2]
            if name not in ("Identity", "Sigmoid"):
                raise ValueError(f"{repository.name} scores with {stated}, which oarlock lacks. {_OTHERWISE}")
            return _serving.RERANKING, "none" if name == "Identity" else "sigmoid"
        if labels == ["LABEL_0"] and problem != "regression":
            return _serving.RERANKING, "sigmoid"
    if problem == "regression":
        return task, "none"
    return task, "sigmoid" if len(labels) == 1 or problem == "multi_label_classification" else "softmax"


def _text_settings(repository: Repository, config: Any, task: str) -> tuple[TextSettings, list[str]]:
    from tokenizers import normalizers

    names = ("tokenizer.json", "vocab.*", "*.model")
    # Without these, transformers makes up a tokenizer that knows no words.
    if not any(any(repository.folder.glob(name)) for name in names):
        raise FileNotFoundError(
            f"{repository.name} has no tokenizer; save one in its folder with save_pretrained"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository.folder, **_LOCAL)
    if (library := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError(
            f"{repository.name}'s tokenizer is written in Python, so no file can carry it. {_OTHERWISE}"
        )
    own: Any = next(
        filter(None, (repository.json(one.name) for one in repository.folder.glob("sentence_*_config.json"))),
        {},
    )
    if own.get("do_lower_case"):
        library.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [library.normalizer])]
        )
    positions = getattr(config, "max_position_embeddings", None) or _UNLIMITED
    if positions % 8 == 2:  # RoBERTa's kind starts counting after the padding's id
        positions -= 2
    prompts = repository.json("config_sentence_transformers.json")
    pad_id = tokenizer.pad_token_id
    if task == _serving.TEXT_GENERATION:
        pad_id = pad_id or 0
    elif "attention_mask" not in tokenizer.model_input_names:
        pad_id = None
    elif (
        task in (_serving.TEXT_CLASSIFICATION, _serving.RERANKING)
        and getattr(config, "pad_token_id", None) is not None
    ):
        pad_id = config.pad_token_id  # by which a decoder finds the last token
    settings = TextSettings(
        tokenizer=library.to_str(),
        max_length=min(
            own.get("max_seq_length") or tokenizer.model_max_length,
            positions if positions > 0 else _UNLIMITED,
        ),
        pad_id=pad_id,
        unknown_id=tokenizer.unk_token_id,
        truncation_side=tokenizer.truncation_side,
        prompts={name: one for name, one in (prompts.get("prompts") or {}).items() if one is not None},
        default_prompt=prompts.get("default_prompt_name"),
    )
    return settings, list(tokenizer.model_input_names)


def _image_settings(repository: Repository) -> ImageSettings:
    """They are used only if they give the processor's own values."""
    require("hub", "PIL")
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(repository.folder, **_LOCAL)
    noise = np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8)
    images = [
        Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC) for size in ((501, 334), (190, 277))
    ]
    wanted = [np.asarray(processor(one, return_tensors="pt")["pixel_values"][0]) for one in images]
    settings = _stated_settings(processor.to_dict(), list(wanted[0].shape[-2:]))
    # torchvision's resizing rounds a little differently from Pillow's.
    level = settings.rescale / min(settings.std)
    for image, one in zip(images, wanted, strict=True):
        if (got := pixels(image, settings)).shape != one.shape or not np.abs(got - one).mean() < level / 2:
            raise ValueError(
                f"{repository.name}'s {type(processor).__name__} does more than to resize, crop and "
                f"normalise to one size. {_OTHERWISE}"
            )
    return settings


def _stated_settings(stated: dict[str, Any], size: list[int]) -> ImageSettings:
    if timm := stated.get("data_config"):
        sides = [math.floor(one / timm["crop_pct"]) for one in size]
        return ImageSettings(
            resize=sides if timm.get("crop_mode") == "squash" else sides[:1],
            resample={"nearest": 0, "lanczos": 1, "bilinear": 2}.get(timm["interpolation"], 3),
            size=size,
            rounds_margins=True,
            rescale=1 / 255,
            mean=list(timm["mean"]),
            std=list(timm["std"]),
        )
    sizes = stated.get("size") or {}
    resize = (
        [sizes["height"], sizes["width"]] if sizes.get("height") else [sizes.get("shortest_edge") or size[0]]
    )
    if share := stated.get("crop_pct"):  # ConvNeXt's kind, which squashes large images in place of cropping
        resize = size if resize[0] >= 384 else [int(one / share) for one in resize]
    normalizes = stated.get("do_normalize")
    return ImageSettings(
        resize=resize,
        resample=int(stated.get("resample", 2)),
        size=size,
        rescale=stated["rescale_factor"] if stated.get("do_rescale") else 1,
        mean=np.ravel(stated["image_mean"] if normalizes else 0).tolist(),
        std=np.ravel(stated["image_std"] if normalizes else 1).tolist(),
        is_bgr=bool(stated.get("do_flip_channel_order")),
    )
