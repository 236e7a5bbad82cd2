"""The built-in click models. Their variables' names are stored in checkpoints, and must stay as they are."""

from __future__ import annotations

import abc
import math
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock import ParamAttr, Tensor, nn
from oarlock.extension import named
from oarlock.nn import functional, initializer
from oarlock_runner._config.values import Check, list_of, number, whole
from oarlock_runner._data.dataset import ID_COUNT
from oarlock_runner._models.base import ModelBase, Outputs

if TYPE_CHECKING:
    from oarlock.static import Program
    from oarlock_runner._models.inputs import Inputs

SETTINGS: Mapping[str, tuple[Check, Any]] = {
    "sparse_feature_number": (whole(1), ID_COUNT),
    "sparse_feature_dim": (whole(1), 9),
    "fc_sizes": (list_of(whole(1)), [512, 256, 128, 32]),
    "reg": (number, 0.0),
    "sparse_inputs_slots": (whole(1), None),
    "dense_input_dim": (whole(0), None),
}
WITHOUT_EFFECT = (
    "act",
    "distributed_embedding",
    "hidden1_units",
    "hidden2_units",
    "hidden3_units",
    "num_field",
)

# Most rows are seen seldom or never, so they start too small to drown what the others have learnt.
_SMALL = initializer.Uniform(-0.01, 0.01)
_ZERO = initializer.Constant(0)


def _called(name: str, tensor: Tensor) -> Tensor:
    """So that a config can name it."""
    naming: Callable[..., Tensor] = named(lambda: tensor)
    return naming(name=name)


def _linear(name: str, x: Tensor, size: int, first_values: initializer.Initializer | None = None) -> Tensor:
    result: Tensor = nn.Linear(int(x.shape[1]), size, ParamAttr(f"{name}.w", first_values), f"{name}.b")(x)
    return result


class _ClickModel(ModelBase):
    def net(self, inputs: Inputs, is_infer: bool) -> Outputs:
        dense_size = sum(math.prod(inputs[name].shape[1:]) for name in inputs.dense_slots)
        for key, found in (
            ("sparse_inputs_slots", len(inputs.sparse_slots) + 1),
            ("dense_input_dim", dense_size),
        ):
            if self._setting(key) not in (None, found):
                raise ValueError(f"{key} is {self._setting(key)}, but the dataset has {found}; leave it out")
        table = self._table("embedding", self._setting("sparse_feature_dim"), _SMALL)
        logit = self._logit(inputs, embeddings := inputs.embed(table, name="embeddings"))
        loss = functional.binary_cross_entropy_with_logits(logit, inputs.label.astype("float32"))
        # On the batch's rows, so that updates stay sparse.
        if (weight := self._setting("reg")) and not is_infer:
            loss = loss + embeddings.square().sum([1, 2]).mean() * weight
        return Outputs(loss, _called("prediction", functional.sigmoid(logit)))

    @abc.abstractmethod
    def _logit(self, inputs: Inputs, embeddings: Tensor) -> Tensor: ...

    def _setting(self, key: str) -> Any:
        check, default = SETTINGS[key]
        value = self.hyper_parameters.get(key)
        return default if value is None else check(value)

    def _table(self, name: str, width: int, first_values: initializer.Initializer) -> nn.Embedding:
        rows = self._setting("sparse_feature_number")
        return nn.Embedding(rows, width, sparse=True, weight_attr=ParamAttr(name, first_values))

    def _deep(self, inputs: Inputs, embeddings: Tensor) -> Tensor:
        x = embeddings.flatten(1)
        x = oarlock.concat([x, inputs.dense], 1) if inputs.dense_slots else x
        for index, size in enumerate(self._setting("fc_sizes")):
            x = _called(f"fc_{index}", functional.relu(_linear(f"fc_{index}", x, size)))
        return _linear("output", x, 1)

    def _wide(self, inputs: Inputs) -> Tensor:
        """A weight for each id and each dense value, as in logistic regression."""
        total = inputs.embed(self._table("wide_embedding", 1, _ZERO)).sum(1)
        return _called(
            "wide", total + _linear("wide", inputs.dense, 1, _ZERO) if inputs.dense_slots else total
        )


class DNN(_ClickModel):
    """Embeddings and dense values, side by side, through layers with ReLU."""

    def _logit(self, inputs: Inputs, embeddings: Tensor) -> Tensor:
        return self._deep(inputs, embeddings)


class WideDeep(_ClickModel):
    """`DNN` plus a linear model."""

    def _logit(self, inputs: Inputs, embeddings: Tensor) -> Tensor:
        return self._deep(inputs, embeddings) + self._wide(inputs)


class DeepFM(_ClickModel):
    """`WideDeep` plus the inner product of every pair of sparse slots.

    Dense values stay out of the pairs: their squares made training unstable, and AUC lower.
    """

    def _logit(self, inputs: Inputs, embeddings: Tensor) -> Tensor:
        if len(inputs.sparse_slots) < 2:
            warnings.warn(
                "deepfm has no pairs with one sparse slot, whose ids are summed; give each field a slot of "
                "its own, or use format: criteo",
                stacklevel=2,
            )
        twice = embeddings.sum(1).square() - embeddings.square().sum(1)
        return (
            self._deep(inputs, embeddings)
            + self._wide(inputs)
            + _called("pairs", twice.sum(1, keepdim=True) / 2)
        )


def cut_with_penalty(program: Program, cut: tuple[str, ...]) -> tuple[str, ...]:
    """`reg` must not train a table that the prediction reaches only through the cut."""
    reached = {"prediction"}
    for node in reversed(program.nodes):
        if any(value.name in reached and value.name not in cut for value in node.outputs):
            reached.update(value.name for value in node.inputs)
    return cut if "embeddings" in reached else (*cut, "embeddings")


BUILT_IN: Mapping[str, type[ModelBase]] = {"deepfm": DeepFM, "dnn": DNN, "wide_deep": WideDeep}
