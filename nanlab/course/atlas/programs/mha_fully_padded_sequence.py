import torch
from torch import Tensor, nn


def broken(attention: nn.Module, x: Tensor, padding: Tensor) -> Tensor:
    out, _ = attention(x, x, x, key_padding_mask=padding)
    return out[0].sum()


def fixed(attention: nn.Module, x: Tensor, padding: Tensor) -> Tensor:
    empty = padding.all(dim=1, keepdim=True)
    out, _ = attention(x, x, x, key_padding_mask=padding & ~empty)
    return out[0].sum()


def inputs() -> dict[str, Tensor | nn.Module]:
    return {
        "attention": nn.MultiheadAttention(2, num_heads=1, batch_first=True),
        "x": torch.tensor([[[1.0, -1.0], [0.5, 2.0]], [[0.0, 0.0], [0.0, 0.0]]], requires_grad=True),
        "padding": torch.tensor([[False, False], [True, True]]),
    }
