import inspect

import torch
from torch import nn

INF, NAN = float("inf"), float("nan")


def leaf(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).clone().requires_grad_()


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator(torch.get_default_device()).manual_seed(0))


def small_attention():
    torch.manual_seed(0)
    return nn.MultiheadAttention(4, 1, batch_first=True)


def cases(module):
    found = inspect.getmembers(module, inspect.isfunction)
    return [case for name, case in found if case.__module__ == module.__name__ and not name.startswith("_")]


def culprits(case):
    lines, start = inspect.getsourcelines(case)
    return [start + n for n, line in enumerate(lines) if "# <- culprit" in line]


def fails_unwatched(case):
    """Whether plain autograd gives inf or NaN: some of the programs are cured in newer torch."""
    fn, inputs = case()
    loss = fn(*inputs)
    loss.backward()
    return not all(t.isfinite().all() for t in (loss, *(x.grad for x in inputs if x.grad is not None)))
