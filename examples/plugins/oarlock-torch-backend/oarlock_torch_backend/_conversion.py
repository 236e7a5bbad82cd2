"""Arrays and dtypes, between NumPy and PyTorch. oarlock's dtypes are NumPy's on every backend."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import oarlock


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    # A feed may be read-only, unaligned or reversed, and PyTorch can share none of those.
    shareable = array.flags.writeable and array.flags.aligned and min(array.strides, default=0) >= 0
    array = array if shareable else array.copy()
    if array.dtype.name == "bfloat16":  # the libraries do not know each other's, so it crosses as bits
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    array: NDArray[Any] = tensor.view(torch.int16).numpy().view(oarlock.bfloat16)
    return array


def widened(x: torch.Tensor) -> torch.Tensor:
    """16-bit floats as float32, for a running total: in bfloat16, 256 + 1 is 256."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
