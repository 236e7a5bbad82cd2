"""The arithmetic and the memory that a workload cannot do without."""

from __future__ import annotations

from dataclasses import dataclass

FLOAT_BYTES = 4


@dataclass(frozen=True)
class Cost:
    flops: float = 0
    """Of products and convolutions only, at two for a multiply-add."""
    bytes: float = 0
    """Of weights, optimizer state and inputs, each read once. Activations are taken to be free."""

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.flops + other.flops, self.bytes + other.bytes)

    def __mul__(self, count: float) -> Cost:
        return Cost(self.flops * count, self.bytes * count)


def product(rows: int, inputs: int, outputs: int, sparse: bool = False) -> Cost:
    """At 2:4 half of the weights are kept, each with a 2-bit index."""
    weights = inputs * outputs / (2 if sparse else 1)
    return Cost(2 * rows * weights, weights * (FLOAT_BYTES + (0.25 if sparse else 0)))


def encoder_layer(batch: int, tokens: int, width: int, hidden: int, sparse: bool = False) -> Cost:
    rows = batch * tokens
    attention = Cost(flops=2 * 2 * rows * tokens * width)  # the scores, and the mixing of values
    return product(rows, width, width, sparse) * 4 + attention + product(rows, width, hidden, sparse) * 2


def distilbert(shape: tuple[int, ...], sparse: bool) -> Cost:
    batch, tokens = shape
    embeddings = Cost(bytes=batch * tokens * 768 * FLOAT_BYTES)
    return embeddings + encoder_layer(batch, tokens, 768, 3072, sparse) * 6 + product(batch, 768, 768, sparse)


def resnet18(shape: tuple[int, ...], sparse: bool) -> Cost:
    """At 224 × 224. A convolution is a product with a row for each output pixel."""
    batch = shape[0]
    images = Cost(bytes=batch * 3 * 224**2 * FLOAT_BYTES)
    total = images + product(batch * 112**2, 3 * 7 * 7, 64) + product(batch, 512, 1000)
    for inputs, width, side in ((64, 64, 56), (64, 128, 28), (128, 256, 14), (256, 512, 7)):
        rows = batch * side**2
        total += product(rows, 9 * inputs, width, sparse) + product(rows, 9 * width, width, sparse) * 3
        if inputs != width:
            total += product(rows, inputs, width, sparse)
    return total
