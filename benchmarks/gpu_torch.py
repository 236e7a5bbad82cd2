"""torch's side of `gpu.py`: TF32, fused optimizers, and the whole step as one CUDA graph if asked."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from gpu_cases import PRODUCTS_IN_A_CALL, batches_on_the_card, operands
from harness import Work
from training_cases import Case
from training_torch import model_for

DEVICE = "cuda"
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _upload(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).to(DEVICE)


def _as_graph(
    step: Step, model: nn.Module, optimizer: torch.optim.Optimizer, batch: list[torch.Tensor]
) -> Step:
    """The steps that capturing needs first are undone, so that the losses can be compared."""
    first_values, side = copy.deepcopy(model.state_dict()), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(*batch)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step(*batch)
    model.load_state_dict(first_values)
    for state in optimizer.state.values():
        for tensor in filter(torch.is_tensor, state.values()):
            tensor.zero_()

    def replay(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        batch[0].copy_(x)
        batch[1].copy_(y)
        graph.replay()
        return loss

    replay.keeps_alive = step  # a graph has only the addresses of the weights and the optimizer's state
    return replay


def training_step(case: Case, narrow: bool, *, graphed: bool = False) -> Work:
    torch.set_float32_matmul_precision("high")
    model, batches = model_for(case).to(DEVICE), batches_on_the_card(case, _upload)
    options = {"capturable": True} if graphed and case.optimizer == "Adam" else {}
    optimizer = getattr(torch.optim, case.optimizer)(
        model.parameters(), case.learning_rate, fused=True, **options
    )
    loss_of = nn.functional.cross_entropy if case.classifies else nn.functional.mse_loss

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=narrow, cache_enabled=not graphed):
            result = model(x)
        loss = loss_of(result.float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = _as_graph(step, model, optimizer, list(map(_upload, next(case.batches())))) if graphed else step
    return lambda: run(*next(batches)).item()


def products(rows: int, inputs: int, outputs: int) -> Work:
    x, weight = (_upload(one).bfloat16() for one in operands(rows, inputs, outputs))

    def work() -> Any:
        for _ in range(PRODUCTS_IN_A_CALL):
            last = x @ weight
        return last[-1].cpu().float().numpy()

    return work
