"""The models that are trained, described once, so that every library gets the same weights and batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

import cost
from cost import FLOAT_BYTES, Cost

CLASSES = 10
Weights = dict[str, np.ndarray]
"""One layer's, named and laid out as in Paddle."""


@dataclass(frozen=True)
class Dense:
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Conv:
    """3 × 3 with a padding of 1, on square images."""

    inputs: int
    outputs: int
    side: int


@dataclass(frozen=True)
class Encoder:
    """A transformer's encoder layer: ReLU, and LayerNorm last."""

    width: int
    heads: int
    hidden: int


Layer = Dense | Conv | Encoder | Literal["relu", "pool", "flatten"]


def _weights(layer: Layer, random: np.random.Generator) -> Weights:
    def normal(*shape: int, fan_in: float) -> np.ndarray:
        return random.standard_normal(shape, np.float32) / np.float32(math.sqrt(fan_in))

    match layer:
        case Dense(inputs, outputs):
            return {"weight": normal(inputs, outputs, fan_in=inputs), "bias": normal(outputs, fan_in=100)}
        case Conv(inputs, outputs):
            weight = normal(outputs, inputs, 3, 3, fan_in=9 * inputs)
            return {"weight": weight, "bias": normal(outputs, fan_in=100)}
        case Encoder(width, _, hidden):
            products = {f"self_attn.{part}_proj": Dense(width, width) for part in ("q", "k", "v", "out")}
            products |= {"linear1": Dense(width, hidden), "linear2": Dense(hidden, width)}
            parts = {name: _weights(dense, random) for name, dense in products.items()}
            for name in ("norm1", "norm2"):
                parts[name] = {"weight": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}
            return {f"{name}.{key}": value for name, part in parts.items() for key, value in part.items()}
    return {}


@dataclass(frozen=True)
class Case:
    name: str
    layers: tuple[Layer, ...]
    sample: tuple[int, ...]
    """The shape of one input."""
    batch: int
    optimizer: Literal["SGD", "Adam"]
    distinct_batches: int = 32
    """With random targets: too many to learn while timed, so that gradients stay ordinary numbers."""

    @property
    def title(self) -> str:
        return f"{self.name}, batch {self.batch}, {self.optimizer}"

    @property
    def learning_rate(self) -> float:
        """Large enough that a wrong update shows in the next loss."""
        return 1e-2 if self.optimizer == "SGD" else 1e-4

    @property
    def classifies(self) -> bool:
        """The loss is then cross-entropy, and otherwise the mean squared error."""
        return isinstance(self.layers[-1], Dense)

    def weights(self) -> Iterator[Weights]:
        random = np.random.default_rng(0)
        return (_weights(layer, random) for layer in self.layers)

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Endless. The first comes three times, so that its loss shows what the updates did."""
        random, shape = np.random.default_rng(1), (self.batch, *self.sample)

        def inputs() -> np.ndarray:
            return random.standard_normal(shape, np.float32)

        pairs = [
            (inputs(), random.integers(0, CLASSES, self.batch) if self.classifies else inputs())
            for _ in range(self.distinct_batches)
        ]
        return itertools.chain(pairs[:1] * 2, itertools.cycle(pairs))

    def _forward_cost(self, layer: Layer, sparse: bool) -> Cost:
        match layer:
            case Dense(inputs, outputs):
                return cost.product(self.batch, inputs, outputs, cost.float32(sparse))
            case Conv(inputs, outputs, side):
                return cost.product(self.batch * side**2, 9 * inputs, outputs, cost.float32(sparse))
            case Encoder(width, _, hidden):
                return cost.encoder_layer(self.batch, self.sample[0], width, hidden, cost.float32(sparse))
        return Cost()

    def step_cost(self, sparse: bool = False) -> Cost:
        """Each product has two more for its gradients, but those that read the batch have only one."""
        forward = sum((self._forward_cost(layer, sparse) for layer in self.layers), Cost())
        first = self.layers[0]
        if isinstance(first, Encoder):
            reading_batch = cost.product(
                self.batch * self.sample[0], first.width, 3 * first.width, cost.float32(sparse)
            )
        else:
            reading_batch = self._forward_cost(first, sparse)
        copies = 3 if self.optimizer == "Adam" else 1  # the weights, and two moments
        batch_bytes = self.batch * math.prod(self.sample) * FLOAT_BYTES
        return Cost(3 * forward.flops - reading_batch.flops, copies * forward.bytes + batch_bytes)


def mlp(*widths: int) -> tuple[Layer, ...]:
    pairs = ((Dense(*sizes), "relu") for sizes in itertools.pairwise(widths))
    return tuple(itertools.chain(*pairs))[:-1]


_CONVOLUTIONS = (Conv(1, 32, 28), "relu", "pool", Conv(32, 64, 14), "relu", "pool")

SMALL_MLP = Case("MLP 128-32-32-10", mlp(128, 32, 32, CLASSES), (128,), 32, "SGD", distinct_batches=256)
LARGE_MLP = Case("MLP 784-512-512-10", mlp(784, 512, 512, CLASSES), (784,), 128, "Adam")
CNN = Case("CNN 28×28", (*_CONVOLUTIONS, "flatten", Dense(3136, CLASSES)), (1, 28, 28), 64, "Adam")
TRANSFORMER = Case("2 transformer layers", (Encoder(256, 4, 1024),) * 2, (64, 256), 8, "Adam")
CASES = (SMALL_MLP, LARGE_MLP, CNN, TRANSFORMER)
