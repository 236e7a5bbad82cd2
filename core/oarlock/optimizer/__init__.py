"""Optimizers. The same code updates parameters eagerly and records the update into a Program."""

from oarlock.optimizer import lr
from oarlock.optimizer._base import Optimizer, Slot
from oarlock.optimizer._rules import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Momentum", "Optimizer", "RMSProp", "Slot", "lr"]
