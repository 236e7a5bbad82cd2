"""The processor to compile for."""

from __future__ import annotations

import ctypes
import functools
import itertools
import json
import os
import sys
from pathlib import Path

import attrs
import numpy as np

from oarlock_native._codegen import cache

_AVX2 = "sse2 ssse3 avx avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
INSTRUCTION_SETS = {
    "sse2": "sse2",
    "avx2": _AVX2,
    "avx-vnni": f"{_AVX2} avxvnni",
    "avx512": _AVX512,
    "avx512-vnni": f"{_AVX512} avx512vnni",
    "avx512-bf16": f"{_AVX512} avx512vnni avx512bf16",
    "amx": f"{_AVX512} avx512vnni amx-tile amx-int8",
    "amx-bf16": f"{_AVX512} avx512vnni avx512bf16 amx-tile amx-int8 amx-bf16",
    "neon": "neon",
    "neon-dotprod": "neon dotprod",
    "neon-bf16": "neon dotprod bf16",
}
"""The choices for `OARLOCK_ISA`, with their features as LLVM names them."""


@attrs.frozen(cache_hash=True)
class Target:
    """A processor, as LLVM names it."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @functools.cached_property
    def lanes(self) -> int:
        """The float32 values in one vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @functools.cached_property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or self.is_arm else 16

    @property
    def instruction_sets(self) -> list[str]:
        return [name for name, needs in INSTRUCTION_SETS.items() if all(map(self.has, needs.split()))]

    def limited_to(self, name: str) -> Target:
        if name not in self.instruction_sets:
            raise ValueError(
                f"OARLOCK_ISA is {name!r}, but this processor has only {self.instruction_sets}; choose one "
                "of those, or unset it"
            )
        features = ",".join(f"+{feature}" for feature in INSTRUCTION_SETS[name].split())
        return Target(self.triple, "x86-64" if self.is_x86 else "generic", features)


def _identity() -> str | None:
    """What tells this processor from the others that share a cache, where Linux says so.

    NumPy asks the processor itself, and so also notices an emulator that has fewer instructions.
    """
    try:
        with Path("/proc/cpuinfo").open() as file:
            lines = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
        first = {name.strip(): value for name, _, value in lines}
        identity = [first[name] for name in ("vendor_id", "cpu family", "model", "flags")]
    except (OSError, KeyError):
        return None
    return repr((identity, _simd_extensions()))


def _simd_extensions() -> list[str]:
    seen = np.show_config(mode="dicts")["SIMD Extensions"]
    return [*seen.get("baseline", ()), *seen.get("found", ())]


@functools.cache
def processor() -> Target:
    key = (identity := _identity()) and cache.key_of(identity)
    if not key or (fields := cache.read(key)) is None:
        from oarlock_native._codegen import llvm

        fields = json.dumps(llvm.describe_host()).encode()
        if key:
            cache.write(key, fields)
    found = Target(*json.loads(fields))
    if found.is_arm:  # LLVM lists no features on some systems, and under an emulator
        features = [found.features, "+neon", "+dotprod" * ("ASIMDDP" in _simd_extensions())]
        features.append("+bf16" * _has_arm_bfloat16())
        return attrs.evolve(found, features=",".join(filter(None, features)))
    if found.has("amx-tile") and not _may_use_amx():
        return attrs.evolve(found, features=found.features.replace("+amx", "-amx"))
    return found


def _has_arm_bfloat16() -> bool:
    second_capabilities, bfloat16 = ctypes.c_ulong(26), 1 << 14
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(second_capabilities) & bfloat16)


def _may_use_amx() -> bool:
    """Linux lends the tile registers only to a process that asks, and to its forks."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(
        arch_prctl, request_permission, tile_data
    )


@functools.cache
def host() -> Target:
    """This processor, or the instruction set that `OARLOCK_ISA` names.

    bfloat16 instructions are used unasked only where they are known to be faster than float32: on AMD's Zen.
    """
    found, name = processor(), os.environ.get("OARLOCK_ISA")
    if name:
        return found.limited_to(name)
    if found.cpu.startswith("znver"):
        return found
    features = (f"-{one[1:]}" if one.endswith("bf16") else one for one in found.features.split(","))
    return attrs.evolve(found, features=",".join(features))
