"""A Hugging Face model as the source of a model: its published ONNX file, or else an export."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension.files import translate
from oarlock.extension.programs import eager_mode
from oarlock_hub import _serving
from oarlock_hub._loading import checking
from oarlock_hub._loading.describing import describe
from oarlock_hub._loading.exporting import exported
from oarlock_hub._loading.originals import in_torch, load_module, without_chatter
from oarlock_hub._loading.repository import OTHERWISE
from oarlock_hub._loading.scratch import Scratch
from oarlock_hub._loading.writing import HEAD, put_values, require_same_outputs, write_folder
from oarlock_hub._texts import CACHE, INPUTS

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from oarlock import Tensor
    from oarlock.jit import TranslatedLayer
    from oarlock.static import InputSpec
    from oarlock_hub._loading.describing import Description
    from oarlock_hub._loading.exporting import TorchModel
    from oarlock_hub._loading.repository import Repository


class PretrainedSource:
    """A `module` takes the place of the repository's weights."""

    def __init__(
        self,
        repository: Repository,
        module: Any = None,
        *,
        scratch: Scratch | None = None,
        keeps_weights: bool = False,
    ) -> None:
        self.name = f"{repository.name}@{repository.commit}" if repository.commit else repository.name
        self.file: Path | None = None
        self._repository, self._module, self._scratch = repository, module, scratch or Scratch()
        self._keeps_weights = keeps_weights

    @functools.cached_property
    def _description(self) -> Description:
        return describe(self._repository, self._module)

    def load(self) -> TranslatedLayer:
        with without_chatter(), eager_mode():
            return self._finished(self._checked() if self.file is None else oarlock.onnx.load(self.file))

    def as_folder(self) -> PretrainedSource:
        if self._repository.weights() is None:
            raise ValueError(f"{self.name} has no torch weights to put the zeros in; write an .oarlock file")
        return PretrainedSource(self._repository, keeps_weights=True)

    def save(self, layer: TranslatedLayer, path: Path) -> None:
        with without_chatter(), eager_mode():
            values = {name: one.numpy() for name, one in layer.state_dict().items()}
            original = self._in_torch()
            assert original is not None
            put_values(original, values)
            probes = self._probes(original.inputs, original)
            require_same_outputs(layer, probes, self._description.head, values)
            write_folder(self._repository, original, values, path)

    def _in_torch(self) -> TorchModel | None:
        description = self._description
        if self._module is None and self._repository.weights() is None:
            return None
        module = load_module(self._repository, description) if self._module is None else self._module
        return in_torch(module, description)

    def _checked(self) -> TranslatedLayer:
        """This also settles `file`."""
        original, may_be_published = self._in_torch(), self._module is None and not self._keeps_weights
        published = self._repository.published_onnx() if may_be_published else None
        if published is not None:
            try:
                layer, self.file = self._published(published, original), published
            except (IndexError, ValueError) as error:
                cause = " ".join(str(error).replace(str(published), "it").split())
                fault = f"the ONNX file of {self.name} cannot be used ({cause})"
                if original is None:
                    raise ValueError(f"{fault}, and it has no other weights") from error
                warnings.warn(f"{fault}, so the model is exported again", stacklevel=2)
            else:
                return layer
        if original is None:
            raise FileNotFoundError(f"{self.name} has no weights: no model.safetensors or onnx/model.onnx")
        probes = self._probes(original.inputs, original)
        file = self._scratch.path / "model.onnx"
        layer, self.file = exported(original, self.name, probes, file, self._keeps_weights), file
        return layer

    def _published(self, file: Path, original: TorchModel | None) -> TranslatedLayer:
        """Without an `original`, the file is its own source, as onnxruntime runs it."""
        layer = _with_usual_names(oarlock.onnx.load(file))
        largest = max(layer.state_dict().values(), key=lambda one: int(one.size), default=None)
        if largest is not None and largest.dtype != "float32":
            raise ValueError(f"it has weights in {largest.dtype.name}")
        names = {str(spec.name) for spec in layer.input_spec}
        if strange := [name for name in names - {*INPUTS, "pixel_values"} if not name.startswith(CACHE)]:
            raise ValueError(f"it has the input {strange[0]!r}")
        if missing := set(_serving.OUTPUTS[self._description.serving.task]) - set(layer.output_names):
            raise ValueError(f"it lacks the outputs {sorted(missing)}")
        if original is None:
            probes = self._probes(self._specs(layer), checking.in_onnxruntime(file, layer.output_names))
        else:  # each takes its own inputs, which the other may lack
            specs = {spec.name: spec for spec in (*self._specs(layer), *original.inputs)}
            probes = self._probes(list(specs.values()), original)
        checking.require_agreement(layer, probes)
        return layer

    def _probes(self, specs: Sequence[InputSpec], reference: checking.Reference) -> checking.Probes:
        serving = self._description.serving
        try:
            if serving.text is None:
                return checking.random_probes(specs, reference)
            return checking.text_probes(serving.text, specs, reference)
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.name} does not run as a model for {serving.task} ({error!r}). {OTHERWISE}"
            ) from error

    def _specs(self, layer: TranslatedLayer) -> list[InputSpec]:
        """A published file may leave free what the image settings fix."""
        if (image := self._description.serving.image) is None:
            return layer.input_spec
        return [oarlock.static.InputSpec(["batch", 3, *image.size], name="pixel_values")]

    def _finished(self, layer: TranslatedLayer) -> TranslatedLayer:
        """With only the task's outputs, pooled if they are states, and with what serving needs."""
        serving, head = self._description.serving, self._description.head
        names = _with_usual_names(layer).output_names
        kept = [*_serving.OUTPUTS[serving.task], *(one for one in names if one.startswith(checking.PRESENT))]
        inputs = [spec.name for spec in layer.input_spec]
        if head is not None:
            layer.add_sublayer(HEAD, pooling := head.built())

        def chosen(_: object, given: Sequence[Tensor], results: Any) -> Any:
            outputs = dict(zip(names, results if len(names) > 1 else [results], strict=True))
            if head is not None:
                return pooling(outputs[kept[0]], dict(zip(inputs, given, strict=True)).get("attention_mask"))
            return tuple(outputs[name] for name in kept) if len(kept) > 1 else outputs[kept[0]]

        layer.register_forward_post_hook(chosen)
        model = translate(layer, self._specs(layer), source=self.name)
        is_embedding = serving.task in (_serving.EMBEDDINGS, _serving.IMAGE_EMBEDDINGS)
        model.output_names = ["embedding"] if is_embedding else kept
        serving.store_in(model)
        return model


def _with_usual_names(layer: TranslatedLayer) -> TranslatedLayer:
    layer.output_names = [
        name.replace("token_embeddings", "last_hidden_state") for name in layer.output_names
    ]
    return layer
