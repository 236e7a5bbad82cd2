"""The contract between oarlock and its plugins: hook specifications and protocols."""

from oarlock_hookspecs import hooks
from oarlock_hookspecs._protocols import (
    Array,
    Backend,
    Collective,
    CompiledSegment,
    CompressedLayer,
    DriftMetric,
    FloatLayer,
    Kernel,
    MaskAlgorithm,
    ModelFormat,
    ModelSource,
    ParameterState,
    PlanCompiler,
    Recipe,
    SegmentRunner,
    StartupStrategy,
)
from oarlock_hookspecs.hooks import hookimpl

__all__ = [
    "Array",
    "Backend",
    "Collective",
    "CompiledSegment",
    "CompressedLayer",
    "DriftMetric",
    "FloatLayer",
    "Kernel",
    "MaskAlgorithm",
    "ModelFormat",
    "ModelSource",
    "ParameterState",
    "PlanCompiler",
    "Recipe",
    "SegmentRunner",
    "StartupStrategy",
    "hookimpl",
    "hooks",
]
