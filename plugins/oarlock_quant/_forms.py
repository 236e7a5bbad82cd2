"""Recording a model again with each site in another form: plain floats, a recipe's, or ONNX's QDQ."""

from __future__ import annotations

import abc
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock.extension.files import mark_loaded, rewrite_model
from oarlock.extension.ops import find_op
from oarlock.extension.programs import eager_mode
from oarlock_quant._fitting import Int8Layer
from oarlock_quant._qdq import BIASED_CONV2D, DEQUANTIZE, GEMM, QUANTIZE, biased_conv2d, grid_for

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock.jit import TranslatedLayer
    from oarlock_quant._dataflow import Dataflow
    from oarlock_quant._fitter import Fit
    from oarlock_quant._sites import Matrix, Site

    Table = tuple[str, NDArray[np.int8], NDArray[np.float32]]  # its name, its rows and their scales

_GATHER, _LINEAR = map(find_op, ("gather", "linear"))
_LARGEST_BIAS = 1 << 29  # in units of the int32 sums


class _Form(abc.ABC):
    def __init__(self, flow: Dataflow, sites: Sequence[Site], tables: Mapping[Node, Table]) -> None:
        self._flow, self._tables = flow, tables
        self._sites = {site.epilogue.last: site for site in sites}
        self._made: dict[object, Tensor] = {}
        self._taken = Counter(tensor.name for tensor in flow.program.list_vars())

    def applied(self, model: TranslatedLayer) -> TranslatedLayer:
        return rewrite_model(model, self._rewrite)

    @abc.abstractmethod
    def _product(self, site: Site, x: Tensor) -> Tensor:
        """With the bias. `x` is float32, and a product sums over its last axis."""

    def _rewrite(self, node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
        if node in self._tables:
            return [self._look_up(node, inputs[1]).astype(node.outputs[0].spec.dtype)]
        if (site := self._sites.get(node)) is None:
            return None
        if (key := (site.source, site.reads_columns)) not in self._made:
            self._made[key] = site.operand(self._read(site.source))
        return [site.result(self._product(site, self._made[key]), self._read)]

    def _read(self, value: Value) -> Tensor:
        return self._flow.program.var(value.name)

    def _look_up(self, node: Node, ids: Tensor) -> Tensor:
        name, *arrays = self._tables[node]
        rows, scales = map(self._variable, [name] * 2, ("rows", "row_scales"), arrays)
        options = node.attributes if node.op is _GATHER else {"axis": 0, "wraps": False}
        # An embedding's padding row gets a scale of zero.
        return _GATHER(rows, ids, **options).astype("float32") * node.op(scales, ids, **node.attributes)

    def _variable(self, name: str, role: str, array: Any, key: object = None) -> Tensor:
        """`NAME:role`, made once for each `key`, which by default is that name."""
        if (key := (role, name if key is None else key)) not in self._made:
            self._taken[label := f"{name}:{role}"] += 1
            with eager_mode():
                self._made[key] = tensor = oarlock.to_tensor(array)
            tensor.name = label if self._taken[label] == 1 else f"{name}#{self._taken[label]}:{role}"
            mark_loaded(tensor)
        return self._made[key]

    def _bias(self, site: Site, shift: Any = 0) -> Tensor:
        bias, name = (site.epilogue.bias + shift).astype(np.float32), site.matrix.name
        return self._variable(name, "bias", bias, (name, bias.tobytes()))


def float_product(site: Site, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if len(site.matrix.shape) == 2:
        return _LINEAR(x, weight, bias)
    return biased_conv2d(x, weight, bias, **site.node.attributes)


class FloatForm(_Form):
    """For calibration: each matrix is a variable of its own, read as it is stored."""

    def __init__(self, flow: Dataflow, sites: Sequence[Site], weights: Mapping[Matrix, Tensor]) -> None:
        super().__init__(flow, sites, {})
        self._weights = weights

    def _product(self, site: Site, x: Tensor) -> Tensor:
        return float_product(site, x, self._weights[site.matrix], self._bias(site))


class RecipeForm(_Form):
    """Each layer as its recipe records it."""

    def __init__(
        self, flow: Dataflow, sites: Sequence[Site], tables: Mapping[Node, Table], fits: Mapping[Matrix, Fit]
    ) -> None:
        super().__init__(flow, sites, tables)
        self._fits = fits
        self._arrays: list[object] = []  # kept, so that their ids are not reused
        self.largest: dict[Matrix, Tensor] = {}  # of each layer's variables

    def _variables(self, matrix: Matrix) -> Callable[[str, NDArray[Any]], Tensor]:
        """Layers that give the very same array share a variable, as those that read one input do."""

        def variable(role: str, array: NDArray[Any]) -> Tensor:
            self._arrays.append(array)
            tensor = self._variable(matrix.name, role, array, id(array))
            self.largest[matrix] = max(self.largest.get(matrix, tensor), tensor, key=lambda one: one.size)
            return tensor

        return variable

    def _product(self, site: Site, x: Tensor) -> Tensor:
        fit = self._fits[site.matrix]
        return fit.form.record(x, self._bias(site, fit.shift), self._variables(site.matrix), **site.geometry)


class QdqForm(RecipeForm):
    """Float ops between QuantizeLinear and DequantizeLinear, which other runtimes fuse into int8 kernels."""

    def _product(self, site: Site, x: Tensor) -> Tensor:
        name, fit, fitted = site.matrix.name, self._fits[site.matrix], self._layer(site)
        assert fit.inputs is not None
        is_image = fitted.levels.ndim > 2
        if (key := (site.source, site.reads_columns, fit.inputs)) not in self._made:
            if (fitted.smoothing != 1).any():
                x = x * self._variables(site.matrix)("smoothing", fitted.smoothing)
            self._made[key] = self._on_grid(x, name, "input", *fit.inputs)
        x = self._made[key]
        if not is_image and not all(isinstance(size, int) for size in x.spec.shape[:-1]) and x.ndim > 2:
            return _LINEAR(x, self._dequantized(name, "", fitted.levels, fitted.scales, 1), self._bias(site))
        # onnxruntime runs Gemm and Conv in int8 only with an int32 bias. It makes a Gemm of fixed sizes too.
        weight, bias = self._with_bias(site, grid_for(*fit.inputs)[0])
        if not is_image:
            rows = GEMM(x.flatten(0, -2), weight, bias)
            return rows.reshape([*x.spec.shape[:-1], len(fitted.scales)]) if x.ndim > 2 else rows
        # Of a Conv, it also wants the result quantized.
        assert fit.outputs is not None
        extremes = fit.outputs + site.epilogue.bias
        reader = self._flow.only_reader(site.epilogue.last.outputs[0])
        least = 0 if reader is not None and reader.op.name == "relu" else extremes.min()
        result = BIASED_CONV2D(x, weight, bias, **site.node.attributes)
        return self._on_grid(result, name, "output", float(least), float(extremes.max()))

    def _layer(self, site: Site) -> Int8Layer:
        fit = self._fits[site.matrix]
        if not isinstance(fit.form, Int8Layer):
            raise ValueError(f"the recipe {fit.recipe} has no QDQ form; write an .oarlock file")
        return fit.form

    def _with_bias(self, site: Site, input_scale: np.float32) -> tuple[Tensor, Tensor]:
        """The weight, and the bias in units of the int32 sums."""
        name, fitted, bias = site.matrix.name, self._layer(site), site.epilogue.bias
        axis = int(fitted.levels.ndim == 2)
        # A channel with next to no weights needs a coarser scale, or its bias would overflow.
        needed = np.maximum(np.abs(bias) / _LARGEST_BIAS, np.finfo("float32").smallest_normal) / input_scale
        scales = np.maximum(fitted.scales, needed).astype(np.float32)
        ratios = (fitted.scales / scales).reshape(-1, *[1] * 3 * (not axis))
        units = scales * input_scale
        return (
            self._dequantized(name, "", np.rint(fitted.levels * ratios).astype(np.int8), scales, axis),
            self._dequantized(name, "bias_", np.rint(bias / units).astype(np.int32), units, 0),
        )

    def _dequantized(self, name: str, part: str, levels: Any, scales: Any, axis: int) -> Tensor:
        arrays = {"values": levels, "scales": scales, "zeros": np.zeros(len(scales), levels.dtype)}
        key = (name, scales.tobytes(), levels.tobytes() if part else None)
        return DEQUANTIZE(
            *(self._variable(name, part + role, arrays[role], key) for role in arrays), axis=axis
        )

    def _on_grid(self, x: Tensor, name: str, side: str, least: float, greatest: float) -> Tensor:
        scale, zero = (
            self._variable(name, f"{side}_{role}", np.array(number), (name, least, greatest))
            for role, number in zip(("scale", "zero"), grid_for(least, greatest), strict=True)
        )
        return DEQUANTIZE(QUANTIZE(x, scale, zero), scale, zero, axis=0)
