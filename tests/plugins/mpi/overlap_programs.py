"""What each rank runs to test the all-reduce that goes on during the backward pass. Any number may run it."""

import contextlib
import sys
import time

import numpy as np
import oarlock.distributed as dist
import pytest
from oarlock.runner import Context, Phase

import oarlock
from helpers import assert_close, mlp, normal
from oarlock import nn, static
from oarlock.autograd import register_backward_final_hook
from oarlock_mpi._world import world
from runner_helpers import wait_until

RANK, SIZE = dist.get_rank(), dist.get_world_size()
TINY = {"comm_buffer_size": 1e-6}  # a bucket for each parameter


def rows(rank, width=4):
    return oarlock.to_tensor(normal(3, width, seed=rank))


def twins(make, **options):
    oarlock.seed(0)
    model = oarlock.DataParallel(make(), **options)
    oarlock.seed(0)
    return model, make()


def assert_same_gradients(model, alone):
    for own, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert (own.grad is None) == (expected.grad is None)
        if own.grad is not None:
            assert_close(own.grad.numpy(), expected.grad.numpy())
            dist.all_gather(everyones := [], oarlock.to_tensor(own.grad.numpy()))
            assert all(one.tolist() == own.grad.tolist() for one in everyones)


def sums_arrive_while_the_backward_pass_stands_still():
    """With the default buckets. The first layer's hook waits, and makes no MPI call, until there is a sum."""
    waited = []

    def wait_for_a_sum():
        waited.append(bool(wait_until(lambda: world().reducer._rounds.sums, 30)))

    def make():
        layer = mlp(4, 512, 512, 1)
        layer[0].weight.register_reduce_hook(wait_for_a_sum)
        return layer

    for wrap_model, wrap_step in [(0, 0), (1, 0), (0, 1)]:
        oarlock.seed(0)
        model = oarlock.DataParallel(oarlock.jit.to_static(make()) if wrap_model else make())
        oarlock.seed(0)
        alone = mlp(4, 512, 512, 1)

        def step(x, model=model):
            model(x).mean().backward()

        (oarlock.jit.to_static(step) if wrap_step else step)(rows(RANK))
        alone(oarlock.concat(list(map(rows, range(SIZE))))).mean().backward()
        for own, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(own.grad, expected.grad)
        model.clear_gradients(False)

    phase = Phase("main", scope=static.Scope())
    with static.program_guard(phase.main_program, phase.startup_program):
        loss = (layer := make())(static.data("x", [None, 4])).mean()
    phase.minimize(loss, lambda parameters: oarlock.optimizer.SGD(0.1, parameters=parameters))
    dist.CollectiveStartup(context := Context(phase)).startup(context)
    context.exe.run(phase.main_program, {"x": rows(RANK)}, scope=phase.scope)
    with static.scope_guard(phase.scope):
        dist.all_gather(weights := [], oarlock.to_tensor(layer[2].weight.numpy()))
    context.fleet.close()
    assert all(np.array_equal(one, weights[0]) for one in weights)
    assert waited == [True] * 4


class Shuffled(nn.Layer):
    """Each rank uses the layers in another order, leaves one out, and reads the table in its own way."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, sparse=True)
        self.parts = nn.LayerList([nn.Linear(4, 4) for _ in range(4)])

    def forward(self, rank):
        x = rows(rank) + (self.table(oarlock.to_tensor([1, 1, 3])) if rank else self.table.weight[:3])
        for index in range(rank, rank + 3):
            x = self.parts[index % 4](x).tanh()
        return x.sum()


def mean_backward(alone, ranks=range(SIZE)):
    (sum(map(alone, ranks)) / len(ranks)).backward()


def neither_the_order_of_hooks_nor_their_timing_matters():
    results = []
    for slow_rank in range(SIZE):
        model, alone = twins(Shuffled, comm_buffer_size=1e-4)
        for parameter in model.parameters() if slow_rank == RANK else ():
            parameter.register_reduce_hook(lambda: time.sleep(0.005))
        model(RANK).backward()
        mean_backward(alone)
        assert_same_gradients(model, alone)
        results.append([one.grad.tolist() for one in model.parameters()])
        model.clear_gradients(False)
    assert results == results[:1] * SIZE


def later_hooks_edit_the_gradients_before_they_are_averaged():
    model, alone = twins(Shuffled, **TINY)
    first, second = model.parameters()[5:7]  # which ranks 0 to 2 all use
    first.register_reduce_hook(lambda: first.grad.scale_(2) if RANK else None)
    register_backward_final_hook(lambda: second.clear_grad(False))
    model(RANK).backward()
    for rank in range(SIZE):
        with alone.parameters()[5].register_hook(lambda grad, rank=rank: grad * (2 if rank else 1)):
            (alone(rank) / SIZE).backward()
    alone.parameters()[6].clear_grad(False)
    assert_same_gradients(model, alone)
    model.clear_gradients(False)


def a_failed_pass_is_retried_or_given_up():
    for retries in (True, False):
        model, alone = twins(Shuffled, **TINY)
        with model.join():
            if RANK == 1:
                with (
                    model.parameters()[5].register_reduce_hook(lambda: 1 / 0),
                    pytest.raises(ZeroDivisionError),
                ):
                    (model(RANK) * 100).backward()
                model.clear_gradients(False)
            if retries or RANK != 1:
                model(RANK).backward()
                mean_backward(alone, [rank for rank in range(SIZE) if retries or rank != 1])
                for own, expected in zip(model.parameters(), alone.parameters(), strict=True):
                    assert own.grad is expected.grad or np.allclose(own.grad, expected.grad, atol=1e-6)
        model.clear_gradients(False)


def a_hook_may_call_the_other_ranks():
    model, alone = twins(Shuffled, **TINY)
    counts = []
    model.parameters()[5].register_hook(lambda _: dist.all_gather(counts, oarlock.ones([1])))
    model(RANK).backward()
    mean_backward(alone)
    assert len(counts) == SIZE
    assert_same_gradients(model, alone)
    model.clear_gradients(False)


def accumulating_over_other_layers():
    model, alone = twins(Shuffled, **TINY)
    for block, rank in [(model.no_sync(), RANK + 1), (contextlib.nullcontext(), RANK)]:
        with block:
            model(rank).backward()
    mean_backward(alone, range(1, SIZE + 1))
    mean_backward(alone)
    assert_same_gradients(model, alone)
    model.clear_gradients(False)


if __name__ == "__main__":
    sums_arrive_while_the_backward_pass_stands_still()
    neither_the_order_of_hooks_nor_their_timing_matters()
    later_hooks_edit_the_gradients_before_they_are_averaged()
    a_failed_pass_is_retried_or_given_up()
    a_hook_may_call_the_other_ranks()
    accumulating_over_other_layers()
    sys.stdout.write(f"{RANK} passed\n")
