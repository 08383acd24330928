import torch
from torch import Tensor


def broken(pixels: Tensor) -> Tensor:
    corrected = pixels.pow(1.5)
    return corrected.sum()


def fixed(pixels: Tensor) -> Tensor:
    corrected = pixels.clamp(min=0).pow(1.5)
    return corrected.sum()


def inputs() -> dict[str, Tensor]:
    return {"pixels": torch.tensor([0.25, -0.01], requires_grad=True)}
