"""Images as a model's pixel values."""

from __future__ import annotations

import io
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_hub._missing import require
from oarlock_hub._serving import SampleError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_hub._serving import ImageSettings

_MOST_RESIZED = 1 << 26  # pixels; only a very narrow strip gets there


def is_image(item: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(item, sys.modules["PIL.Image"].Image)


def suffixes() -> set[str]:
    require("serve", "PIL")
    from PIL import Image

    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in _formats()}


def _formats() -> list[str]:
    """Those that hold photos and scans. Pillow hands some of its others to outside programs."""
    from PIL import Image

    Image.init()
    wanted = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF")
    return [kind for kind in wanted if kind in Image.OPEN]


def pixels(item: object, settings: ImageSettings) -> NDArray[np.float32]:
    """`[3, height, width]` from a path, a file's bytes, a Pillow image, or a uint8 array."""
    require("serve", "PIL")
    from PIL import Image

    label = os.fspath(item) if isinstance(item, str | os.PathLike) else "an image"
    try:
        image = _cropped(_in_rgb(item), settings)
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no image {label}; give a file's path, or its bytes") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SampleError(f"{label} cannot be read as an image ({error}); replace or remove it") from error
    values = np.asarray(image, np.float32).transpose(2, 0, 1) * np.float32(settings.rescale)
    mean, std = (np.array(one, np.float32).reshape(-1, 1, 1) for one in (settings.mean, settings.std))
    return np.ascontiguousarray(((values - mean) / std)[:: -1 if settings.is_bgr else 1])


def _in_rgb(item: Any) -> Any:
    from PIL import Image, ImageOps

    if isinstance(item, str | os.PathLike | bytes):
        with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item, formats=_formats()) as opened:
            return _in_rgb(opened)
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] in ((), (3,), (4,)):
        item = Image.fromarray(item)
    if not isinstance(item, Image.Image):
        raise TypeError(
            "an image is a path, a file's bytes, a Pillow image, or a uint8 array of [height, width, 3], not "
            f"{type(item).__name__}{list(getattr(item, 'shape', ())) or ''}"
        )
    image = ImageOps.exif_transpose(item)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")


def _cropped(image: Any, settings: ImageSettings) -> Any:
    sizes = settings.resize
    if len(sizes) == 1:
        sizes = [int(sizes[0] * side / min(image.size)) for side in image.size[::-1]]
    if sizes[0] * sizes[1] > _MOST_RESIZED:
        raise ValueError(f"{image.width} by {image.height} pixels is too narrow a strip")
    margins = [(have - want) / 2 for have, want in zip(sizes, settings.size, strict=True)]
    top, left = (round(one) if settings.rounds_margins else int(one // 1) for one in margins)
    box = left, top, left + settings.size[1], top + settings.size[0]
    return image.resize(sizes[::-1], settings.resample).crop(box)
