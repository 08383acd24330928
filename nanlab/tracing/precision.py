"""Tells a true zero from one that the dtype made, by redoing the last few steps in float64."""

import cmath
from dataclasses import dataclass

import torch
from torch import Tensor

from nanlab.tracing import ops
from nanlab.tracing.elements import Index, element_at, first_true, unravel
from nanlab.tracing.invocation import substitute, tensors_in
from nanlab.tracing.record import Call, Value

_DEPTH = 5
_MAX_SIZE = 1 << 20
_NEVER_ZERO = ("exp", "exp2", "sigmoid", "softmax", "softplus", "erfc")
_NEVER_ONE = ("sigmoid", "tanh", "softmax")


@dataclass(frozen=True)
class LostDigits:
    """A call whose result is exactly 0 or 1 only for lack of range or precision."""

    call: Call
    dtype: torch.dtype
    became: int
    underflow: bool  # as opposed to rounding
    true_value: float | None = None


class Float64:
    def __init__(self) -> None:
        self._done: dict[Value, Tensor | None] = {}

    def of(self, value: Value, depth: int = _DEPTH) -> Tensor | None:
        """The tensor as it would be had the last steps to it run in float64."""
        if value not in self._done:
            redone = self._redo(value, depth) if depth else None
            actual = value.tensor() if redone is None else None
            if actual is not None and actual.numel() <= _MAX_SIZE:
                redone = actual.cpu().double() if actual.is_floating_point() else actual.cpu()
            self._done[value] = redone
        return self._done[value]

    def _redo(self, value: Value, depth: int) -> Tensor | None:
        call = value.call
        if call is None or call.recipe is None or value not in call.results or not value.dtype.is_floating_point:
            return None
        if ops.may_be_random(call.name) or not 0 < len(call.operands) <= 8:
            return None
        operands = [self.of(operand, depth - 1) for operand in call.operands]
        if call.name in ops.CASTS:
            return operands[0] if call.operands[0].dtype.is_floating_point else None
        if any(operand is None for operand in operands):
            return None
        func, args, kwargs = call.recipe
        supply = (operand.clone() for operand in tensors_in(operands))
        args = substitute(args, Value, supply)
        kwargs = dict(zip(kwargs, substitute(kwargs.values(), Value, supply), strict=True))
        try:
            result = (tensors_in([func(*args, **kwargs)]) or tensors_in(args))[call.results.index(value)]
        except Exception:  # not every call takes float64 on the CPU.
            return None
        return result.cpu().double() if result.shape == value.shape else None

    def is_finite_in_float32(self, value: Value, position: int) -> bool:
        wide = self.of(value)
        return (
            wide is not None and position < wide.numel() and cmath.isfinite(wide.float().reshape(-1)[position].item())
        )

    def why_zero(self, value: Value, index: Index, depth: int = _DEPTH) -> LostDigits | None:
        """The step at which this zero was made from a number that is not zero."""
        call, actual = value.call, value.tensor()
        if call is None or not depth or not value.dtype.is_floating_point:
            return None
        if actual is not None and element_at(actual, index) != 0:
            return None
        if call.name in _NEVER_ZERO and not call.births and actual is not None:
            return LostDigits(call, value.dtype, 0, True, self._at(value, index))
        if actual is None:
            return None
        for parent in call.operands if call.name == "sub" else ():
            source = parent.call.operands[0] if parent.call and parent.call.name in ("pow", "square") else parent
            if source.call and source.call.name in _NEVER_ONE and not source.call.births:
                kept = source.tensor()
                if kept is not None and abs(element_at(kept, index) or 0) == 1:
                    return LostDigits(source.call, source.dtype, 1, False)
        true_value = self._at(value, index)
        for parent in call.operands[:3]:
            own = self._same_element(call, parent, index, true_value)
            if own is not None and (lost := self.why_zero(parent, own, depth - 1)):
                return lost
        if not true_value or not cmath.isfinite(true_value):
            return None
        return LostDigits(call, value.dtype, 0, abs(true_value) < torch.finfo(value.dtype).tiny, true_value)

    def _same_element(self, call: Call, parent: Value, index: Index, true_value: float | None) -> Index | None:
        """Where to look in an operand for the cause of a zero in the result."""
        if call.name in ops.POINTWISE or call.name in ops.CASTS:
            return index
        wide, actual = self.of(parent), parent.tensor()
        if not true_value or wide is None or actual is None:
            return None
        lost = (actual.cpu() == 0) & (wide != 0)
        return unravel(first_true(lost), parent.shape) if lost.any() else None

    def _at(self, value: Value, index: Index) -> float | None:
        wide = self.of(value)
        element = None if wide is None else element_at(wide, index)
        return element if isinstance(element, float) else None
