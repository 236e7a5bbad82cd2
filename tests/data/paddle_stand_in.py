"""Imported under the name `paddle`: as much of its shape as the tests of mixed scripts need."""

from types import SimpleNamespace

import numpy as np


class Thing:
    def __init__(self, *arguments):
        pass

    def __call__(self, parameter, block):
        pass


class Tensor(Thing):
    def __array__(self, dtype=None, copy=None):
        return np.ones(2, "float32")


class Layer(Thing):
    weight = Tensor()

    def parameters(self):
        return [self.weight]


class Dataset:
    pass


class IterableDataset(Dataset):
    pass


class Adam:
    def __init__(self, parameters):
        self.parameters = parameters

    def step(self):
        return [one._grad_ivar() for one in self.parameters]


def relu(x):
    raise ValueError("argument (position 0) is of the wrong type")


ones, ParamAttr, float32 = Tensor, Thing, Thing()
nn = SimpleNamespace(Layer=Layer, Linear=Layer, ClipGradByNorm=Thing)
nn.functional, nn.initializer = SimpleNamespace(relu=relu), SimpleNamespace(Normal=Thing)
optimizer = SimpleNamespace(Adam=Adam, lr=SimpleNamespace(StepDecay=Thing))
regularizer = SimpleNamespace(L2Decay=Thing)
io = SimpleNamespace(Dataset=Dataset, IterableDataset=IterableDataset)
