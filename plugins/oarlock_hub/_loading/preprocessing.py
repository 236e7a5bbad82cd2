"""A model's tokenizer or image processor as data, which is used only if it gives the same inputs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import transformers

from oarlock_hub import _serving
from oarlock_hub._images import pixels
from oarlock_hub._loading.repository import LOCAL, OTHERWISE
from oarlock_hub._missing import require
from oarlock_hub._serving import ImageSettings, TextSettings
from oarlock_hub._texts import Tokenizer

if TYPE_CHECKING:
    from oarlock_hub._loading.repository import Repository

_UNLIMITED = 1 << 20  # tokens; transformers writes a larger number for a tokenizer without a limit
_PROBE = "Who's rowing to Ærøskøbing,  at 5:30?"


def text_settings(repository: Repository, config: Any, task: str) -> tuple[TextSettings, list[str]]:
    from tokenizers import normalizers

    names = ("tokenizer.json", "vocab.*", "*.model")
    # Without these, transformers makes up a tokenizer that knows no words.
    if not any(any(repository.folder.glob(name)) for name in names):
        raise FileNotFoundError(
            f"{repository.name} has no tokenizer; save one in its folder with save_pretrained"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository.folder, **LOCAL)
    if (library := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError(
            f"{repository.name}'s tokenizer is written in Python, so no file can carry it. {OTHERWISE}"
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
        # BART's kind classifies by the last end token, and finds that for a whole batch at once.
        counted_id=config.eos_token_id if config.is_encoder_decoder else None,
        unknown_id=tokenizer.unk_token_id,
        truncation_side=tokenizer.truncation_side,
        prompts={name: one for name, one in (prompts.get("prompts") or {}).items() if one is not None},
        default_prompt=prompts.get("default_prompt_name"),
    )
    pair = _PROBE.lower(), _PROBE
    for got, wanted in zip(
        Tokenizer(settings).tokens([_PROBE, pair]), (tokenizer(_PROBE), tokenizer(*pair)), strict=True
    ):
        if got != (wanted["input_ids"], wanted.get("token_type_ids", got.types)):
            raise ValueError(f"{repository.name}'s tokenizer does part of its work in Python. {OTHERWISE}")
    return settings, list(tokenizer.model_input_names)


def image_settings(repository: Repository) -> ImageSettings:
    require("hub", "PIL")
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(repository.folder, **LOCAL)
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
                f"normalise to one size. {OTHERWISE}"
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
