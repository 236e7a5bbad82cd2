"""A torch module as the source of a model."""

from __future__ import annotations

import copy
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers

from oarlock.static import InputSpec
from oarlock_hub._loading.checking import random_probes
from oarlock_hub._loading.exporting import TorchModel, exported, flattened
from oarlock_hub._loading.originals import without_chatter
from oarlock_hub._loading.pretrained import PretrainedSource
from oarlock_hub._loading.repository import Repository
from oarlock_hub._loading.scratch import Scratch

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.jit import TranslatedLayer
    from oarlock_hookspecs import ModelSource


def module_source(module: Any, input_spec: Sequence[Any] | None) -> ModelSource:
    name = type(module).__name__
    if any(
        one.device.type != "cpu" or one.dtype in (torch.float16, torch.bfloat16)
        for one in module.parameters()
    ):
        module = copy.deepcopy(module).to("cpu", torch.float32)
    if input_spec is not None:
        return _ModuleSource(module, input_spec)
    if any(one.__module__.startswith("sentence_transformers.") for one in type(module).__mro__):
        scratch = Scratch()
        with without_chatter():
            module.save_pretrained(str(folder := scratch.path / name), create_model_card=False)
        return PretrainedSource(Repository.in_folder(folder), scratch=scratch)
    if isinstance(module, transformers.PreTrainedModel) and (origin := module.name_or_path):
        if Path(origin).is_dir():
            return PretrainedSource(Repository.in_folder(Path(origin)), module)
        return PretrainedSource(
            Repository.on_hub(origin, getattr(module.config, "_commit_hash", None)), module
        )
    raise ValueError(
        f"the inputs of this {name} are unknown; give an InputSpec or an example for each argument of "
        "forward(), as in input_spec=[oarlock.static.InputSpec([None, 784])]"
    )


class _ModuleSource:
    def __init__(self, module: Any, input_spec: Sequence[Any]) -> None:
        self._scratch = Scratch()
        self.name, self.file = type(module).__name__, self._scratch.path / "model.onnx"
        parameters = inspect.signature(module.forward).parameters
        names = [name for name, one in parameters.items() if one.kind == one.POSITIONAL_OR_KEYWORD]
        specs = [
            _spec(given, names[at] if at < len(names) else f"input_{at}")
            for at, given in enumerate(input_spec)
        ]
        by_name = all(spec.name in names for spec in specs)
        self._model = TorchModel(
            module, lambda inputs: flattened(module(**inputs) if by_name else module(*inputs.values())), specs
        )

    def load(self) -> TranslatedLayer:
        try:
            probes = random_probes(self._model.inputs, self._model)
        except (IndexError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"{self.name} does not run on inputs as input_spec has them ({error}); correct it, and "
                "give a number for each size that the module fixes"
            ) from error
        return exported(self._model, self.name, probes, self.file, keeps_weights=False)


def _spec(given: Any, name: str) -> InputSpec:
    """With a name for itself and for each free size. Unnamed ones are the same size along the same axis."""
    if not isinstance(given, InputSpec):
        array = given.detach().cpu().numpy() if isinstance(given, torch.Tensor) else np.asarray(given)
        given = InputSpec(array.shape, array.dtype)
    shape = [
        (f"size_{axis}" if axis else "batch") if size in (None, -1) else size
        for axis, size in enumerate(given.shape)
    ]
    return InputSpec(shape, given.dtype, given.name or name)
