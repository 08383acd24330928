"""Follows each inf and NaN, element by element, from the operands of an operation to its results.

A mark says which births some bad elements descend from. Marks are kept per storage, so views and
in-place writes need no special care. Where an operation's rule is unknown, it is run again with
some of the bad elements made finite, to see which results depend on them.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nanlab.tracing import internals
from nanlab.tracing.elements import Kind, can_be_bad, first_true, kinds_in, mask_of

EXACT_SIZE = 1 << 15  # above this many elements, a lone cause is taken to explain all that is bad
MAX_MARKS = 8  # more causes than this in one tensor are no longer told apart by element

Rerun = Callable[[list[Tensor]], list[Tensor]]


class Mark(NamedTuple):
    births: int  # a set: bit n stands for the nth birth
    kind: Kind
    # 0 outside the mark; inside, 1 + the position in the birth's tensor of the element it descends from.
    # None means every element of this kind, all descending from `element`.
    where: Tensor | None = None
    element: int = 0

    def spelled_out(self, tensor: Tensor) -> Tensor:
        return mask_of(self.kind, tensor).int() * (self.element + 1) if self.where is None else self.where

    def first_element(self) -> int:
        return self.element if self.where is None else int(self.where[self.where != 0].min()) - 1


def births_in(marks: Iterable[Mark], kind: Kind | None = None) -> int:
    births = 0
    for mark in marks:
        if kind is None or mark.kind == kind:
            births |= mark.births
    return births


def newborn(bit: int, kind: Kind, born: Tensor, alone: bool) -> Mark:
    """The mark of a birth; `alone` says that the tensor has no other bad element of this kind."""
    if alone and (born.numel() > EXACT_SIZE or int(born.sum()) == 1):
        return Mark(bit, kind, None, first_true(born))
    positions = torch.arange(1, born.numel() + 1, dtype=torch.int32, device=born.device).view(born.shape)
    return Mark(bit, kind, positions * born)


def condense(marks: list[Mark]) -> list[Mark]:
    """Join marks that have the same births or cover the same elements."""
    joined: list[Mark] = []
    for mark in marks:
        for i, other in enumerate(joined):
            if other.kind == mark.kind and (other.births == mark.births or _same_elements(other, mark)):
                joined[i] = _join(other, mark)
                break
        else:
            last = max((i for i, other in enumerate(joined) if other.kind == mark.kind), default=None)
            if len(joined) < MAX_MARKS or last is None:
                joined.append(mark)
            else:
                joined[last] = _join(joined[last], mark)
    return joined


def _same_elements(a: Mark, b: Mark) -> bool:
    if a.where is None or b.where is None:
        return a.where is b.where
    return torch.equal(a.where != 0, b.where != 0)


def _join(a: Mark, b: Mark) -> Mark:
    if a.where is None or b.where is None:
        return Mark(a.births | b.births, a.kind, None, a.first_element())
    return Mark(a.births | b.births, a.kind, torch.where(a.where != 0, a.where, b.where))


class Ledger:
    """The marks of every live storage that holds an inf or NaN."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref, torch.dtype, list[Mark]]] = {}

    def read(self, tensor: Tensor) -> list[Mark]:
        if not self._entries or not can_be_bad(tensor):
            return []
        entry = self._entries.get(internals.storage_key(tensor))
        if entry is None:
            return []
        marks = []
        for mark in entry[2]:
            if mark.where is not None and entry[1] == tensor.dtype:
                where = _laid_over(mark.where, tensor)
                if where.any():
                    marks.append(mark._replace(where=where))
            elif _fills_storage(tensor) or mark.kind in kinds_in(tensor):
                marks.append(Mark(mark.births, mark.kind, None, mark.first_element()))
        return marks

    def write(self, tensor: Tensor, marks: list[Mark]) -> None:
        """Replace the marks on a tensor's elements, leaving those on the rest of its storage."""
        if not (marks or self._entries) or not can_be_bad(tensor):
            return
        key, entries = internals.storage_key(tensor), self._entries
        old = entries.pop(key, None)
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        others = old[2] if old and old[1] == tensor.dtype and not _fills_storage(tensor) else []
        if others and size > 32 * EXACT_SIZE:  # a slice of a whole data set, say
            stored = [Mark(m.births, m.kind, None, m.first_element()) for m in (*others, *marks)]
        else:
            stored = []
            for mark in others:
                where = mark.spelled_out(tensor.detach().as_strided((size,), (1,), 0)).clone()
                _laid_over(where, _once(tensor, tensor)).zero_()
                if where.any():
                    stored.append(mark._replace(where=where))
            for mark in marks:
                if mark.where is not None or others or (size <= EXACT_SIZE and not _fills_storage(tensor)):
                    where = torch.zeros(size, dtype=torch.int32, device=tensor.device)
                    _laid_over(where, _once(tensor, tensor)).copy_(_once(mark.spelled_out(tensor), tensor))
                    mark = mark._replace(where=where)
                stored.append(mark)
        if stored:
            forget = weakref.ref(tensor.untyped_storage(), lambda _: entries.pop(key, None))
            entries[key] = forget, tensor.dtype, condense(stored)

    def clear(self) -> None:
        self._entries.clear()


