"""Compiling plans, and reaching the arrays behind tensors."""

from oarlock._kernel.base.randomness import next_seed
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.executor.fusion import Group, fuse_elementwise, merge_runs
from oarlock._kernel.executor.liveness import lifetimes
from oarlock._kernel.executor.segment import InterpretedSegment, PlanLine, Segment
from oarlock._model.cores import thread_count
from oarlock._model.introspection import host_array, storage_of, tensor_of
from oarlock._ops.dropout import least_kept, random_words, words_key
from oarlock._ops.exchange import move_in_place
from oarlock._ops.loaded_storage import LoadedStorage, offload_variable

__all__ = [
    "Group",
    "InterpretedSegment",
    "LoadedStorage",
    "PlanLine",
    "Segment",
    "Storage",
    "fuse_elementwise",
    "host_array",
    "least_kept",
    "lifetimes",
    "merge_runs",
    "move_in_place",
    "next_seed",
    "offload_variable",
    "random_words",
    "storage_of",
    "tensor_of",
    "thread_count",
    "words_key",
]
