"""What this machine is, and the least time in which it could do a workload."""

from __future__ import annotations

import os
import platform
import resource
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from cost import Cost

_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8")
_PACKAGES = ("numpy", "torch", "paddlepaddle", "jax", "onnxruntime", "openvino", "nncf")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if "model name" in line]
    cpu = names[0] if names else platform.processor() or platform.machine()
    versions = [f"{name} {each.version}" for name in _PACKAGES for each in metadata.distributions(name=name)]
    flags = next((line.split() for line in lines if line.startswith("flags")), [])
    cpu += "".join(f", {flag}" for flag in _FLAGS if flag in flags)
    return f"{cpu}, {cores()} cores; Python {platform.python_version()}, {', '.join(versions)}"


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def own_peak_bytes() -> int:
    """Linux's `getrusage` starts from the parent's peak, so the process's status is read where it has one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return peak_bytes(resource.getrusage(resource.RUSAGE_SELF))


@dataclass(frozen=True)
class Peaks:
    flops_per_second: float
    bytes_per_second: dict[int, float]
    """By the size of what is read, since small workloads stay in a cache."""
    int8_per_second: float = 0
    int8_instruction: str = ""

    def floor(self, cost: Cost, int8: bool = False) -> float:
        """Seconds. Rounding the size down can only lower them, so they stay a floor."""
        size = max((size for size in self.bytes_per_second if size <= cost.bytes), default=0)
        bandwidth = max(rate for each, rate in self.bytes_per_second.items() if each >= size)
        return max(
            cost.flops / (self.int8_per_second if int8 else self.flops_per_second), cost.bytes / bandwidth
        )

    def __str__(self) -> str:
        sizes = sorted(self.bytes_per_second)[::-3][::-1]
        rates = [f"{self.bytes_per_second[size] / 1e9:.0f} GB/s at {size / 2**20:g} MiB" for size in sizes]
        int8 = f"{self.int8_per_second / 1e9:.0f} GOP/s in int8 by `{self.int8_instruction}`"
        return f"{self.flops_per_second / 1e9:.0f} GFLOP/s; {int8}; reads of {', '.join(rates)}"
