"""A transposed convolution as a GEMM, which gives a patch for each pixel, and the sum of those patches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock.extension.sparsity import find_pattern
from oarlock_native._gemm.operands import Gemm
from oarlock_native._gemm.windows import Padded, Range, is_supported, weight_layout
from oarlock_native._kernels.resampling import add_patches
from oarlock_native._lowering.formulas import Int, largest, prod
from oarlock_native._runtime.memory import ceil_div
from oarlock_native._steps.gemm import GemmStep
from oarlock_native._steps.movement import transposing

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from oarlock.extension.devices import Storage
    from oarlock.extension.programs import Node, Value
    from oarlock.extension.sparsity import NMPattern
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_BY_CHANNEL, _BY_TAP = (0, 2, 3, 1), (2, 3, 0, 1)
_STRIP_FLOATS = 1 << 12


class TransposedConvolutionStep(GemmStep):
    """No product is wasted, whatever the stride, and a pruned weight is sparse along its channels."""

    kind = "transposed convolution"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            node.op.name == "oarlock.conv2d_transpose"
            and node.attributes["groups"] == 1
            and is_supported(node)
        )

    def pattern_of_values(self, state: Mapping[Value, Storage]) -> NMPattern | None:
        weight = self.node.inputs[1]
        pattern = find_pattern(state[weight], 0) if self.has_constant_weight() and weight in state else None
        # In a window, a short last group would run into the next tap.
        return pattern if pattern and weight.spec.shape[0] % pattern.m == 0 else None

    def launches(self, lowering: Lowering) -> list[Launch]:
        weight, options = self.node.inputs[1], lowering.attributes(self.node)
        is_strided = options["stride"] != (1, 1)
        order = _BY_CHANNEL if is_strided else _BY_TAP
        b: Hashable
        shape, b = weight_layout(lowering, weight, order)
        launches: list[Launch] = []
        if not self.has_constant_weight():
            b = lowering.temporary(lowering.bytes_of(weight))
            launches += transposing(lowering, weight, b, shape, order, weight.spec.dtype.itemsize)
        return launches + (self._by_patches if is_strided else self._by_windows)(lowering, b, shape, options)

    def _by_windows(
        self, lowering: Lowering, b: Hashable, shape: Sequence[Int], options: Mapping[str, Any]
    ) -> list[Launch]:
        """Without a stride, it is a convolution whose taps go backwards, and needs no memory for patches."""
        size, cuts, gaps = (
            lowering.shape(self.result.spec.shape)[1:3],
            options["padding"][::2],
            options["dilation"],
        )
        taps = [Range(cuts[axis], shape[2 + axis], -gaps[axis]) for axis in (0, 1)]
        starts = [one.start + (one.length - 1) * one.step for one in taps]
        padded = Padded.spanning(
            lowering, self.node.inputs[0], starts, [size[axis] + cuts[axis] for axis in (0, 1)]
        )
        windows = padded.windows(lowering, [Range(0, count, 1) for count in size], taps)
        c, epilogue = self.destination(lowering)
        sizes = {"M": windows.M, "N": shape[1], "K": windows.K}
        gemm = Gemm(
            config=self.config, a=padded.buffer, offsets=windows.offsets, b=b, c=c, epilogue=epilogue, **sizes
        )
        return [*padded.launches, *windows.launches, *self.multiply(lowering, gemm)]

    def _by_patches(
        self, lowering: Lowering, b: Hashable, shape: Sequence[Int], options: Mapping[str, Any]
    ) -> list[Launch]:
        source, (K, channels, *window) = self.node.inputs[0], shape
        images, height, width, _ = lowering.shape(source.spec.shape)
        _, down, across, _ = lowering.shape(self.result.spec.shape)
        M, N = images * height * width, prod(window) * channels
        patches = lowering.temporary(4 * M * N)
        launches = self.multiply(lowering, Gemm(config=self.config, a=source, b=b, c=patches, M=M, N=N, K=K))

        result, epilogue = self.destination(lowering)
        geometry = {"window": window, "padding": options["padding"][::2]}
        geometry |= {name: options[name] for name in ("stride", "dilation")}
        strip = largest(_STRIP_FLOATS // largest(channels, 1), 1)
        launch = add_patches(lowering.target).launch(
            lowering.tasks(
                M * N / 2 + images * down * across * channels / 2, images * down * ceil_div(across, strip)
            ),
            patches=patches,
            result=result,
            images=images,
            height=height,
            width=width,
            down=down,
            across=across,
            channels=channels,
            strip=strip,
            epilogue=epilogue,
            **{f"{name}{axis}": pair[axis] for name, pair in geometry.items() for axis in (0, 1)},
        )
        return [*launches, launch]
