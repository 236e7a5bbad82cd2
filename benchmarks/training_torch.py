"""Training steps in torch, with fused optimizers and channels-last convolutions."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from harness import Work
from training_cases import Case, Conv, Dense, Encoder, Layer, Weights


def _module(layer: Layer) -> nn.Module:
    match layer:
        case Dense(inputs, outputs):
            return nn.Linear(inputs, outputs)
        case Conv(inputs, outputs):
            return nn.Conv2d(inputs, outputs, 3, padding=1)
        case Encoder(width, heads, hidden):
            return nn.TransformerEncoderLayer(width, heads, hidden, dropout=0.0, batch_first=True)
        case "pool":
            return nn.MaxPool2d(2)
    return nn.ReLU(inplace=True) if layer == "relu" else nn.Flatten()


def _state(layer: Layer, weights: Weights) -> dict[str, torch.Tensor]:
    """torch keeps matrices as [outputs, inputs], and attention's first three as one."""
    state = {name: value.T if value.ndim == 2 else value for name, value in weights.items()}
    if isinstance(layer, Encoder):
        for kind in ("weight", "bias"):
            parts = [state.pop(f"self_attn.{part}_proj.{kind}") for part in "qkv"]
            state[f"self_attn.in_proj_{kind}"] = np.concatenate(parts)
    return {name: torch.from_numpy(value) for name, value in state.items()}


def model_for(case: Case) -> nn.Module:
    model = nn.Sequential(*map(_module, case.layers))
    for module, layer, weights in zip(model, case.layers, case.weights(), strict=True):
        module.load_state_dict(_state(layer, weights))
    return model.to(memory_format=torch.channels_last)


def training_step(case: Case, *, compiled: bool = False, bfloat16: bool = False) -> Work:
    model = model_for(case)
    optimizer = getattr(torch.optim, case.optimizer)(model.parameters(), lr=case.learning_rate, fused=True)
    loss_of = nn.functional.cross_entropy if case.classifies else nn.functional.mse_loss
    batches = case.batches()

    def forward(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return loss_of(model(x), y)

    run = torch.compile(forward, dynamic=False, fullgraph=True) if compiled else forward

    def autocast(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return run(x, y)

    forward_pass = autocast if bfloat16 else run

    def step() -> float:
        loss = forward_pass(*map(torch.from_numpy, next(batches)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
