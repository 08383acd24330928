"""Runs one guilty call again, kernel by kernel, to see the floating-point operation that went wrong."""

import cmath
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nanlab.tracing import internals, marks, ops
from nanlab.tracing.elements import Index, Kind, can_be_bad, describe, first_true, kinds_in, mask_of, number, unravel
from nanlab.tracing.invocation import Invocation
from nanlab.tracing.marks import Ledger, Mark

GRADIENT = "incoming gradient"
_MAX_ELEMENTS = 1 << 14
_COPIES = ops.CASTS | {"copy"}
_FORMS = {
    "rsub": "{1} - {0}",
    "reciprocal": "1 / {0}",
    "rsqrt": "1 / sqrt({0})",
    "addcdiv": "{0} + {1} / {2}",
    "addcmul": "{0} + {1} * {2}",
    "sigmoid_backward": "{0} * {1} * (1 - {1})",
    "tanh_backward": "{0} * (1 - {1} ** 2)",
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in ops.SYMBOLS.items()},
}

Number = float | complex


@dataclass(frozen=True)
class Reading:
    """A kernel's arithmetic at one element."""

    index: Index
    operands: tuple[Number, ...]
    result: Number
    text: str  # "0 / 0"
    worded: str  # "incoming gradient 0 / input 0"
    gradient: Number | None  # the incoming gradient at this element


@dataclass
class Evidence:
    """The kernel in which some elements went bad. A fused kernel has only a summary of its operands."""

    kernel: str
    dtype: torch.dtype  # of its result
    shape: tuple[int, ...]
    positions: Tensor  # of the bad elements in its flattened result
    results: Tensor
    roles: tuple[str, ...] = ()
    columns: tuple[Tensor | Number, ...] | None = None  # each operand at those positions; None if fused
    gradients: Tensor | None = None
    summary: tuple[str, ...] = ()
    term: str | None = None  # in a matrix product, the factors of a term that is not finite
    replayed: bool = True
    dead_row: bool = False  # a softmax whose whole row was -inf
    fed_by: "Evidence | None" = None  # the kernel of the same call that made its inf operand
    origins: int = 0  # births from outside the call that supplied an inf or NaN operand

    def read(self, position: int | None = None) -> Reading | None:
        if self.columns is None:
            return None
        row = first_true(self.positions == position) if position is not None else 0
        operands = tuple(c[row].item() if isinstance(c, Tensor) else c for c in self.columns)
        texts = [_operand(x, self.kernel, first=i == 0) for i, x in enumerate(operands)]
        if self.kernel in ("div", "reciprocal", "rsqrt") and str(operands[-1]) == "-0.0" and operands != (0, 0):
            texts[-1] = "-0"  # the one place where a zero's sign shows: it flips the infinity
        worded = [f"{role} {text}".strip() for role, text in zip(self.roles, texts, strict=True)]
        name = str(self.dtype).removeprefix("torch.") if self.kernel in _COPIES else self.kernel
        form = _FORMS.get(name) or f"{name}({', '.join(['{}'] * len(texts))})"
        gradient = None if self.gradients is None else self.gradients[row].item()
        index = unravel(int(self.positions[row]), self.shape)
        return Reading(index, operands, self.results[row].item(), form.format(*texts), form.format(*worded), gradient)

    @property
    def overflowed(self) -> bool:
        """Whether this is an inf that a wider type could have held, as opposed to a division by zero."""
        reading = self.read()
        if self.kernel not in ops.GROWING or not cmath.isinf(self.results[0].item()):
            return False
        return reading is None or all(x != 0 and cmath.isfinite(x) for x in reading.operands)


def _operand(x: Number, kernel: str, first: bool) -> str:
    # Four digits would show acos(1.0000001) as acos(1), which is no fault.
    text = number(x, 8 if number(x).lstrip("-") == "1" else 4)
    return f"({text})" if kernel == "pow" and first and text.startswith("-") else text


def as_float(x: Number) -> float:
    """A bad element as nan or an infinity."""
    return (math.nan if cmath.isnan(x) else math.inf) if isinstance(x, complex) else x


@dataclass
class _Cause:
    evidence: Evidence | None  # None for what came from outside, until a gradient meets it
    outside: int | None = None  # for that, its births in the real run


