"""Finding a metric, and its drift with a 95% interval, as `oarlock compress` does."""

from oarlock_compress._outcome import Figure
from oarlock_compress._quality.judge import figure_of, find_metric
from oarlock_compress._quality.outputs import KINDS

__all__ = ["KINDS", "Figure", "figure_of", "find_metric"]
