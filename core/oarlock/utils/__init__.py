"""Small helpers."""

from oarlock.utils import dlpack, unique_name

__all__ = ["dlpack", "unique_name"]