@dataclass
class Replay:
    """Follows inf and NaN through the kernels of one call, as the tracer does through the calls of a program."""

    outer: Callable[[Tensor], list[Mark]]  # the marks that a tensor has in the real run
    roles: dict[int, str]  # by storage
    gradients: list[Tensor] = field(default_factory=list)
    worded: bool = True  # whether the arithmetic names the roles
    _ledger: Ledger = field(default_factory=Ledger)
    _causes: list[_Cause] = field(default_factory=list)
    _seen: dict[int, Tensor] = field(default_factory=dict)  # keeps each alive, so that no key is used twice
    _from_gradient: set[int] = field(default_factory=set)
    _results: list[Tensor] = field(default_factory=list)

    def run(self, call: Callable[[], list[Tensor]]) -> None:
        self._from_gradient = {internals.storage_key(g) for g in self.gradients}
        with torch.no_grad(), internals.watching_kernels(self._kernel):
            self._results = call()

    def attempt(self, call: Callable[[], list[Tensor]]) -> None:
        with contextlib.suppress(Exception):  # then nothing is explained, and the report shows the operands
            self.run(call)

    def explain(self, n: int, real: Tensor, position: int) -> Evidence | None:
        """How the element of the nth result went bad; None if the replay did not give what the real run gave."""
        result = self._results[n] if n < len(self._results) else None
        if result is None or result.shape != real.shape:
            return None
        index = unravel(position, tuple(real.shape))
        if str(as_float(result[index].item())) != str(as_float(real[index].item())):
            return None
        kind: Kind = "nan" if cmath.isnan(result[index].item()) else "inf"
        here = [m for m in self._ledger.read(result) if m.kind == kind and (m.where is None or m.where[index])]
        causes = [cause for n, cause in enumerate(self._causes) if marks.births_in(here) >> n & 1]
        evidence = next((cause.evidence for cause in causes if cause.evidence), None)
        if self.gradients and evidence and evidence.columns is None and evidence.fed_by and evidence.fed_by.columns:
            return evidence.fed_by  # the gradient was already lost there, in plain sight
        return evidence

    def _kernel(self, name: str, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():  # a checkpoint is rebuilding its saved tensors
            return func(*args, **kwargs)
        call = Invocation(name, func, args, kwargs)
        for operand in call.operands:
            self._admit(operand)
        before = [self._ledger.read(operand) for operand in call.operands]
        returned = func(*args, **kwargs)
        keys = {internals.storage_key(t) for t in call.operands if internals.has_memory(t)}
        results = [t for t in call.results(returned) if can_be_bad(t)]
        if not call.targets and all(internals.storage_key(t) in keys for t in results):
            return returned  # a view
        uses_gradient = not self.gradients or bool(keys & self._from_gradient)
        rerun = None if call.is_pointwise else lambda given: [t for t in call.prepare(given)() if can_be_bad(t)]
        outcomes = marks.follow(call.before, before, results, rerun, call.name in ops.PARTIAL)
        for nth, (result, (own, births)) in enumerate(zip(results, outcomes, strict=True)):
            key = internals.storage_key(result)
            self._seen[key] = result
            if call.name in (*_COPIES, "clone") and can_be_bad(call.operands[-1]):
                self.roles[key] = self.roles.get(internals.storage_key(call.operands[-1]), "")
            if uses_gradient:
                self._from_gradient.add(key)
                self._note_meetings(call, nth, result, own)
            for kind, born in births:
                bit, evidence = 1 << len(self._causes), self._evidence(call, nth, result, born)
                fed = marks.sources(call.before, before, first_true(born), result, call.is_pointwise)
                for cause in (cause for n, cause in enumerate(self._causes) if fed >> n & 1):
                    evidence.origins |= cause.outside or (cause.evidence.origins if cause.evidence else 0)
                    if cause.outside is None and evidence.fed_by is None:
                        evidence.fed_by = cause.evidence
                self._causes.append(_Cause(evidence))
                own.append(marks.newborn(bit, kind, born, not marks.births_in(own, kind)))
            self._ledger.write(result, own)
        return returned

    def _admit(self, tensor: Tensor) -> None:
        if not can_be_bad(tensor) or internals.storage_key(tensor) in self._seen:
            return
        self._seen[internals.storage_key(tensor)] = tensor
        own, outer = [], self.outer(tensor)
        for kind in kinds_in(tensor):
            for mark in [m for m in outer if m.kind == kind] or [Mark(0, kind)]:
                own.append(mark._replace(births=1 << len(self._causes)))
                self._causes.append(_Cause(None, mark.births))
        self._ledger.write(tensor, own)

    def _note_meetings(self, call: Invocation, nth: int, result: Tensor, own: list[Mark]) -> None:
        """A saved inf or NaN does its harm where the gradient first meets it."""
        for mark in own:
            for n, cause in enumerate(self._causes):
                if mark.births >> n & 1 and cause.evidence is None:
                    cause.evidence = self._evidence(call, nth, result, mark.spelled_out(result) != 0)
                    cause.evidence.origins = cause.outside or 0

    def _evidence(self, call: Invocation, n: int, result: Tensor, born: Tensor) -> Evidence:
        positions = born.reshape(-1).nonzero()[:_MAX_ELEMENTS, 0]

        def column(tensor: Tensor) -> Tensor:
            return tensor.expand(result.shape).take(positions)

        evidence = Evidence(call.name, result.dtype, tuple(result.shape), positions, column(result))
        roles = [self.roles.get(internals.storage_key(t), "") if internals.has_memory(t) else "" for t in call.operands]
        if call.name in _COPIES or (call.name in ops.POINTWISE or call.name in _FORMS) and "out" not in call.kwargs:
            pairs = _arguments(call, roles, n)[-1 if call.name == "copy" else 0 :]
            evidence.roles = tuple(role if self.worded else "" for role, _ in pairs)
            evidence.columns = tuple(column(x) if isinstance(x, Tensor) else x for _, x in pairs)
        else:
            evidence.summary = summarise(roles, call.before)
            index = unravel(int(positions[0]), evidence.shape)
            if call.name in ops.SOFTMAXES:
                evidence.dead_row = bool(
                    call.before[0].isneginf().all(call.args[1], keepdim=True).expand_as(born)[index]
                )
            elif call.name in ops.PRODUCTS and all(map(can_be_bad, call.before)):
                evidence.term = _bad_term(roles[-2:] if self.worded else ["", ""], call.before[-2:], index)
        gradients = [t for role, t in zip(roles, call.before, strict=True) if role == GRADIENT] or self.gradients
        if len(gradients) == 1 and _broadcasts(gradients[0], result):
            evidence.gradients = column(gradients[0])
        return evidence


def _arguments(call: Invocation, roles: list[str], n: int) -> list[tuple[str, Tensor | Number]]:
    """The numbers and tensors, each with its role, from which a pointwise kernel computes its nth result."""
    given = {id(t): (role, before) for t, role, before in zip(call.operands, roles, call.before, strict=True)}
    args = [arg[n] if isinstance(arg, list | tuple) else arg for arg in call.args]  # lists are foreach's
    pairs = [given.get(id(arg), ("", arg)) for arg in args[: 3 if call.name.startswith("addc") else None]]
    return [(role, x) for role, x in pairs if isinstance(x, Tensor | int | float | complex) and not isinstance(x, bool)]


def _bad_term(roles: list[str], factors: list[Tensor], index: Index) -> str | None:
    """The first product that is not finite among those summed into one element of a matrix product."""
    left, right = factors
    row = left[index[: left.dim() - 1]]
    column = right if right.dim() == 1 else right.mT[(*index[:-2], index[-1])]
    bad = mask_of("any", row) | mask_of("any", column)
    if not bad.any():
        return None
    term = [factor[first_true(bad)].item() for factor in (row, column)]
    return " * ".join(f"{role} {number(x)}".strip() for role, x in zip(roles, term, strict=True))


def _broadcasts(tensor: Tensor, result: Tensor) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(result.shape), strict=False)
    return tensor.dim() in (0, result.dim()) and all(own in (1, size) for own, size in sizes)


def summarise(roles: list[str], operands: list[Tensor]) -> tuple[str, ...]:
    shown = [(role, t) for role, t in zip(roles, operands, strict=True) if internals.has_memory(t)]
    if len(shown) > 3:
        shown = sorted(shown, key=lambda pair: (not kinds_in(pair[1]), pair[0] != GRADIENT))[:3]
    return tuple(f"{role or 'operand'}: {describe(tensor)}" for role, tensor in shown)


def unseen(kernel: str, roles: list[str], operands: list[Tensor], result: Tensor, position: int) -> Evidence:
    """Evidence for a call that could not be replayed, or whose replay gave something else."""
    positions = torch.tensor([position], device=result.device)
    summary = summarise(roles, operands)
    results = result.detach().take(positions)
    return Evidence(kernel, result.dtype, tuple(result.shape), positions, results, summary=summary, replayed=False)
