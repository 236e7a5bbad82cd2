"""Linear, Embedding, and the layers that only rearrange or drop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import find_op, require_choice
from oarlock.extension.training import Layer
from oarlock.nn import functional
from oarlock.nn.functional._basic import check_dropout, padding_row
from oarlock.nn.initializer import Constant

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.nn.initializer import AttrLike

_LINEAR = find_op("linear")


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
        self.bias = self.create_parameter([out_features], bias_attr, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is Tensor and self.bias is not None and input.ndim > 1:
            return _LINEAR(input, self.weight, self.bias)  # the usual case, two calls sooner
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return "in_features={}, out_features={}".format(*self.weight.shape)


class Embedding(Layer):
    """A table with a row for each id. See `functional.embedding`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        *,
        sparse: bool = False,
        scale_grad_by_freq: bool = False,
        weight_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        require_choice("max_norm", max_norm, None)
        require_choice("norm_type", norm_type, 2.0)
        require_choice("scale_grad_by_freq", scale_grad_by_freq, False)
        self._padding_idx, self._sparse = padding_row(padding_idx, num_embeddings), sparse
        self.weight = self.create_parameter([num_embeddings, embedding_dim], weight_attr)
        if self._padding_idx is not None and oarlock.in_dynamic_mode():  # as in Paddle; the row is never read
            self.weight.detach()[self._padding_idx] = 0

    def forward(self, x: Tensor) -> Tensor:
        return functional.embedding(x, self.weight, self._padding_idx, sparse=self._sparse)

    def extra_repr(self) -> str:
        return "{}, {}, sparse={}".format(*self.weight.shape, self._sparse)


class Dropout(Layer):
    """See `functional.dropout`. `eval()` turns it off."""

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        axis: int | Sequence[int] | None = None,
        mode: str = "upscale_in_train",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        check_dropout(p, mode)
        require_choice("inplace", inplace, False)
        self.p, self.axis, self.mode = p, axis, mode

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.axis, self.training, mode=self.mode)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Dropout2D(Dropout):
    """Dropout of whole channels."""

    def __init__(self, p: float = 0.5, data_format: str = "NCHW", name: str | None = None) -> None:
        super().__init__(p, name=name)
        self.data_format = data_format

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout2d(input, self.p, self.training, self.data_format)


class PReLU(Layer):
    """A leaky ReLU whose slopes are learned."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        weight_attr: AttrLike = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.data_format = data_format
        self._weight = self.create_parameter(
            [num_parameters], weight_attr, default_initializer=Constant(init)
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.prelu(x, self._weight, self.data_format)


class Flatten(Layer):
    """Merges axes; by default all but the batch."""

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_axis, self.stop_axis)


class Identity(Layer):
    """Returns its input."""

    def forward(self, input: Any) -> Any:
        return input