def _laid_over(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _once(like: Tensor, tensor: Tensor) -> Tensor:
    """`like` without the repeats that `tensor` got from being expanded."""
    return like.detach()[tuple(slice(0, 1) if step == 0 else slice(None) for step in tensor.stride())]


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def unexplained(kind: Kind, tensor: Tensor, marks: list[Mark]) -> Tensor | None:
    """The elements of this kind that no mark covers, if any."""
    own = [mark.where for mark in marks if mark.kind == kind]
    if any(where is None for where in own):
        return None
    rest = mask_of(kind, tensor)
    for where in own:
        rest = rest & (where == 0)
    return rest if not own or rest.any() else None


def inherit(
    kind: Kind,
    operands: list[Tensor],
    marks: list[list[Mark]],
    results: list[Tensor | None],
    rerun: Rerun | None,
    partial: bool = False,
) -> list[list[Mark]]:
    """For each result (None: it has nothing of this kind), the marks that it gets from the operands.

    With no `rerun` the operation is pointwise; a `partial` one can fail on finite numbers. Bad elements
    that stay unmarked were born in it.
    """
    suspects = [(i, mark) for i, own in enumerate(marks) for mark in own if mark.kind == kind]
    if not suspects:
        return [[] for _ in results]
    everything = [Mark(births_in(mark for _, mark in suspects), kind, None, suspects[0][1].first_element())]
    if _surely_inherited(kind, operands, marks, results, partial and rerun is None):
        return [[] if result is None else everything for result in results]
    suspects = [(i, mark._replace(where=mark.spelled_out(operands[i]))) for i, mark in suspects]
    bad = [None if result is None else mask_of(kind, result) for result in results]
    try:
        if rerun is None:
            found = [[] if b is None else [m._replace(where=b * m.spelled_out(b)) for _, m in suspects] for b in bad]
        else:
            found = _Experiment(kind, operands, suspects, bad, rerun).run()
    except Exception:  # the operation refused the stand-in values, so every suspect keeps the blame.
        return [[] if result is None else everything for result in results]
    return [_simplified(own, b) for own, b in zip(found, bad, strict=True)]


def _surely_inherited(
    kind: Kind, operands: list[Tensor], marks: list[list[Mark]], results: list[Tensor | None], partial: bool
) -> bool:
    """Whether to give every bad result all the marks of its kind, without following each element."""
    suspects = [(operand, mark) for operand, own in zip(operands, marks, strict=True) for mark in own]
    alike = [(operand, mark) for operand, mark in suspects if mark.kind == kind]
    lone = len({mark.births for _, mark in alike}) == 1
    if max(operand.numel() for operand, _ in alike) <= EXACT_SIZE:
        lone = len({mark.births for _, mark in suspects}) == 1
        return lone and any(mark.where is None and bool(mask_of(kind, t).all()) for t, mark in alike)
    if partial:
        clean = ~mask_of(kind, alike[0][0])
        return lone and not any((mask_of(kind, result) & clean).any() for result in results if result is not None)
    return lone or kind == "inf"  # several large attention masks are not worth telling apart


def _simplified(marks: list[Mark], bad: Tensor | None) -> list[Mark]:
    marks = condense([mark for mark in marks if mark.where is not None and mark.where.any()])
    if len(marks) == 1 and bad is not None and marks[0].where is not None:
        where = marks[0].where
        last = int(where.max())
        if torch.equal(where != 0, bad) if bad.numel() > EXACT_SIZE else torch.equal(where, bad.int() * last):
            return [Mark(marks[0].births, marks[0].kind, None, marks[0].first_element())]
    return marks


class _Experiment:
    """Reruns an operation with only some of the suspect elements left bad."""

    def __init__(
        self,
        kind: Kind,
        operands: list[Tensor],
        suspects: list[tuple[int, Mark]],
        bad: list[Tensor | None],
        rerun: Rerun,
    ) -> None:
        self.kind, self.operands, self.bad, self.rerun = kind, operands, bad, rerun
        self.suspects = [(i, mark.births, mark.spelled_out(operands[i])) for i, mark in suspects]
        self.cleaned = {i: _made_finite(kind, operands[i]) for i in {i for i, _ in suspects}}

    def run(self) -> list[list[Mark]]:
        causes = list(dict.fromkeys(births for _, births, _ in self.suspects))
        if len(causes) > MAX_MARKS:
            everyone = births_in(Mark(births, self.kind) for births in causes)
            self.suspects, causes = [(i, everyone, where) for i, _, where in self.suspects], [everyone]
        inherited = [self._inherited(bad, anyway) for bad, anyway in zip(self.bad, self._bad_with(0), strict=True)]
        reach = {cause: self._bad_with(cause) for cause in causes if len(causes) > 1}
        found: list[list[Mark]] = [[] for _ in self.bad]
        for n, mask in enumerate(inherited):
            if mask is None:
                continue
            # Some results need several causes at once, as logsumexp needs a whole row of -inf.
            joint = mask & ~torch.stack([own[n] for own in reach.values()]).any(0) if reach else mask
            for cause in causes:
                reached = (reach[cause][n] & mask) | joint if reach else mask
                if reached.any():
                    found[n].append(Mark(cause, self.kind, self._ancestors(cause, n, reached)))
        return found

    def _inherited(self, bad: Tensor | None, anyway: Tensor) -> Tensor | None:
        """The bad elements of a result that were not born here."""
        if bad is None:
            return None
        aligned = [where != 0 for _, _, where in self.suspects if where.shape == bad.shape]
        if aligned:
            return bad & (~anyway | torch.stack(aligned).any(0))
        inherited = bad & ~anyway
        return inherited if inherited.any() else bad  # the stand-ins may be at fault themselves

    def _bad_with(self, cause: int, up_to: int | None = None) -> list[Tensor]:
        operands = [self.cleaned.get(i, operand) for i, operand in enumerate(self.operands)]
        for i, births, where in self.suspects:
            if births == cause:
                kept = where != 0 if up_to is None else (where != 0) & (where <= up_to)
                operands[i] = torch.where(kept, self.operands[i].detach(), operands[i])
        pairs = zip(self.rerun(operands), self.bad, strict=True)
        return [result if bad is None else mask_of(self.kind, result) & bad for result, bad in pairs]

    def _ancestors(self, cause: int, n: int, reached: Tensor) -> Tensor:
        """Which element of the birth each reached element descends from."""
        own = [where for _, births, where in self.suspects if births == cause]
        candidates = torch.cat([where[where != 0] for where in own]).unique()
        if len(candidates) > 1:
            with contextlib.suppress(RuntimeError):  # the numbers may be outside the operation's domain
                moved = self._moved(cause, n)
                if torch.isin(moved[reached], candidates.float()).all():
                    return moved.masked_fill(~reached, 0).int()
            if len(own) == 1 and own[0].shape == reached.shape and not (reached & (own[0] == 0)).any():
                return own[0] * reached
        # Bisect for the first that gets through; it is most often the very first.
        low, high, middle = 0, len(candidates) - 1, 0
        while low < high:
            if (self._bad_with(cause, int(candidates[middle]))[n] & reached).any():
                high = middle
            else:
                low = middle + 1
            middle = (low + high) // 2
        return reached.int() * candidates[low]

    def _moved(self, cause: int, n: int) -> Tensor:
        """The result when each suspect holds its ancestor's number, which survives a mere rearrangement."""
        operands = [self.cleaned.get(i, operand) for i, operand in enumerate(self.operands)]
        for i, births, where in self.suspects:
            if births == cause:  # the quarter shows up any arithmetic
                operands[i] = torch.where(where != 0, where.to(operands[i].dtype) + 0.25, operands[i])
        return self.rerun(operands)[n].real.float() - 0.25


def _made_finite(kind: Kind, tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if kind == "any":
        return tensor.masked_fill(mask_of(kind, tensor), 0)
    # Unequal and inside (0, 1), which is in the domain of most functions.
    stand_ins = torch.linspace(0.3, 0.7, tensor.numel(), dtype=torch.float32, device=tensor.device)
    return torch.where(mask_of(kind, tensor), stand_ins.view(tensor.shape).to(tensor.dtype), tensor)


def follow(
    operands: list[Tensor], marks: list[list[Mark]], results: list[Tensor], rerun: Rerun | None, partial: bool
) -> list[tuple[list[Mark], list[tuple[Kind, Tensor]]]]:
    """For each result of a forward operation, its inherited marks and the elements of each kind born in it."""
    kinds = [kinds_in(result) for result in results]
    outcome: list[tuple[list[Mark], list[tuple[Kind, Tensor]]]] = [([], []) for _ in results]
    for kind in ("inf", "nan") if any(kinds) else ():
        holders = [result if kind in own else None for result, own in zip(results, kinds, strict=True)]
        if all(holder is None for holder in holders):
            continue
        inherited = inherit(kind, operands, marks, holders, rerun, partial)
        for holder, own, (kept, births) in zip(holders, inherited, outcome, strict=True):
            kept += own
            if holder is not None and (born := unexplained(kind, holder, own)) is not None:
                births.append((kind, born))
    return outcome


def sources(operands: list[Tensor], marks: list[list[Mark]], position: int, result: Tensor, pointwise: bool) -> int:
    """The births whose inf was an operand of the element at this position of the result."""
    births = 0
    for operand, own in zip(operands, marks, strict=True):
        for mark in own:
            if mark.kind == "inf" and (
                not (pointwise or operand.shape == result.shape and mark.where is not None)
                or mark.spelled_out(operand).expand(result.shape).reshape(-1)[position]
            ):
                births |= mark.births
    return births or (0 if pointwise else births_in((mark for own in marks for mark in own), "inf"))
