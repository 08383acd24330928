"""if and else for tensors, where each branch sees only the elements that chose it."""

from collections.abc import Callable, Iterable
from functools import reduce

import torch
from torch import Tensor

from nanlab.safe._inputs import as_floats, describe, require_mask

Branch = Callable[..., Tensor | float]


def where(condition: Tensor, if_true: Branch, if_false: Branch, *operands: Tensor | float) -> Tensor:
    """if_true(*operands) where `condition` holds and if_false(*operands) elsewhere; see `piecewise`.

    >>> s, t = torch.ones(2, requires_grad=True), torch.tensor([0.5, 0.0])
    >>> safe.where(t > 0, lambda s, t: s / t, lambda s, t: s, s, t).sum().backward()
    >>> s.grad.tolist()
    [2.0, 1.0]
    """
    return piecewise([(condition, if_true)], *operands, otherwise=if_false)


def piecewise(
    cases: Iterable[tuple[Tensor, Branch]], *operands: Tensor | float, otherwise: Branch | None = None
) -> Tensor:
    """For each element, the branch of the first (condition, branch) pair that matches, or else `otherwise`.

    A branch is elementwise and takes every non-scalar tensor as an operand. It gets the selected
    elements as 1-D tensors, and returns one of that shape or a Python number. A branch that nothing
    selects is not called.

    >>> x = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True)
    >>> safe.piecewise([(x > 0, torch.sqrt), (x < 0, torch.neg)], x, otherwise=lambda x: 0).sum().backward()
    >>> x.grad.tolist()
    [-1.0, 0.0, 0.25]
    """
    cases = list(cases)
    _check(cases, otherwise)
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    # Broadcasting gives a 0-dim operand dimensions, and with them a say in the dtype that it should not have.
    operands = tuple(
        as_floats(x, *floats)[0] if isinstance(x, Tensor) and not x.ndim and x.is_floating_point() else x
        for x in operands
    )
    conditions = torch.broadcast_tensors(*(condition for condition, _ in cases), *tensors)[: len(cases)]
    shape, device = conditions[0].shape, conditions[0].device
    flat = [x.expand(shape).reshape(-1) if isinstance(x, Tensor) else x for x in operands]

    unclaimed = torch.ones(shape.numel(), dtype=torch.bool, device=device)
    pieces = []
    for condition, branch in zip([*conditions, unclaimed], [*(branch for _, branch in cases), otherwise], strict=True):
        chosen = unclaimed & condition.reshape(-1)
        unclaimed = unclaimed ^ chosen
        index = chosen.nonzero().squeeze(1)
        if len(index):
            if branch is None:
                raise ValueError(f"{len(index)} of {len(chosen)} elements match no condition, and `otherwise` is None")
            # Select first, then compute: what a branch never sees, its backward cannot turn into NaN.
            selected = [x.gather(0, index) if isinstance(x, Tensor) else x for x in flat]
            pieces.append((index, _call(branch, selected, len(index))))

    dtype = _result_dtype([value for _, value in pieces], tensors)
    result = torch.zeros(shape.numel(), dtype=dtype, device=device)
    for index, value in pieces:
        result.scatter_(0, index, torch.as_tensor(value, dtype=dtype, device=device).expand(len(index)))
    # An empty slice keeps each operand in the graph: one that no chosen branch uses gets gradient 0, not None.
    links = [x[:0].to(dtype) for x in flat if isinstance(x, Tensor) and x.requires_grad]
    return torch.cat([result, *links]).view(shape)


def _check(cases: list[tuple[Tensor, Branch]], otherwise: Branch | None) -> None:
    if not cases:
        raise ValueError("piecewise needs at least one (condition, branch) pair, got none")
    for condition, _ in cases:
        require_mask("a condition", condition)
    for branch in [branch for _, branch in cases] + ([] if otherwise is None else [otherwise]):
        if not callable(branch):
            raise TypeError(
                f"a branch must be a function of the operands, got {describe(branch)}: "
                "a finished value has already been computed on every element"
            )


def _call(branch: Branch, selected: list[Tensor | float], count: int) -> Tensor | float:
    rule = "a branch must be elementwise and take every non-scalar tensor as an operand"
    try:
        value = branch(*selected)
    except RuntimeError as error:
        error.add_note(f"This branch was given the {count} elements that chose it; {rule}.")
        raise
    if not (value.shape == (count,) if isinstance(value, Tensor) else isinstance(value, (int, float))):
        raise ValueError(f"a branch was given shape ({count},) and returned {describe(value)}: {rule}")
    return value


def _result_dtype(values: list[Tensor | float], operands: list[Tensor]) -> torch.dtype:
    tensors = [value for value in values if isinstance(value, Tensor)] or operands
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors], torch.bool)
    numbers = [value for value in values if not isinstance(value, Tensor)]
    return reduce(lambda dtype, number: torch.result_type(torch.empty(0, dtype=dtype), number), numbers, dtype)
