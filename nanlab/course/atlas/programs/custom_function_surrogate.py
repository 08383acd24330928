from typing import Any

import torch
from torch import Tensor


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, voltage: Tensor) -> Tensor:
        ctx.save_for_backward(voltage)
        return (voltage > 0).to(voltage.dtype)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Tensor:
        decay = torch.exp(-ctx.saved_tensors[0])
        return incoming * decay / (1 + decay).square()


class StableSpike(Spike):
    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Tensor:
        (voltage,) = ctx.saved_tensors
        return incoming * voltage.sigmoid() * (-voltage).sigmoid()


def broken(voltage: Tensor) -> Tensor:
    return Spike.apply(voltage).sum()


def fixed(voltage: Tensor) -> Tensor:
    return StableSpike.apply(voltage).sum()


def inputs() -> dict[str, Tensor]:
    return {"voltage": torch.tensor([0.0, -110.0], requires_grad=True)}
