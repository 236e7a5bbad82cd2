"""The steps of `prune_model`, for a tool that chooses the weights itself or reports on each.

`weights_of` finds a model's weights, `plan_pruning` computes their masks and new values, and `apply_pruning`
sets them. `permute_channels` and `calibrate` are for a tool that computes the new values itself.
"""

from oarlock_asp._calibration.statistics import Statistics, Survey
from oarlock_asp._exclusions import matching_weights
from oarlock_asp._loading import pattern_as_read
from oarlock_asp._measuring import calibrate, drafting
from oarlock_asp._offered import Algorithm, find_algorithm
from oarlock_asp._planning import PruningRequest, plan_pruning
from oarlock_asp._pruning import apply_pruning
from oarlock_asp._reordering import permute_channels
from oarlock_asp._solving import PrunedWeight
from oarlock_asp._uses import weight_uses
from oarlock_asp._weights import Weight, weights_of

__all__ = [
    "Algorithm",
    "PrunedWeight",
    "PruningRequest",
    "Statistics",
    "Survey",
    "Weight",
    "apply_pruning",
    "calibrate",
    "drafting",
    "find_algorithm",
    "matching_weights",
    "pattern_as_read",
    "permute_channels",
    "plan_pruning",
    "weight_uses",
    "weights_of",
]
