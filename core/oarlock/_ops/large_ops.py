"""An eager op with much work runs as a plan of its own, on the compiler's kernels and its thread pool.

A second pool, such as that of NumPy's BLAS, would compete with that one for the cores. The choice follows
from the op, its specs and its attributes alone, so that the same call always gives the same bits.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.dims import Dim
from oarlock._kernel.base.dtypes import is_float
from oarlock._kernel.base.shapes import Spec, element_count
from oarlock._kernel.ir import dispatch
from oarlock._kernel.ir.scope import Scope
from oarlock._kernel.plugins.backends import open_device
from oarlock._kernel.plugins.manager import table

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock._kernel.ir.op import Op
    from oarlock_hookspecs import Array, Kernel

_SMALL = 1 << 12  # elements; for less than this, the compiler is not even loaded
# The same for the ops that take a backend a dozen calls or more.
_SMALL_FOR = dict.fromkeys(
    ("layer_norm", "layer_norm_grad", "erf", "gelu", "gelu_grad", "oarlock.dropout"), 512
)
_PLANS_KEPT = 128
_SHAPES_KEPT = 1024  # by each plan; binding one again would cost a small op many times over
_NO_VARIABLES = Scope()  # one for all, since a plan is lowered again for another
_BATCHED_INPUTS = {  # for the ops with windows: how many of their first inputs have a batch axis
    "conv2d": 1,
    "oarlock.biased_conv2d": 1,
    "conv2d_input_grad": 1,
    "conv2d_weight_grad": 2,
    "oarlock.conv2d_transpose": 1,
    "max_pool2d": 1,
    "max_pool2d_grad": 3,
    **dict.fromkeys(("oarlock.window_sums", "oarlock.window_sums_grad", "oarlock.bin_sums"), 1),
}


def _is_a_product(op: Op, inputs: Sequence[Spec], results: Sequence[Spec]) -> bool:
    """For a compiler without a cost table."""
    return (
        op.name in ("matmul", "linear", "linear_grad")
        or "attention" in op.name
        or op.name.startswith("conv2d")
    )


def _planned_kernel(
    op: Op, specs: Sequence[Spec], attributes: Mapping[str, Any], inferred: Spec | list[Spec], place: str
) -> Kernel | None:
    """A kernel for this call of a built-in op, if the device's compiler finds it worth a plan."""
    single = isinstance(inferred, Spec)
    results = [inferred] if isinstance(inferred, Spec) else inferred
    if (
        not specs
        or not op.traits.isdisjoint(("view", "random", "data_sized"))
        or not is_float(specs[0].dtype)
        or any(spec.dtype.itemsize > 4 or 0 in spec.shape for spec in specs)
        or all(element_count(spec.shape) < _SMALL_FOR.get(op.name, _SMALL) for spec in (*specs, *results))
        or not getattr(open_device(place).compiler, "is_worth_planning", _is_a_product)(op, specs, results)
    ):
        return None
    from oarlock._kernel.executor.eager_plans import EagerPlans  # `import oarlock` does without the executor

    free = _with_free_sizes(op, specs)
    plan = table(("large ops", place), lambda: EagerPlans(_PLANS_KEPT)).plan(
        (op, *free, *attributes.items()), lambda inputs: op.apply(*inputs, **attributes), free, place
    )
    if plan is None:
        return None

    plan._bindings.maxsize = _SHAPES_KEPT
    shapes = tuple(spec.shape for spec in specs)

    def kernel(*arrays: Array, **attributes: Any) -> Array:
        results, _ = plan.run_arrays(arrays, shapes, _NO_VARIABLES)
        return results[0] if single else results

    return kernel


def _with_free_sizes(op: Op, specs: Sequence[Spec]) -> list[Spec]:
    """One plan serves many shapes. Equal sizes share a symbol, and a 1 stays, since only that broadcasts."""
    symbols: dict[object, Dim] = {}

    def free(size: Any) -> Any:
        return size if size == 1 else symbols.setdefault(size, Dim.symbol(f"size_{len(symbols)}"))

    batched = _BATCHED_INPUTS.get(op.name)
    if batched is None:
        return [Spec(tuple(map(free, spec.shape)), spec.dtype) for spec in specs]
    images = [Spec((free(spec.shape[0]), *spec.shape[1:]), spec.dtype) for spec in specs[:batched]]
    return [*images, *specs[batched:]]


dispatch.planned_kernel = _planned_kernel
