"""n:m sparsity. Use it as `oarlock.incubate.asp` or `oarlock.static.sparsity`."""

from oarlock_asp._exclusions import reset_excluded_layers, set_excluded_layers
from oarlock_asp._offered import mask_algorithms
from oarlock_asp._pruning import calculate_density, prune_model, remove_masks
from oarlock_asp._supported import MaskAlgo, add_supported_layer
from oarlock_asp._training import decorate

__all__ = [
    "MaskAlgo",
    "add_supported_layer",
    "calculate_density",
    "decorate",
    "mask_algorithms",
    "prune_model",
    "remove_masks",
    "reset_excluded_layers",
    "set_excluded_layers",
]
