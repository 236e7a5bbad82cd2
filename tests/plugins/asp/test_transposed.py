"""A transposed convolution is pruned along its channels, which are its weight's first axis."""

import numpy as np
import pytest

import oarlock
from helpers import assert_close, most_in_a_group, normal
from oarlock import nn, static
from oarlock.incubate import asp

SPEC = [static.InputSpec([None, 8, None, None])]


def decoder():
    return nn.Sequential(
        nn.Conv2DTranspose(8, 16, 4, 2, 1),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
        nn.Conv2DTranspose(16, 6, 2, 2),
    )


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_pattern_lies_along_the_channels_and_survives_training(is_loaded, paired, tmp_path):
    model = decoder()
    if is_loaded:
        oarlock.jit.save(model, tmp_path / "model", SPEC)
        model = oarlock.jit.load(tmp_path / "model")
    optimizer = asp.decorate(oarlock.optimizer.SGD(0.1, model.parameters()))
    asp.prune_model(model, paired=paired)
    model.train()
    model(oarlock.to_tensor(normal(2, 8, 3, 3))).square().mean().backward()
    optimizer.step()
    for weight in (one.numpy() for one in model.parameters() if one.ndim == 4):
        assert (most_in_a_group(weight), (weight != 0).mean()) == (2, 0.5)
        assert not paired or np.array_equal(weight[:, ::2] != 0, weight[:, 1::2] != 0)


def test_calibration_loses_less_than_magnitude():
    mixing = normal(8, 8)
    batches = [np.einsum("ij,bjhw->bihw", mixing, normal(8, 8, 6, 6, seed=seed)) for seed in range(5)]
    errors = []
    for options in ({}, {"mask_algo": "sparsegpt", "calibration": batches[1:]}):
        oarlock.seed(0)
        model, x = decoder(), oarlock.to_tensor(batches[0])
        dense = model(x)
        asp.prune_model(model, **options)
        assert most_in_a_group(model[0].weight.numpy()) == 2
        errors.append((model(x) - dense).norm().item())
    assert errors[1] < 0.8 * errors[0]


def test_channels_are_permuted_through_a_resize():
    model, x = decoder(), oarlock.to_tensor(normal(2, 8, 3, 3))
    last = model[3].weight.numpy()
    last[8:] = 0  # which a permutation spreads over the groups, so that nothing is lost
    model[3].weight.set_value(last)
    dense = model(x)
    asp.set_excluded_layers([model[0].weight.name])
    asp.prune_model(model, permute=True)
    assert most_in_a_group(model[3].weight.numpy()) == 2
    assert_close(model(x), dense)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_only_channels_of_one_group_compete(is_loaded, tmp_path):
    model = nn.Sequential(nn.Conv2DTranspose(8, 8, 2, 2, groups=8), nn.Conv2DTranspose(8, 4, 2, 2, groups=2))
    if is_loaded:
        oarlock.jit.save(model, tmp_path / "model", SPEC)
        model = oarlock.jit.load(tmp_path / "model")
    with pytest.warns(UserWarning, match="holds no group of 4 inputs"):
        asp.prune_model(model)
    depthwise, grouped = (one.numpy() for one in model.parameters() if one.ndim == 4)
    assert depthwise.all()
    assert most_in_a_group(grouped) == 2
