"""Questions about the cards. `device` is a number, a name or a place; by default, the current GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import oarlock
from oarlock_cuda._finding import card_count, card_named

if TYPE_CHECKING:
    from oarlock_cuda._card import Card

Which: TypeAlias = "oarlock.device.Place | str | int | None"


def _card(device: Which) -> Card:
    if device is None:
        device = current if (current := oarlock.get_device()).startswith("gpu") else "gpu"
    return card_named(f"gpu:{device}" if isinstance(device, int) else str(getattr(device, "device", device)))


def device_count() -> int:
    """How many GPUs can be used; 0 without CuPy or a driver."""
    return card_count()


def get_device_name(device: Which = None) -> str:
    """The card's model."""
    card = _card(device)
    return str(card.cupy.cuda.runtime.getDeviceProperties(card.index)["name"].decode())


def synchronize(device: Which = None) -> None:
    """Wait until the card has done the work that was queued. Only timing needs this."""
    _card(device).synchronize()


def memory_allocated(device: Which = None) -> int:
    """The bytes that tensors and plans hold."""
    with _card(device) as card:
        return int(card.cupy.get_default_memory_pool().used_bytes())


def memory_reserved(device: Which = None) -> int:
    """Those bytes, with the ones that are kept for reuse."""
    with _card(device) as card:
        return int(card.cupy.get_default_memory_pool().total_bytes())


def empty_cache(device: Which = None) -> None:
    """Give back the memory that is kept for reuse, and that which plans work in."""
    _card(device).release_memory()
