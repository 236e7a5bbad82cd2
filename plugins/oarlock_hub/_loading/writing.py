"""A model's folder again, with other values in its safetensors."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from safetensors.numpy import save_file

import oarlock
from oarlock.extension.files import copy_permissions
from oarlock_hub._loading.checking import require_agreement
from oarlock_hub._loading.repository import CONFIG, DESCRIPTIONS

if TYPE_CHECKING:
    from oarlock.jit import TranslatedLayer
    from oarlock_hub._loading.checking import Arrays, Probes
    from oarlock_hub._loading.exporting import TorchModel
    from oarlock_hub._loading.pooling import Head
    from oarlock_hub._loading.repository import Repository

HEAD = "head"


def put_values(original: TorchModel, values: Arrays) -> None:
    for name, tensor in original.module.state_dict().items():
        if name in values and values[name].shape == tuple(tensor.shape):
            tensor.copy_(torch.from_numpy(np.array(values[name])))


def require_same_outputs(layer: TranslatedLayer, probes: Probes, head: Head | None, values: Arrays) -> None:
    """`probes` come from torch, once it has the values. They show that each has found its place there."""
    results = [list(outputs.values()) for _, outputs in probes]
    if head is not None:
        pooling = head.built()
        pooling.set_state_dict({name: values[f"{HEAD}.{name}"] for name in pooling.state_dict()})
        for (feed, _), own in zip(probes, results, strict=True):
            mask = oarlock.to_tensor(feed["attention_mask"]) if "attention_mask" in feed else None
            own[0] = pooling(oarlock.to_tensor(own[0]), mask).numpy()
    named = (dict(zip(layer.output_names, own, strict=True)) for own in results)
    try:
        require_agreement(layer, [(feed, own) for (feed, _), own in zip(probes, named, strict=True)])
    except ValueError as error:
        raise ValueError(
            f"nothing was written, since transformers would give other outputs ({error}); write an "
            ".oarlock file"
        ) from error


def write_folder(repository: Repository, original: TorchModel, values: Arrays, path: Path) -> None:
    """`path` appears whole or not at all. It gets none of the repository's ONNX files, which are outdated."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    (draft := target.with_name(f".{os.urandom(8).hex()}.tmp")).mkdir()
    try:
        if target.exists():
            copy_permissions(target, draft)
        repository.fetch("chat_template.*", "LICENSE*")
        for pattern in (*DESCRIPTIONS, "chat_template.*", "LICENSE*"):
            for file in filter(Path.is_file, repository.folder.glob(pattern)):
                (copy := draft / file.relative_to(repository.folder)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
        if repository.commit:
            original.module.config.pruned_from = f"{repository.name}@{repository.commit}"
        original.module.save_pretrained(draft)
        for name in values:  # the Dense modules of sentence-transformers
            if name.startswith(f"{HEAD}.") and name.endswith(".linear.weight"):
                stem = name.removesuffix("linear.weight")
                own = {
                    key.removeprefix(stem): one.T.copy()
                    for key, one in values.items()
                    if key.startswith(stem)
                }
                save_file(own, draft / stem.split(".")[1] / "model.safetensors")
        for file in draft.rglob("*.safetensors"):  # which their writer makes private, whatever the umask
            shutil.copymode(draft / CONFIG, file)
        draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
