"""Scripts with one import of real Paddle left in. `real` is that, or a stand-in."""

import numpy as np

import oarlock
from oarlock import nn

MIXED = "mixes real Paddle with oarlock.*write `import oarlock.nn as nn`"


def holding(base, make):
    class Model(base):
        def __init__(self):
            super().__init__()
            self.part = make()

        def forward(self, x):
            return self.part(x)

    return Model()


def sgd(**options):
    return oarlock.optimizer.SGD(**{"parameters": nn.Linear(3, 2).parameters(), **options})


def trained_by(optimizer):
    layer = nn.Linear(3, 2)
    layer(oarlock.ones([1, 3])).sum().backward()
    optimizer(parameters=layer.parameters()).step()


REFUSED = [
    line.strip()
    for line in """
    holding(nn.Layer, lambda: real.nn.Linear(3, 2))
    holding(nn.Layer, lambda: real.nn.Linear(3, 2).weight)
    holding(real.nn.Layer, lambda: nn.Linear(3, 2))
    holding(nn.Layer, lambda: real.nn.functional.relu)(oarlock.ones([2]))
    nn.Sequential(real.nn.Linear(3, 2))
    nn.Linear(3, 2)(real.ones([2, 3]))
    nn.GRU(3, 2)(real.ones([1, 2, 3]))
    nn.functional.cross_entropy(oarlock.ones([2, 3]), real.ones([2]))
    oarlock.concat([oarlock.ones([2]), real.ones([2])])
    oarlock.ones([2]) + real.ones([2])
    oarlock.ones([2]) == real.ones([2])
    oarlock.ones([2])[real.ones([2])]
    oarlock.ones([2], real.float32)
    oarlock.ones([2]).astype(real.float32)
    oarlock.to_tensor([1], real.float32)
    nn.Linear(3, 2, real.ParamAttr())
    nn.Linear(3, 2, real.nn.initializer.Normal())
    oarlock.ParamAttr(initializer=real.nn.initializer.Normal())
    oarlock.ParamAttr(regularizer=real.regularizer.L2Decay(0.1))
    sgd(parameters=real.nn.Linear(3, 2).parameters())
    sgd(learning_rate=real.optimizer.lr.StepDecay(0.1, 2))
    sgd(weight_decay=real.regularizer.L2Decay(0.1))
    sgd(grad_clip=real.nn.ClipGradByNorm(1.0))
    oarlock.optimizer.lr.LinearWarmup(real.optimizer.lr.StepDecay(0.1, 2), 2, 0, 0.1)
    nn.utils.clip_grad_norm_(real.nn.Linear(3, 2).parameters(), 1.0)
    trained_by(real.optimizer.Adam)
    oarlock.io.DataLoader(real.io.IterableDataset())
    list(oarlock.io.DataLoader([real.ones([2])]))
    oarlock.jit.to_static(real.nn.Linear(3, 2))
    oarlock.summary(real.nn.Linear(3, 2), (1, 3))
    """.strip().splitlines()
]


def run(line, real):
    return eval(line, {**globals(), "real": real})


def check_what_still_works(real):
    class Rows(real.io.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.float32([index])

    assert oarlock.to_tensor(real.ones([2])).tolist() == [1, 1]
    (layer := nn.Linear(3, 2)).bias.set_value(real.ones([2]))
    assert layer.bias.tolist() == [1, 1]
    assert [one.tolist() for one in oarlock.io.DataLoader(Rows(), batch_size=2)] == [[[0], [1]]]
