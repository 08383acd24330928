import math

import torch
import torch.nn.functional as F
from torch import Tensor


def broken(weight: Tensor, rows: Tensor) -> Tensor:
    complete = ~rows.isnan().any(dim=1)
    out = F.linear(rows, weight)
    return out[complete].sum()


def fixed(weight: Tensor, rows: Tensor) -> Tensor:
    complete = ~rows.isnan().any(dim=1)
    out = F.linear(rows[complete], weight)
    return out.sum()


def inputs() -> dict[str, Tensor]:
    return {
        "weight": torch.tensor([[0.5, -1.0]], requires_grad=True),
        "rows": torch.tensor([[1.0, 2.0], [math.nan, 3.0]]),
    }
