"""auto_cast: converting each op's inputs as it is called."""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs

import oarlock
from oarlock.extension.ops import converting_inputs, find_op, is_float, require_choice
from oarlock_amp._lists import OpLists

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from oarlock import Tensor
    from oarlock.extension.ops import DTypeLike, Op

_CAST = find_op("cast")
_DEFAULT_LISTS = OpLists()


def narrow_dtype(dtype: DTypeLike) -> Any:
    name = getattr(dtype, "__name__", str(dtype))
    require_choice("dtype", name, "float16", "bfloat16")
    return getattr(oarlock, name)


@attrs.frozen
class _Policy:
    dtype: Any
    lists: OpLists
    narrows_parameters: bool
    promotes: bool

    def __call__(self, op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if op.name in ("cast", "copy"):
            return inputs
        dtypes = [tensor.dtype for tensor in inputs]
        floats = set(filter(is_float, dtypes))
        if not floats or oarlock.float64 in floats:
            return inputs
        if op.name in self.lists.black:
            wanted = oarlock.float32
        elif op.name in self.lists.white or not self.promotes:
            wanted = self.dtype
        else:
            counted = floats
            if self.narrows_parameters:
                counted = {self._counts_as(tensor) for tensor in inputs if tensor.dtype in floats}
            wanted = next(iter(counted)) if len(counted) == 1 else oarlock.float32
        return [
            _CAST(tensor, dtype=wanted) if dtype != wanted and dtype in floats else tensor
            for tensor, dtype in zip(inputs, dtypes, strict=True)
        ]

    def _counts_as(self, tensor: Tensor) -> Any:
        return self.dtype if isinstance(tensor, oarlock.Parameter) else tensor.dtype


@contextmanager
def auto_cast(
    enable: bool = True,
    custom_white_list: Iterable[str] | None = None,
    custom_black_list: Iterable[str] | None = None,
    level: str = "O1",
    dtype: DTypeLike = "float16",
    use_promote: bool = True,
) -> Iterator[None]:
    """Run a block's products and convolutions in 16 bits, and what is sensitive to range in float32.

    Parameters, and so their gradients and updates, stay float32.

    Args:
        enable: If false, the block runs as it is, inside another `auto_cast` too.
        custom_white_list: More ops to run in 16 bits.
        custom_black_list: More ops to run in float32.
        level: "O1"; "O2", where parameters are rounded to 16 bits for all other ops too; or "O0" for off.
        dtype: "float16" or "bfloat16".
        use_promote: If false, "O2" runs an op in 16 bits even if one of its inputs is float32.
    """
    require_choice("level", level, "O0", "O1", "O2")
    is_custom = custom_white_list is not None or custom_black_list is not None
    lists = OpLists(custom_white_list, custom_black_list) if is_custom else _DEFAULT_LISTS
    policy = _Policy(narrow_dtype(dtype), lists, level == "O2", use_promote or level != "O2")
    with converting_inputs(policy if enable and level != "O0" else None):
        yield


def decorate(
    models: Any,
    optimizers: Any = None,
    level: str = "O1",
    dtype: DTypeLike = "float16",
    master_weight: bool | None = None,
    save_dtype: str | None = None,
    master_grad: bool = False,
) -> Any:
    """Return `models`, or `(models, optimizers)`, as they are.

    Paddle converts a model's weights here and keeps float32 masters in the optimizer. In oarlock the
    parameters are those masters, and `auto_cast` rounds them as they are read.
    """
    require_choice("level", level, "O0", "O1", "O2")
    require_choice("master_weight", master_weight, None, True)
    require_choice("save_dtype", save_dtype, None, "float32")
    narrow_dtype(dtype)
    return models if optimizers is None else (models, optimizers)
