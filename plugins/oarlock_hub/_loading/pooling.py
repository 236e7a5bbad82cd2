"""From a transformer's states to one embedding, as sentence-transformers' `modules.json` describes it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock import nn

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock import Tensor
    from oarlock_hub._loading.repository import Repository

_FLAGS = {  # as older files name the modes, in the order in which their results are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[], nn.Layer]] = {
    "Identity": nn.Identity,
    "Tanh": nn.Tanh,
    "ReLU": nn.ReLU,
    "GELU": nn.GELU,
    "Sigmoid": nn.Sigmoid,
}


def _kind(module: dict[str, Any]) -> str:
    package, _, name = str(module.get("type")).rpartition(".")
    return name if package.split(".")[0] == "sentence_transformers" else str(module.get("type"))


class Head:
    """A model without `modules.json` gets the mean of its states."""

    @staticmethod
    def pools(repository: Repository) -> bool:
        """Whether it is an embedding model of sentence-transformers. Any other kind of head is refused."""
        modules = repository.json("modules.json")
        kinds = list(map(_kind, modules))
        is_plain = re.fullmatch("(Transformer( Pooling( Dense| Normalize| Dropout)*)?)?", " ".join(kinds))
        if not is_plain or (modules and modules[0].get("path")):
            raise ValueError(
                f"{repository.name} has the modules {kinds}, and oarlock knows a Transformer in the top "
                "folder, followed by Pooling, Dense and Normalize. Give oarlock.hub.load a torch module with "
                "an input_spec"
            )
        return "Pooling" in kinds

    def __init__(self, repository: Repository) -> None:
        self._repository, self.modes, self.pools_prompt = repository, ["mean"], True
        self._modules = repository.json("modules.json")[1:] if self.pools(repository) else []
        for module in self._modules:
            if not re.fullmatch(r"\w[\w.-]*", module["path"]):
                raise ValueError(f"{repository.name} has a module at {module['path']!r}, outside its folder")
        if self._modules:
            config = self._config(self._modules.pop(0))
            modes = config.get("pooling_mode") or [
                _FLAGS[one] for one in _FLAGS if config.get(f"pooling_mode_{one}")
            ]
            self.modes = [modes] if isinstance(modes, str) else modes or self.modes
            self.pools_prompt = config.get("include_prompt", True)
        if unknown := set(self.modes) - set(_FLAGS.values()):
            raise ValueError(
                f"{repository.name} pools by {sorted(unknown)}; oarlock knows {list(_FLAGS.values())}"
            )
        self.normalizes = "Normalize" in map(_kind, self._modules[-1:])

    def _config(self, module: dict[str, Any]) -> Any:
        self._repository.fetch(name := f"{module['path']}/config.json")
        if not (config := self._repository.json(name)):
            raise FileNotFoundError(f"{self._repository.name} lacks {name}; copy or save the model again")
        return config

    def built(self) -> nn.Layer:
        """It takes the states, and the mask or `None`."""
        layers = {
            module["path"]: self._dense(module) if _kind(module) == "Dense" else _Normalize()
            for module in self._modules
            if _kind(module) != "Dropout"
        }
        width = self._repository.json("config_sentence_transformers.json").get("truncate_dim")
        return _Pooled(self.modes, layers, width)

    def _dense(self, module: dict[str, Any]) -> nn.Layer:
        import transformers.modeling_utils

        config, file = self._config(module), self._repository.weights(module["path"])
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        acts_elsewhere = config.get("module_input_name", "sentence_embedding") != "sentence_embedding"
        if file is None or activation not in _ACTIVATIONS or config.get("use_residual") or acts_elsewhere:
            raise ValueError(
                f"{self._repository.name}'s {module['path']} is not a plain Dense module with its weights. "
                "Give oarlock.hub.load a torch module with an input_spec"
            )
        state = transformers.modeling_utils.load_state_dict(str(file), weights_only=True)
        linear = nn.Linear(
            config["in_features"], config["out_features"], bias_attr=None if "linear.bias" in state else False
        )
        linear.set_state_dict(
            {key.removeprefix("linear."): one.float().numpy().T for key, one in state.items()}
        )
        return nn.Sequential(("linear", linear), ("activation", _ACTIVATIONS[activation]()))


class _Normalize(nn.Layer):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, axis=-1)


class _Pooled(nn.Layer):
    def __init__(self, modes: list[str], layers: dict[str, nn.Layer], width: int | None) -> None:
        super().__init__()
        self._modes, self._width = modes, width
        for name, layer in layers.items():
            self.add_sublayer(name.replace(".", "_"), layer)

    def forward(self, states: Tensor, mask: Tensor | None) -> Tensor:
        real = (
            oarlock.ones_like(states[:, :, :1]) if mask is None else mask.astype(states.dtype).unsqueeze(-1)
        )
        parts = [_pooled(mode, states, real) for mode in self._modes]
        result = oarlock.concat(parts, -1) if len(parts) > 1 else parts[0]
        for layer in self.children():
            result = layer(result)
        return result if self._width is None else result[:, : self._width]


def _pooled(mode: str, states: Tensor, real: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return oarlock.where(real > 0, states, -1e9).max(1)
    if mode == "weightedmean":
        real = real * real.cumsum(1)
    elif mode == "lasttoken":
        real = real * (real.cumsum(1) == real.sum(1, keepdim=True)).astype(real.dtype)
    total = real.sum(1).clip(min=1e-9)
    return (states * real).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
