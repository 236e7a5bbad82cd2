"""Taking the tensors out of a function's arguments or results, and putting others in their places."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock._kernel.dims import Dim
from oarlock._kernel.ops.creation import to_tensor
from oarlock._kernel.tensor import Parameter, Tensor

if TYPE_CHECKING:
    from collections.abc import Iterator

PLAIN = (type(None), bool, int, float, str, np.generic, np.dtype)


class Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def _is_record(kind: type) -> bool:
    return kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__")


def flatten(item: Any, tensors: list[Tensor]) -> Any:
    """Append the tensors in `item`, arrays included, and return all the rest as a hashable structure."""
    kind = type(item)
    if isinstance(item, Tensor | np.ndarray | Dim) and not isinstance(item, Parameter):
        tensors.append(item if isinstance(item, Tensor) else to_tensor(item))
        return None
    if isinstance(item, list | tuple):
        return kind, tuple([flatten(part, tensors) for part in item])
    if isinstance(item, dict):
        return kind, tuple([(key, flatten(part, tensors)) for key, part in item.items()])
    if _is_record(kind) and hasattr(item, "__dict__"):
        return kind, flatten(vars(item), tensors)
    return None, (kind, item) if isinstance(item, PLAIN) else Same(item)


def rebuild(structure: Any, tensors: Iterator[Tensor]) -> Any:
    """The inverse of `flatten`."""
    if structure is None:
        return next(tensors)
    kind, content = structure
    if kind is None:
        return content.item if isinstance(content, Same) else content[1]
    if _is_record(kind):
        vars(record := kind.__new__(kind)).update(rebuild(content, tensors))
        return record
    if issubclass(kind, dict):
        entries = {key: rebuild(part, tensors) for key, part in content}
        return entries if hasattr(kind, "default_factory") else kind(entries)
    parts = [rebuild(part, tensors) for part in content]
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
