"""Layers and losses."""

from oarlock.extension import Layer
from oarlock.nn import functional, initializer
from oarlock.nn._containers import LayerList, Sequential
from oarlock.nn._layers import Flatten, Linear, ReLU, Sigmoid, Softmax, Tanh
from oarlock.nn._losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "Flatten",
    "L1Loss",
    "Layer",
    "LayerList",
    "Linear",
    "MSELoss",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
    "initializer",
]
