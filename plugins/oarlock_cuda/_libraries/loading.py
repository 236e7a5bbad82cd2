"""Calling a C library whose functions return a status."""

from __future__ import annotations

import ctypes
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType


def open_library(name: str) -> Any:
    """Found as CuPy finds its own: in NVIDIA's wheels, then in conda, then on the system."""
    found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
    return ctypes.CDLL(found.abs_path)


class Library:
    def __init__(self, name: str, signatures: Mapping[str, Sequence[Any]], status_name: str) -> None:
        """Functions go by their names without the library's. `status_name` is the one that names a status."""
        library, self._name = open_library(name), name
        self._functions = {
            function: getattr(library, name + function) for function in (*signatures, status_name)
        }
        for function, parameters in signatures.items():
            self._functions[function].argtypes, self._functions[function].restype = parameters, ctypes.c_int
        self._status_name = self._functions[status_name]
        self._status_name.argtypes, self._status_name.restype = [ctypes.c_int], ctypes.c_char_p

    def call(self, function: str, *arguments: Any) -> None:
        if status := self._functions[function](*arguments):
            raise RuntimeError(f"{self._name}{function} failed with {self._status_name(status).decode()}")
