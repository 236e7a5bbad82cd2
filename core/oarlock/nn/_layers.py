"""Linear, and the layers without parameters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock.extension import Layer
from oarlock.nn import functional

if TYPE_CHECKING:
    from oarlock import Parameter, Tensor
    from oarlock.nn.initializer import AttrLike


class Linear(Layer):
    """`x @ weight + bias`, with a weight `[in_features, out_features]`. `bias_attr=False` has no bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike | bool = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.weight = self.create_parameter([in_features, out_features], weight_attr)
        self.bias: Parameter | None = None
        if bias_attr is not False:
            self.bias = self.create_parameter(
                [out_features], None if bias_attr is True else bias_attr, is_bias=True
            )

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return "in_features={}, out_features={}".format(*self.weight.shape)


class ReLU(Layer):
    """`max(x, 0)`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x)


class Sigmoid(Layer):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.sigmoid(x)


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.tanh(x)


class Softmax(Layer):
    """Probabilities from logits, along `axis`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return functional.softmax(x, self.axis)


class Flatten(Layer):
    """Merges axes; by default all but the batch."""

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_axis, self.stop_axis)
