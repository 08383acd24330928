"""Hold single entries of a parameter still while an optimizer moves the rest."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from nanlab.safe._inputs import describe, require_mask

# In these, one entry's gradient steers the others, so putting it back afterwards would not undo its effect.
_NOT_ELEMENTWISE = (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon)
# State that belongs to a whole parameter. By shape alone it would pass for per-element on a 0-dim one.
_COUNTERS = ("step", "mu_product", "eta", "mu")


@contextmanager
def frozen(optimizer: Optimizer, masks: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Steps of `optimizer` inside the block leave each parameter's True entries, and their state, bit for bit.

    A zero gradient is not enough: momentum and weight decay move a weight without one. Step counters
    belong to the whole parameter and still advance, so a thawed entry gets less of Adam's bias correction.

    >>> w = torch.tensor([1.0, -torch.inf], requires_grad=True)
    >>> optimizer = torch.optim.SGD([w], lr=0.5, momentum=0.9, weight_decay=0.5)
    >>> w[0].backward()
    >>> with safe.frozen(optimizer, {w: w.isinf()}):
    ...     optimizer.step()
    >>> w.tolist()
    [0.25, -inf]
    """
    indices = _indices(optimizer, masks)
    saved: dict[Tensor, dict[str, Tensor]] = {}

    def entries(parameter: Tensor) -> dict[str, Tensor]:
        state = {"parameter": parameter.detach(), **optimizer.state.get(parameter, {})}
        return {
            name: value
            for name, value in state.items()
            if name not in _COUNTERS and isinstance(value, Tensor) and value.shape == parameter.shape
        }

    def save(*_: object) -> None:
        for parameter, index in indices.items():
            saved[parameter] = {name: value.take(index) for name, value in entries(parameter).items()}

    def restore(*_: object) -> None:
        for parameter, index in indices.items():
            for name, value in entries(parameter).items():
                if name in saved[parameter]:
                    # Copy back, never subtract the update: -inf under weight decay has already become NaN.
                    value.put_(index, saved[parameter][name])
                elif name != "step_size":
                    # State born in this step starts at 0, except Rprop's step size, which is still untouched.
                    value.put_(index, value.new_zeros(len(index)))

    with optimizer.register_step_pre_hook(save), optimizer.register_step_post_hook(restore):
        yield


def _indices(optimizer: Optimizer, masks: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    if isinstance(optimizer, _NOT_ELEMENTWISE):
        raise TypeError(f"frozen needs an optimizer that updates each entry on its own, got {type(optimizer).__name__}")
    owned = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for parameter, mask in masks.items():
        if id(parameter) not in owned:
            raise ValueError(f"{describe(parameter)} is not one of this optimizer's parameters")
        require_mask("a mask", mask)
        sizes = zip(reversed(mask.shape), reversed(parameter.shape), strict=False)
        if mask.ndim > parameter.ndim or any(size not in (1, full) for size, full in sizes):
            raise ValueError(f"a mask of shape {tuple(mask.shape)} does not broadcast to {describe(parameter)}")
    return {x: mask.expand_as(x).flatten().nonzero().flatten().to(x.device) for x, mask in masks.items()}
