"""Gathers what was measured about a fault, for the report and the advice to draw on."""

from dataclasses import dataclass

import torch

from nanlab.tracing import ops
from nanlab.tracing.arithmetic import Evidence, Reading
from nanlab.tracing.blame import Fault
from nanlab.tracing.elements import Index, unravel
from nanlab.tracing.precision import Float64, LostDigits
from nanlab.tracing.record import Birth, Call

Readers = dict[Call, list[Call]]  # the calls that use the results of each


@dataclass(frozen=True)
class Clues:
    op: str  # the torch function, also inside a composite call
    backward: bool
    evidence: Evidence | None
    reading: Reading | None
    element: Index  # where it was born, or in a fused kernel the bad element of the result
    origin: Birth | None
    overflow: Evidence | None  # the kernel that overflowed, here or at the origin
    lost: LostDigits | None  # how an operand came to be exactly 0
    needs_float32: bool
    before: tuple[str, ...]  # the operations that led to it, nearest first
    after: tuple[str, ...]  # and that followed
    dropped_by: str | None  # the operation that leaves this element out of the loss


def gather(fault: Fault, readers: Readers) -> Clues:
    birth, call, evidence, origin = fault.birth, fault.call, fault.birth.evidence, fault.origin
    reading = evidence.read(fault.position if evidence.shape == birth.shape else None) if evidence else None
    element = birth.carried_to if birth.carrier else unravel(fault.position, birth.shape)
    element = reading.index if reading else element
    suspects = [evidence, evidence.fed_by if evidence else None, origin.evidence if origin else None]
    overflow = next((e for e in suspects if e and e.overflowed and not (origin and origin.source == "data")), None)

    wide = Float64()
    lost = _lost_digits(wide, call, reading, birth.phase == "backward")
    if lost is None and origin is not None and origin.source == "computed" and origin.evidence:
        lost = _lost_digits(wide, origin.call, origin.evidence.read(), False)
    half = torch.float16
    needs_float32 = bool(lost and lost.underflow and lost.dtype == half and abs(lost.true_value or 0) > 1e-19)
    forward = birth if birth.phase == "forward" else origin
    if forward is not None and forward.value is not None and forward.phase == "forward" and forward.value.dtype == half:
        needs_float32 |= wide.is_finite_in_float32(forward.value, forward.position)
    if overflow is not None and overflow.dtype == half and overflow is not (forward.evidence if forward else None):
        needs_float32 |= overflow.kernel != "exp"

    after = _following(call, readers)
    dropped_by = next((op for op in after if op in ops.SELECTIONS), None)
    unused = birth.phase == "backward" and (reading.gradient == 0 if reading else origin is not None)
    before = _preceding(call)
    return Clues(
        *(call.name, birth.phase == "backward", evidence, reading, element, origin, overflow, lost, needs_float32),
        *(before, after, dropped_by if unused else None),
    )


def _lost_digits(wide: Float64, call: Call, reading: Reading | None, backward: bool) -> LostDigits | None:
    if reading is None or sum(x == 0 for x in reading.operands) <= (backward and reading.gradient == 0):
        return None
    found = (wide.why_zero(operand, reading.index) for operand in reversed(call.operands[:3]))
    return next((lost for lost in found if lost), None)


def _preceding(call: Call) -> tuple[str, ...]:
    """The chain of first operands."""
    names: list[str] = []
    while call.operands and call.operands[0].call is not None and len(names) < 6:
        call = call.operands[0].call
        if call.name not in ops.RESHAPES and call.name not in ops.CASTS:
            names.append(call.name)
    return tuple(names)


def _following(call: Call, readers: Readers) -> tuple[str, ...]:
    queue, seen = [call], {call}
    for current in queue:
        if len(queue) > 24:
            break
        fresh = [reader for reader in dict.fromkeys(readers.get(current, [])[:24]) if reader not in seen]
        seen.update(fresh)
        queue += fresh
    return tuple(c.place.op if c.place.op.startswith("safe.") else c.name for c in queue[1:])
