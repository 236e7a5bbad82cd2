"""The hooks through which GPUs join oarlock. CuPy is imported only when one is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock import hookimpl
from oarlock_cuda._finding import card_count, card_named, is_gpu_name, what_is_missing

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock_hookspecs import Backend, Collective, PlanCompiler


@hookimpl
def oarlock_unavailable() -> str | None:
    return what_is_missing()


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.device.cuda": "oarlock_cuda"}


@hookimpl
def oarlock_backends(device: str | None) -> list[Backend]:
    names = [f"gpu:{index}" for index in range(card_count())] if device is None else [device]
    if not (cards := [card_named(name) for name in names if is_gpu_name(name)]):
        return []
    from oarlock_cuda._backend import backend_for

    return [backend_for(card) for card in cards]


@hookimpl(trylast=True)
def oarlock_plan_compiler(backend: Backend) -> PlanCompiler | None:
    if backend.name != "cupy":
        return None
    from oarlock_cuda._compiler import compiler_for

    return compiler_for(card_named(backend.device))


@hookimpl(trylast=True)
def oarlock_collective(device: str, rank: int, all_gather: Callable[[Any], list[Any]]) -> Collective | None:
    if not is_gpu_name(device):
        return None
    from oarlock_cuda._nccl import connect

    return connect(card_named(device), rank, all_gather)
