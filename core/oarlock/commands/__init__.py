"""The subcommands of `oarlock` that take any model, and what they share with those of plugins."""

from oarlock.commands._bench import bench
from oarlock.commands._inspect import inspect
from oarlock.commands._models import format_of, weight_kernels
from oarlock.commands._output import plain_errors, print_table
from oarlock.commands._samples import made_up_inputs, read_samples
from oarlock.commands._timing import latencies

__all__ = [
    "bench",
    "format_of",
    "inspect",
    "latencies",
    "made_up_inputs",
    "plain_errors",
    "print_table",
    "read_samples",
    "weight_kernels",
]
