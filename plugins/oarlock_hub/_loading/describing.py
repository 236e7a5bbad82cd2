"""What a repository's files say about a model: its task, its labels, and how its inputs are prepared."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import transformers

from oarlock_hub import _serving
from oarlock_hub._loading.pooling import Head
from oarlock_hub._loading.preprocessing import image_settings, text_settings
from oarlock_hub._loading.repository import LOCAL, OTHERWISE
from oarlock_hub._serving import Serving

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
            attrs.evolve(serving, image=image_settings(repository)), config, ["pixel_values"], None
        )
    text, inputs = text_settings(repository, config, task)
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
            f"{repository.name} needs code from its repository, which oarlock never runs. If you trust that, "
            "build the model in Python, and give oarlock.hub.load the module with an input_spec"
        )
    if stated.get("quantization_config"):
        raise ValueError(f"{repository.name} is quantized already; start from the original model")
    return transformers.AutoConfig.from_pretrained(repository.folder, **LOCAL)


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
            f"{name} is a {known[0]}, and oarlock knows those for {', '.join(_serving.OUTPUTS)}. {OTHERWISE}"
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
                raise ValueError(f"{repository.name} scores with {stated}, which oarlock lacks. {OTHERWISE}")
            return _serving.RERANKING, "none" if name == "Identity" else "sigmoid"
        if labels == ["LABEL_0"] and problem != "regression":
            return _serving.RERANKING, "sigmoid"
    if problem == "regression":
        return task, "none"
    return task, "sigmoid" if len(labels) == 1 or problem == "multi_label_classification" else "softmax"
