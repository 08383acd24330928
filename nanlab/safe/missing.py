"""A loss for targets with gaps."""

import torch
from torch import Tensor

from nanlab.safe._inputs import as_floats, require_mask, widen


def masked_mse(prediction: Tensor, target: Tensor, mask: Tensor | None = None, reduction: str = "mean") -> Tensor:
    """Squared error over the observed entries: those whose target is not NaN and whose `mask` is True.

    `reduction` is "mean" (over the observed entries; 0 if there are none), "sum" or "none" (0 in the
    gaps). A NaN prediction for an observed target stays NaN.

    >>> prediction = torch.zeros(2, requires_grad=True)
    >>> safe.masked_mse(prediction, torch.tensor([torch.nan, 1.0])).backward()
    >>> prediction.grad.tolist()
    [0.0, -2.0]
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    prediction, target = as_floats(prediction, target)
    observed = ~target.isnan()
    if mask is not None:
        require_mask("mask", mask)
        observed = observed & mask
    # Mask before the square. Its backward multiplies by the error, and 0 * NaN is NaN;
    # a subtraction's backward never looks at the values.
    error = torch.where(observed, widen(prediction) - widen(target), 0)
    loss = error * error
    if reduction != "none":
        loss = loss.sum()
    if reduction == "mean":
        count = observed.expand_as(error).count_nonzero()
        loss = loss / count.masked_fill(count == 0, 1)
    return loss.to(prediction.dtype)
