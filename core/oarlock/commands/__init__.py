"""What the subcommands of `oarlock` share, those of plugins too."""

from oarlock.commands._models import format_of, weight_kernels
from oarlock.commands._output import plain_errors, print_table
from oarlock.commands._samples import made_up_inputs, read_samples
from oarlock.commands._timing import latencies

__all__ = [
    "format_of",
    "latencies",
    "made_up_inputs",
    "plain_errors",
    "print_table",
    "read_samples",
    "weight_kernels",
]
