"""Layers that only call a function of `nn.functional`. Each takes that function's options."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, ClassVar

from oarlock.extension.training import Layer
from oarlock.nn import functional

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock import Tensor


class _FunctionLayer(Layer):
    """A subclass names its `function`, and how many of that one's arguments are `inputs` to `forward`."""

    function: ClassVar[staticmethod[..., Any]]
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, inputs: int = 1) -> None:
        if function is not None:
            options = list(inspect.signature(function).parameters.values())[inputs:]
            name = inspect.Parameter("name", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
            cls.function, cls.__signature__ = staticmethod(function), inspect.Signature([*options, name])
            cls.__doc__ = function.__doc__

    def __init__(self, *arguments: Any, **options: Any) -> None:
        try:
            bound = self.__signature__.bind(*arguments, **options)
        except TypeError as error:
            known = list(self.__signature__.parameters)
            raise TypeError(f"{type(self).__name__}: {error}; its arguments are {known}") from None
        bound.apply_defaults()
        super().__init__(bound.arguments.pop("name"))
        self._options = tuple(bound.arguments)
        vars(self).update(bound.arguments)

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if not (self._options or named_inputs):
            return self.function(*inputs)
        return self.function(*inputs, **named_inputs, **{name: getattr(self, name) for name in self._options})

    def extra_repr(self) -> str:
        options = ((self.__signature__.parameters[name], getattr(self, name)) for name in self._options)
        return ", ".join(f"{option.name}={value}" for option, value in options if value is not option.default)


def _pad2d(
    x: Tensor, padding: Any, mode: str = "constant", value: float = 0.0, data_format: str = "NCHW"
) -> Tensor:
    """`functional.pad` of an image, by one count or by `[left, right, top, bottom]`."""
    return functional.pad(x, [padding] * 4 if isinstance(padding, int) else padding, mode, value, data_format)


def _upsample(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """See `functional.interpolate`."""
    options = (mode, align_corners, align_mode, data_format, recompute_scale_factor)
    return functional.interpolate(x, size, scale_factor, *options)


def _nearest2d(x: Tensor, size: Any = None, scale_factor: Any = None, data_format: str = "NCHW") -> Tensor:
    """`functional.interpolate` of an image, by the nearest pixel."""
    return functional.interpolate(x, size, scale_factor, data_format=data_format)


def _bilinear2d(x: Tensor, size: Any = None, scale_factor: Any = None, data_format: str = "NCHW") -> Tensor:
    """`functional.interpolate` of an image, bilinear and with its corners aligned."""
    return functional.interpolate(x, size, scale_factor, "bilinear", True, data_format=data_format)


# Activations


class ReLU(_FunctionLayer, function=functional.relu): ...


class ReLU6(_FunctionLayer, function=functional.relu6): ...


class LeakyReLU(_FunctionLayer, function=functional.leaky_relu): ...


class ELU(_FunctionLayer, function=functional.elu): ...


class CELU(_FunctionLayer, function=functional.celu): ...


class SELU(_FunctionLayer, function=functional.selu): ...


class GELU(_FunctionLayer, function=functional.gelu): ...


class Silu(_FunctionLayer, function=functional.silu): ...


class Swish(_FunctionLayer, function=functional.swish): ...


class Mish(_FunctionLayer, function=functional.mish): ...


class Hardswish(_FunctionLayer, function=functional.hardswish): ...


class Hardsigmoid(_FunctionLayer, function=functional.hardsigmoid): ...


class Hardtanh(_FunctionLayer, function=functional.hardtanh): ...


class Softplus(_FunctionLayer, function=functional.softplus): ...


class Softsign(_FunctionLayer, function=functional.softsign): ...


class Softshrink(_FunctionLayer, function=functional.softshrink): ...


class Hardshrink(_FunctionLayer, function=functional.hardshrink): ...


class Tanhshrink(_FunctionLayer, function=functional.tanhshrink): ...


class ThresholdedReLU(_FunctionLayer, function=functional.thresholded_relu): ...


class Sigmoid(_FunctionLayer, function=functional.sigmoid): ...


class LogSigmoid(_FunctionLayer, function=functional.log_sigmoid): ...


class Tanh(_FunctionLayer, function=functional.tanh): ...


class Softmax(_FunctionLayer, function=functional.softmax): ...


class LogSoftmax(_FunctionLayer, function=functional.log_softmax): ...


class GLU(_FunctionLayer, function=functional.glu): ...


# Padding and pooling


class Pad2D(_FunctionLayer, function=_pad2d): ...


class MaxPool1D(_FunctionLayer, function=functional.max_pool1d): ...


class MaxPool2D(_FunctionLayer, function=functional.max_pool2d): ...


class AvgPool1D(_FunctionLayer, function=functional.avg_pool1d): ...


class AvgPool2D(_FunctionLayer, function=functional.avg_pool2d): ...


class AdaptiveAvgPool1D(_FunctionLayer, function=functional.adaptive_avg_pool1d): ...


class AdaptiveAvgPool2D(_FunctionLayer, function=functional.adaptive_avg_pool2d): ...


class AdaptiveMaxPool1D(_FunctionLayer, function=functional.adaptive_max_pool1d): ...


class AdaptiveMaxPool2D(_FunctionLayer, function=functional.adaptive_max_pool2d): ...


# Resizing


class Upsample(_FunctionLayer, function=_upsample): ...


class UpsamplingNearest2D(_FunctionLayer, function=_nearest2d): ...


class UpsamplingBilinear2D(_FunctionLayer, function=_bilinear2d): ...


# Losses


class MSELoss(_FunctionLayer, function=functional.mse_loss, inputs=2): ...


class L1Loss(_FunctionLayer, function=functional.l1_loss, inputs=2): ...


class SmoothL1Loss(_FunctionLayer, function=functional.smooth_l1_loss, inputs=2): ...


class KLDivLoss(_FunctionLayer, function=functional.kl_div, inputs=2): ...


class BCELoss(_FunctionLayer, function=functional.binary_cross_entropy, inputs=2): ...


class BCEWithLogitsLoss(_FunctionLayer, function=functional.binary_cross_entropy_with_logits, inputs=2): ...


class NLLLoss(_FunctionLayer, function=functional.nll_loss, inputs=2): ...


class CrossEntropyLoss(_FunctionLayer, function=functional.cross_entropy, inputs=2): ...


class MarginRankingLoss(_FunctionLayer, function=functional.margin_ranking_loss, inputs=3): ...


class CosineEmbeddingLoss(_FunctionLayer, function=functional.cosine_embedding_loss, inputs=3): ...


class TripletMarginLoss(_FunctionLayer, function=functional.triplet_margin_loss, inputs=3): ...


class CosineSimilarity(_FunctionLayer, function=functional.cosine_similarity, inputs=2): ...
