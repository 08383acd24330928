import torch
import torch.nn.functional as F
from torch import Tensor


def broken(query: Tensor, keys: Tensor) -> Tensor:
    with torch.autocast(query.device.type, dtype=torch.float16):
        scores = F.linear(query, keys)
        weights = scores.softmax(dim=0)
    return weights[0]


def fixed(query: Tensor, keys: Tensor) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        scores = F.linear(query.float(), keys.float())
        weights = scores.softmax(dim=0)
    return weights[0]


def inputs() -> dict[str, Tensor]:
    return {
        "query": torch.tensor([256.0, 256.0], requires_grad=True),
        "keys": torch.tensor([[200.0, 200.0], [201.0, 199.0]]),
    }
