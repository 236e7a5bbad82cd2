"""Exchanging tensors with other libraries."""

from oarlock._kernel.exchange import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
