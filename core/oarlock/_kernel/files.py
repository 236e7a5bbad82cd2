"""oarlock's one file format: safetensors, with a kind, a version, a JSON document and a checksum."""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy

from oarlock._kernel.dtypes import bfloat16

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from numpy.typing import NDArray


def _checksum(text: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        array = arrays[name]
        checksum = zlib.crc32(f"{name}{array.dtype.name}{list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def file_path(path: str | os.PathLike[str], extension: str = "") -> Path:
    """`path` with `extension`, added if it is not there. It must not name a folder."""
    text = os.fspath(path)
    target = Path(text if text.endswith(extension) else text + extension)
    if not Path(text).name or text.endswith(("/", os.sep)) or target.is_dir():
        raise ValueError(
            f"{text!r} names a folder; add a file name, as in {Path(text, 'model').as_posix()!r}"
        )
    return target


def file_content(kind: str, version: int, document: object, arrays: Mapping[str, NDArray[Any]]) -> bytes:
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format": kind, "version": str(version), "document": text, "crc32": _checksum(text, ordered)}
    return bytes(safetensors.numpy.save(ordered, metadata))


def write_file(
    path: Path, kind: str, version: int, document: object, arrays: Mapping[str, NDArray[Any]]
) -> None:
    write_atomically(path, file_content(kind, version, document, arrays))


def write_atomically(path: str | os.PathLike[str], content: bytes | Iterable[bytes]) -> None:
    """Write `path` whole or not at all: a failure leaves the old file as it was."""
    path = Path(os.path.realpath(path))  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        error.add_note(f"{path} was not written, and any older file of that name is whole")
        raise
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # the rename itself must reach the disk too
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read_file(
    path: Path, kind: str, newest_version: int, *, or_plain: bool = False, label: object = None
) -> tuple[Any, dict[str, NDArray[Any]]]:
    """The document and arrays of a file of this kind, once they are known to be whole.

    With `or_plain`, a safetensors file from elsewhere gives its arrays, and `None` as document. safetensors
    compares every size in the header with the file's length before it allocates anything.
    """
    label = label or path
    try:
        with safetensors.safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            # Either mark makes it ours, so that a damaged header cannot pass as a plain file.
            ours = (
                metadata.get("format", "").startswith("oarlock") or {"crc32", "document"} <= metadata.keys()
            )
            if ours or not or_plain:
                _require_readable(label, metadata, kind, newest_version)
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                bfloat16()
            arrays = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{label} is truncated, damaged, or not an oarlock file ({error}); copy it again in binary mode, "
            "or save it again"
        ) from error
    if not ours:
        return None, arrays
    text = metadata.get("document", "")
    if metadata.get("crc32") != _checksum(text, arrays):
        raise ValueError(f"{label} is damaged: its checksum does not match; copy it again, or save it again")
    return json.loads(text), arrays


def _require_readable(label: object, metadata: Mapping[str, str], kind: str, newest_version: int) -> None:
    found = metadata.get("format")
    if found != kind:
        reader = "jit.load" if found == "oarlock.model" else "load"
        raise ValueError(
            f"{label} is a {repr(found) if found else 'plain'} safetensors file, not an {kind} file; "
            f"read it with oarlock.{reader}"
        )
    version = metadata.get("version", "")
    if version not in map(str, range(1, newest_version + 1)):
        raise ValueError(
            f"{label} has format version {version!r}, and this oarlock reads up to version {newest_version}; "
            "upgrade oarlock"
        )
