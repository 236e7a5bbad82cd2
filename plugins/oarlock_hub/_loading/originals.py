"""A repository's model in transformers, with tensors for all its inputs and outputs."""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING, Any

import torch
import transformers

from oarlock.static import InputSpec
from oarlock_hub import _serving
from oarlock_hub._loading.checking import PRESENT
from oarlock_hub._loading.exporting import TorchModel
from oarlock_hub._loading.repository import LOCAL
from oarlock_hub._texts import CACHE, INPUTS

if TYPE_CHECKING:
    from collections.abc import Container, Iterator

    from oarlock_hub._loading.describing import Description
    from oarlock_hub._loading.repository import Repository

_CLASSES = {
    _serving.RERANKING: "AutoModelForSequenceClassification",
    _serving.TEXT_CLASSIFICATION: "AutoModelForSequenceClassification",
    _serving.TOKEN_CLASSIFICATION: "AutoModelForTokenClassification",
    _serving.QUESTION_ANSWERING: "AutoModelForQuestionAnswering",
    _serving.IMAGE_CLASSIFICATION: "AutoModelForImageClassification",
    _serving.TEXT_GENERATION: "AutoModelForCausalLM",
}
_TEXT_AXES = ["batch", "sequence"]


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
    """transformers reports on loading, and whatever matters in that becomes an error here."""
    logging = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def load_module(repository: Repository, description: Description) -> Any:
    config, task = description.config, description.serving.task
    if task in _CLASSES:
        makers = [getattr(transformers, _CLASSES[task])]
    else:  # with any head that it has weights for, which a folder that is written must keep
        makers = [getattr(transformers, (config.architectures or ["?"])[0], None), transformers.AutoModel]
    for maker in filter(None, makers):
        module, absent = _from_pretrained(maker, repository)
        if not (missing := [key for key in absent if task != _serving.EMBEDDINGS or "pooler." not in key]):
            return module
    raise ValueError(
        f"{repository.name} lacks the weights {missing[:3]}, which would be random; fine-tune it, and save "
        "all of it"
    )


def _from_pretrained(maker: Any, repository: Repository) -> tuple[Any, list[str]]:
    """The module, and the weights that its files lack."""
    options = LOCAL | {"dtype": "float32", "weights_only": True}
    # Naming the implementations also keeps a config from asking for a kernel off the Hub, which is code.
    options |= {"output_loading_info": True, "experts_implementation": "eager"}
    try:
        try:
            module, report = maker.from_pretrained(repository.folder, attn_implementation="sdpa", **options)
        except ValueError:
            module, report = maker.from_pretrained(repository.folder, attn_implementation="eager", **options)
    except ImportError:
        raise
    except Exception as error:  # damaged files raise whatever their readers do
        raise ValueError(f"transformers cannot load {repository.name}: {error}") from error
    return module, sorted(report["missing_keys"])


def in_torch(module: Any, description: Description) -> TorchModel:
    serving = description.serving
    has_spare_head = serving.task not in _CLASSES and isinstance(
        module.base_model, transformers.PreTrainedModel
    )
    part = module.base_model if has_spare_head else module
    accepted = inspect.signature(part.forward).parameters
    options = {"return_dict": True} | ({"use_cache": False} if "use_cache" in accepted else {})

    def call(inputs: dict[str, Any]) -> dict[str, Any]:
        result = part(**inputs, **options)
        if serving.task == _serving.IMAGE_EMBEDDINGS:
            pooled = result.get("pooler_output")
            return {
                "pooler_output": result["last_hidden_state"][:, 0] if pooled is None else pooled.flatten(1)
            }
        return {name: result[name] for name in _serving.OUTPUTS[serving.task]}

    if serving.image is not None:
        return TorchModel(module, call, [InputSpec(["batch", 3, *serving.image.size], name="pixel_values")])
    if serving.task == _serving.TEXT_GENERATION:
        return _decoder(module, accepted)
    names = [name for name in INPUTS if name in description.inputs and name in accepted]
    return TorchModel(module, call, [InputSpec(_TEXT_AXES, "int64", name) for name in names])


def _decoder(module: Any, accepted: Container[str]) -> TorchModel:
    """Its cache of keys and values goes in and comes out, under the names that Optimum gives them."""
    keyword = "cache" if "cache" in accepted else "past_key_values"  # transformers has renamed it

    def by_name(cache: Any, prefix: str) -> dict[str, Any]:
        return {
            f"{prefix}{at}.{name}": tensor
            for at, layer in enumerate(cache.layers)
            for name, tensor in (("key", layer.keys), ("value", layer.values))
        }

    def call(inputs: dict[str, Any]) -> dict[str, Any]:
        past = [one for name, one in inputs.items() if name.startswith(CACHE)]
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        others = {name: one for name, one in inputs.items() if not name.startswith(CACHE)}
        logits = module(**others, **{keyword: cache}, use_cache=True).logits
        return {"logits": logits} | by_name(cache, PRESENT)

    with torch.no_grad():
        results = module(torch.ones(1, 2, dtype=torch.int64), use_cache=True).values()
    cache = next((one for one in results if isinstance(one, transformers.Cache)), None)
    if not all(getattr(one, "keys", None) is not None for one in getattr(cache, "layers", [None])):
        raise ValueError(
            f"a {type(module).__name__} keeps more than keys and values, which oarlock cannot export"
        )
    inputs = [
        InputSpec(_TEXT_AXES, "int64", "input_ids"),
        InputSpec(["batch", "total"], "int64", "attention_mask"),
        *[InputSpec(_TEXT_AXES, "int64", "position_ids")] * ("position_ids" in accepted),
        *(
            InputSpec(["batch", one.shape[1], "past", one.shape[3]], name=name)
            for name, one in by_name(cache, CACHE).items()
        ),
    ]
    return TorchModel(module, call, inputs)
