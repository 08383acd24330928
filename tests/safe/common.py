import torch


def leaves(point, dtype=torch.float64, device="cpu"):
    return [torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for x in point]
