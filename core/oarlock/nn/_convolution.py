"""Convolution layers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

from oarlock.extension.ops import require_choice
from oarlock.extension.training import Layer
from oarlock.nn import functional
from oarlock.nn.functional._geometry import Layout, Padding, Sizes
from oarlock.nn.initializer import Normal

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.nn.initializer import AttrLike


class _Conv(Layer):
    """Its settings have Paddle's private names, which scripts read and set."""

    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        weight_attr: AttrLike = None,
        bias_attr: AttrLike | bool = None,
        data_format: str | None = None,
        *,
        bias: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        require_choice("padding_mode", padding_mode, "zeros", "reflect", "replicate", "circular")
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups} groups must divide both {in_channels} and {out_channels} channels")
        self._data_format = data_format or ("NCL" if self._rank == 1 else "NCHW")
        self._stride, self._padding, self._dilation, self._groups = stride, padding, dilation, groups
        self._padding_mode = padding_mode
        window = Layout.of(self._data_format, self._rank).sizes("kernel_size", kernel_size)[-self._rank :]
        self._in_channels, self._out_channels, self._kernel_size = in_channels, out_channels, list(window)
        initializer = Normal(0.0, math.sqrt(2 / (in_channels * math.prod(window))))
        shape = [out_channels, in_channels // groups, *window]
        self.weight = self.create_parameter(shape, weight_attr, default_initializer=initializer)
        self.bias = self.create_parameter([out_channels], bias and bias_attr, is_bias=True)

    def forward(self, x: Tensor) -> Tensor:
        padding = self._padding
        if self._padding_mode != "zeros":
            layout = Layout.of(self._data_format, self._rank)
            window, stride = (1, *self.weight.shape[2:])[-2:], layout.sizes("stride", self._stride)
            top, bottom, *sides = layout.padding(padding, layout.enter(x).spec.shape[2:], window, stride)
            counts = [*sides, top, bottom][: 2 * self._rank]
            x, padding = functional.pad(x, counts, self._padding_mode, data_format=self._data_format), 0
        convolve = functional.conv1d if self._rank == 1 else functional.conv2d
        return convolve(
            x, self.weight, self.bias, self._stride, padding, self._dilation, self._groups, self._data_format
        )

    def extra_repr(self) -> str:
        geometry = f"kernel_size={self._kernel_size}, stride={self._stride}, padding={self._padding}"
        return f"{self._in_channels}, {self._out_channels}, {geometry}"


class Conv1D(_Conv):
    """See `functional.conv1d`."""

    _rank = 1


class Conv2D(_Conv):
    """See `functional.conv2d`."""

    _rank = 2


class _ConvTranspose(Layer):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike | bool = None,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups} groups must divide both {in_channels} and {out_channels} channels")
        self._stride, self._padding, self._dilation, self._groups = stride, padding, dilation, groups
        self._data_format, self.output_padding = data_format, output_padding
        window = Layout.of(data_format, self._rank).sizes("kernel_size", kernel_size)[-self._rank :]
        self._in_channels, self._out_channels, self._kernel_size = in_channels, out_channels, list(window)
        self.weight = self.create_parameter([in_channels, out_channels // groups, *window], weight_attr)
        self.bias = self.create_parameter([out_channels], bias_attr, is_bias=True)

    @property
    def groups(self) -> int:
        """Into how many groups the channels fall. The weight's first axis has them all."""
        return self._groups

    def forward(self, x: Tensor, output_size: Any = None) -> Tensor:
        """An `output_size` takes the place of the layer's `output_padding`."""
        convolve = functional.conv1d_transpose if self._rank == 1 else functional.conv2d_transpose
        return convolve(
            x,
            self.weight,
            self.bias,
            self._stride,
            self._padding,
            self.output_padding if output_size is None else 0,
            dilation=self._dilation,
            groups=self._groups,
            output_size=output_size,
            data_format=self._data_format,
        )

    def extra_repr(self) -> str:
        geometry = f"kernel_size={self._kernel_size}, stride={self._stride}, padding={self._padding}"
        return f"{self._in_channels}, {self._out_channels}, {geometry}"


class Conv1DTranspose(_ConvTranspose):
    """See `functional.conv1d_transpose`. As in Paddle, `groups` comes before `dilation` here."""

    _rank = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike | bool = None,
        data_format: str = "NCL",
    ) -> None:
        geometry = (kernel_size, stride, padding, output_padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, weight_attr, bias_attr, data_format)


class Conv2DTranspose(_ConvTranspose):
    """See `functional.conv2d_transpose`."""

    _rank = 2
