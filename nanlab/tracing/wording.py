"""Puts faults into words."""

import math
from collections.abc import Iterable

import torch

from nanlab.tracing import ops
from nanlab.tracing.advice import advise
from nanlab.tracing.arithmetic import Evidence, as_float
from nanlab.tracing.backward import Backward
from nanlab.tracing.blame import Blame, Fault
from nanlab.tracing.clues import Clues
from nanlab.tracing.elements import Index, counts_of, dtype_name, element_at, number, unravel
from nanlab.tracing.graph import Site
from nanlab.tracing.names import Names
from nanlab.tracing.places import Place, location
from nanlab.tracing.record import Birth, Value
from nanlab.tracing.result import Finding

_COMPILED = 'Part of this ran compiled. To see inside it, trace it under torch.compiler.set_stance("force_eager").'
_WIDTH = 100  # of a quoted source line


def listed(names: Iterable[str], limit: int = 3, more: str = "more") -> str:
    names = list(dict.fromkeys(names))
    if len(names) > 2 and len("".join(names[:limit])) > 50:
        limit = 2
    if len(names) > limit:
        names = [*names[: limit - 1], f"{len(names) - limit + 1} {more}"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _word(value: float) -> str:
    return "NaN" if math.isnan(value) else number(value)


def _at(index: Index) -> str:
    return f" at {list(index)}" if index else ""


class Wording:
    def __init__(self, names: Names, backward: Backward) -> None:
        self.names, self.backward = names, backward

    def name(self, value: Value) -> str | None:
        source = self.backward.leaves.get(value, value.source())
        known = value.name or self.names.path(source)
        return known if known and value in self.backward.leaves else value.variable() or known

    def label(self, value: Value) -> str:
        return self.name(value) or f"a tensor of shape {list(value.shape)}"

    def site(self, place: Place, name: str | None = None) -> Site:
        return place.site(self.names.path(place.module), name)

    def where(self, place: Place) -> str:
        site = self.site(place)
        return f"{site.op} ({location(site)}{f', in {site.module}' if site.module else ''})"

    def headline(self, loss: float, blame: Blame) -> str:
        by_leaf = {hit.key: hit for fault in blame.faults for hit in fault.hits}
        hits = sorted(by_leaf.values(), key=lambda hit: hit.leaf.serial)
        shown = _word(loss) if not math.isfinite(loss) else f"{loss + 0:.5g}"
        if not blame.faults:
            return f"Loss {shown}, and every gradient is finite"
        if not hits:
            weights = listed(self.label(weight) for fault in blame.faults for weight in fault.weights)
            if not math.isfinite(loss):
                return f"The loss is {shown}, although every gradient is finite"
            if weights:
                return f"The update left inf or NaN in {weights}, although the loss is finite: {shown}"
            return f"An earlier loss was not finite, although the last one is: {shown}"
        kind = "NaN" if any(hit.has_nan for hit in hits) else "Infinite"
        if kind == "NaN" and not all(hit.has_nan for hit in hits):
            kind = "NaN or infinite"
        bad, size = sum(hit.bad for hit in hits), sum(math.prod(hit.leaf.shape) for hit in hits)
        leaves = listed(self.label(hit.leaf) for hit in hits)
        problem = f"{kind} gradient in {leaves} ({bad:,} of {size:,} element{'s' * (size != 1)})"
        if math.isfinite(loss):
            return f"{problem}, although the loss is finite: {shown}"
        return f"{problem}, and the loss is {shown}"

    def notes(self, blame: Blame) -> tuple[str, ...]:
        notes, given = [], blame.infinite_inputs
        if given:
            names = listed(blame.numbers.get(birth) or self.label(birth.value) for birth in given if birth.value)
            notes.append(f"The loss is infinite only because of the {_word(given[0].number)} in {names}.")
        if blame.faults and self.backward.recorder.locator.met_compiled:
            notes.append(_COMPILED)
        if unread := listed(map(self.label, self.backward.unread)):
            notes.append(f"The gradient of {unread} was not checked: the tracer cannot read this kind of tensor.")
        return tuple(notes)

    def harmless(self, blame: Blame) -> tuple[str, ...]:
        texts = []
        for birth in {
            (b.value if b.source == "data" else b.call.place.identity, b.kind): b for b in blame.harmless()
        }.values():
            if birth.source == "data" and birth.value is not None:
                texts.append(f"{_word(birth.number)} in {self.label(birth.value)}")
            else:
                texts.append(
                    f"{_word(birth.number)} from {birth.call.place.op} ({location(self.site(birth.call.place))})"
                )
        return tuple(dict.fromkeys(texts))

    def before_exception(self, birth: Birth) -> str:
        """A note for an exception, such as a distribution's complaint about its parameters."""
        if birth.source == "data" and birth.value is not None:
            return f"nanlab.trace: by then, {self.label(birth.value)} had come in holding NaN."
        how = f": {_sum(birth.evidence)}" if birth.evidence else ""
        return f"nanlab.trace: by then, a NaN had been born in {self.where(birth.call.place)}{how}."

    def finding(self, fault: Fault, clues: Clues, node: int | None, only: bool) -> Finding:
        birth, reading, origin = fault.birth, clues.reading, fault.origin
        from_model = bool(origin and origin.value and self.names.path(origin.value.source()))
        site, advice = self.site(fault.call.place), advise(fault, clues, from_model)
        lines = [self._title(fault, clues, site), _quote(site), *self._arithmetic(fault, clues)]
        if not fault.call.place.seen:
            lines.append(
                "It ran out of the tracer's sight, so the line shown is where its result was assigned or first used."
            )
            lines += ["An earlier operation in that stretch may be the one at fault."] * (not clues.evidence)
        lines += [*self._causes(fault, clues), *self._effects(fault, clues, only)]
        lines += [f"Try: {advice}."] if advice else []
        origin_site = None
        if origin is not None:
            data = self.label(origin.value) if origin.source == "data" and origin.value else None
            origin_site = self.site(origin.call.place, data)
        leaves = [self.label(value) for value in dict.fromkeys([*(hit.leaf for hit in fault.hits), *fault.weights])]
        index, arithmetic = (reading.index, reading.text) if reading else (None, None)
        value = as_float(reading.result) if reading else birth.number
        return Finding(
            site,
            origin_site,
            index,
            arithmetic,
            birth.phase,
            value,
            node,
            tuple(dict.fromkeys(leaves)),
            fault.count,
            advice,
            (*lines,),
        )

    def _title(self, fault: Fault, clues: Clues, site: Site) -> str:
        birth = fault.birth
        title = {
            "data": f"Came in with the data, and first spoiled {site.op}",
            "constant": f"Written by {site.op}",
            "uninitialised": f"Read from memory that {site.op} left uninitialised",
            "stale": f"Already in .grad before {site.op} ran",
            "accumulated": f"Born in the gradient of {self.label(birth.value) if birth.value else site.op}",
        }.get(birth.source, f"Born in the {'second ' * (birth.order > 1)}{birth.phase} pass of {site.op}")
        title += f", in {site.module}" if site.module else ""
        if clues.element and (clues.reading or birth.source not in ("computed", "data")):
            title += f", at element {list(clues.element)}"
        return title + (f" ({fault.count:,} times)" if fault.count > 1 else "")

    def _arithmetic(self, fault: Fault, clues: Clues) -> list[str]:
        birth, reading, evidence = fault.birth, clues.reading, clues.evidence
        lines = [f"    within it, {_quote(self.site(birth.inner)).strip()}"] if birth.inner else []
        if birth.call.place.op.startswith("safe."):
            lines = []
        if birth.source == "accumulated":
            return ["    No operation made it: finite parts overflowed when summed, or a tensor hook changed it."]
        if evidence is None:
            return lines
        if reading is None:
            result = f"the {'gradient' if clues.backward else 'result'} is {_word(birth.number)}{_at(clues.element)}"
            hidden = (
                "The arithmetic is inside a fused kernel"
                if evidence.replayed
                else "A replay did not show the arithmetic"
            )
            lines += [f"    {hidden} ({evidence.kernel.strip('_')}); {result}. Its operands:"]
            lines += [f"        {operand}" for operand in evidence.summary]
            return lines + [f"    One term of that element's sum is {evidence.term}."] * bool(evidence.term)
        composite = fault.call.place.composite and not birth.inner and not fault.call.place.op.startswith("safe.")
        text = f"    {reading.worded} = {number(reading.result)}"
        if (
            clues.backward
            and "input" not in evidence.roles
            and len(fault.call.operands) == 1
            and clues.op in ops.POINTWISE
        ):
            kept = fault.call.operands[0].tensor()
            given = element_at(kept, reading.index) if kept is not None and kept.shape == evidence.shape else None
            text += "" if given is None else f", where the input is {number(given)}"
        return [*lines, text + (f"  (in its {clues.op})" if composite else "")]

    def _causes(self, fault: Fault, clues: Clues) -> list[str]:
        lines, origin, evidence = [], clues.origin, clues.evidence
        if evidence is not None and evidence.fed_by is not None:
            lines.append(f"Just before, in the same call: {_sum(evidence.fed_by)}.")
        if origin is not None:
            lines.append(self._origin(origin, fault))
        if any(e and e.dead_row for e in (evidence, origin and origin.evidence)):
            lines.append("A whole row of the softmax's input is -inf: everything in it is masked.")
        if clues.overflow is not None:
            dtype = clues.overflow.dtype
            lines.append(f"That overflowed {dtype_name(dtype)}, whose largest number is {torch.finfo(dtype).max:.5g}.")
        if (lost := clues.lost) is not None:
            verb = "underflowed" if lost.underflow else "was rounded"
            true = f"; in float64 it is {number(lost.true_value)}" if lost.true_value else ""
            step = f"{lost.call.name} within " * lost.call.place.composite + self.where(lost.call.place)
            lines.append(f"The result of {step} {verb} to {lost.became} in {dtype_name(lost.dtype)}{true}.")
        elif clues.needs_float32 and clues.overflow is None:
            lines.append("It is finite in float32: a step on the way overflowed or underflowed in float16.")
        return lines

    def _origin(self, origin: Birth, fault: Fault) -> str:
        word, place = _word(origin.number), origin.call.place
        if origin.source == "data" and origin.value is not None:
            kept, first = origin.value.tensor(), _at(unravel(origin.position, origin.shape))
            counts = counts_of(kept) if kept is not None else None
            total = 0 if counts is None else counts.nan if origin.kind == "nan" else counts.posinf + counts.neginf
            held = f" in {total:,} elements, the first{first}" if total > 1 else first
            return f"{self.label(origin.value)} came in holding {word}{held}; first read by {self.where(place)}."
        source = f"the {'backward pass of ' * (origin.phase == 'backward')}{self.where(origin.inner or place)}"
        if origin.phase == "forward":
            source = "its own forward pass" if place is fault.call.place else self.where(place)
        elif origin.inner:
            source = self.where(origin.inner)
        how = f": {_sum(origin.evidence)}" if origin.evidence and origin.evidence.read() else ""
        return f"The {word} came from {source}{how}."

    def _effects(self, fault: Fault, clues: Clues, only: bool) -> list[str]:
        lines, leaves = [], listed((self.label(hit.leaf) for hit in fault.hits), 4)
        if clues.backward and clues.reading and clues.reading.gradient == 0:
            if clues.dropped_by:
                lines.append("The loss does not use this element, but backward still visits it.")
            else:
                lines.append("The incoming gradient is 0 here, but a zero cannot cancel an inf or a NaN.")
        spreaders: list[str] = []
        if not fault.in_loss:
            converters = [call.place.op for call, births in self.backward.converters if births & fault.births]
            if converters and not math.isnan(fault.birth.number):
                lines.append(f"That infinity became NaN in the backward pass of {converters[0]}.")
            passed = (call.place for call, births in self.backward.spreaders if births & fault.births)
            spreaders = [place.op for place in passed if place is not fault.call.place]
        if spreaders and fault.hits:
            whole = only and all(hit.bad == math.prod(hit.leaf.shape) > 1 for hit in fault.hits)
            lines.append(
                f"Spread by {listed(spreaders, 3, 'other operations')} to {'every element of ' * whole}{leaves}."
            )
        elif not only and (fault.in_loss or fault.hits):
            lines.append(
                f"Reaches {listed(['the loss'] * fault.in_loss + [f'the gradient of {leaves}'] * bool(leaves))}."
            )
        if fault.weights and (fault.hits or fault.in_loss or not only):
            lines.append(f"The update has spoiled {listed(map(self.label, fault.weights))}.")
        return lines


def _quote(site: Site) -> str:
    source = site.source if len(site.source) <= _WIDTH else site.source[: _WIDTH - 3] + "..."
    return f"    {location(site)}:  {source}".rstrip()


def _sum(evidence: Evidence) -> str:
    reading = evidence.read()
    if reading is None:
        return f"{evidence.kernel.strip('_')} gave {number(evidence.results[0].item())}"
    return f"{reading.text} = {number(reading.result)}"
