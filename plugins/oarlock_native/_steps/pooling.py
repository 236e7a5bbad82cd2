"""The step for max pooling and its gradient, on images with their channels last."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen import targets
from oarlock_native._kernels.narrow import NARROW, can_convert
from oarlock_native._kernels.pooling import Window, max_pool, max_pool_gradient, tiled_pool_gradient
from oarlock_native._lowering.formulas import largest, prod
from oarlock_native._steps.loops import StepWithEpilogue

if TYPE_CHECKING:
    from oarlock.extension.programs import Node
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering


_LARGEST_TILE = 16  # pixels, for each of which a kernel has its own instructions


def tile_of(node: Node) -> Window | None:
    """The window, if it is small and the windows lie side by side."""
    window, stride, dilation, padding = (
        node.attributes[n] for n in ("window", "stride", "dilation", "padding")
    )
    is_small = all(isinstance(size, int) for size in window) and window[0] * window[1] <= _LARGEST_TILE
    return window if is_small and window == stride and set(dilation) == {1} and set(padding) == {0} else None


class PoolingStep(StepWithEpilogue):
    kind = "pooling"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name not in ("max_pool2d", "max_pool2d_grad"):
            return False
        dtype, is_exact = node.inputs[0].spec.dtype.name, len(node.inputs) == 1 or tile_of(node) is not None
        return dtype == "float32" or (dtype in NARROW and is_exact and can_convert(targets.host(), dtype))

    def launches(self, lowering: Lowering) -> list[Launch]:
        node, options = self.node, lowering.attributes(self.node)
        is_gradient = len(node.inputs) > 1
        images, height, width, channels = lowering.shape(node.inputs[0].spec.shape)
        _, down, across, _ = lowering.shape((node.inputs[1] if is_gradient else self.result).spec.shape)
        result, epilogue = self.destination(lowering)
        arguments: dict[str, object] = {
            f"{name}{axis}": options[name][2 * axis if name == "padding" else axis]
            for name in ("window", "stride", "dilation", "padding")
            for axis in (0, 1)
        }
        arguments |= dict(zip(("source", "pooled", "grad"), node.inputs, strict=False))
        arguments |= {"images": images, "height": height, "width": width, "channels": channels}
        arguments |= {"down": down, "across": across, "result": result, "epilogue": epilogue}
        target, dtype, tile = lowering.target, self.result.spec.dtype.name, tile_of(node)
        if not is_gradient:
            kernel, units = max_pool(target, dtype, tile), images * down
        elif tile:
            kernel, units = tiled_pool_gradient(target, dtype, tile), images * largest(down, 1)
        else:
            kernel, units = max_pool_gradient(target), images
        cycles = images * down * across * prod(options["window"]) * (channels / 2 + 8)
        return [kernel.launch(lowering.tasks(cycles, units), **arguments)]
