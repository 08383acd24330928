"""Decides which births are faults: those that reached the loss, a gradient or a weight, one per cause."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from nanlab.tracing.backward import Hit
from nanlab.tracing.marks import Mark, births_in
from nanlab.tracing.record import Birth, Call, Value, members


@dataclass(eq=False)
class Fault:
    birth: Birth
    position: int  # of an element of the birth that did the harm
    origin: Birth | None
    births: int = 0  # all that belong to it and did harm
    involved: int = 0  # those, and the inf and NaN that they were made from
    in_loss: bool = False
    count: int = 1
    hits: list[Hit] = field(default_factory=list)
    weights: list[Value] = field(default_factory=list)  # leaves whose own elements it spoiled

    @property
    def call(self) -> Call:
        return self.birth.carrier or self.birth.call


class Blame:
    def __init__(
        self,
        births: list[Birth],
        in_loss: list[Mark],
        hits: list[Hit],
        weights: list[tuple[Value, list[Mark]]],
        infinite_numbers: dict[float, str],
    ) -> None:
        self.births, self._infinite_numbers = births, infinite_numbers
        self.numbers: dict[Birth, str] = {}  # births that only read an infinite Python number given as an input
        self.faults: list[Fault] = []
        self.infinite_inputs: list[Birth] = []  # they made the loss infinite, which is no fault
        self._by_key: dict[Hashable, Fault] = {}
        self._placed = self._excused = 0
        for mark in in_loss:
            self._place(mark, in_loss=True)
        self._place_all([mark for hit in hits for mark in hit.marks])
        self._place_all([mark for _, own in weights for mark in own])
        self.faults.sort(key=lambda fault: fault.birth.bit)
        for fault in self.faults:
            fault.hits = [hit for hit in hits if births_in(hit.marks) & fault.births]
            fault.hits = sorted({hit.key: hit for hit in fault.hits}.values(), key=lambda hit: hit.leaf.serial)
            fault.weights = [value for value, own in weights if births_in(own) & fault.births]
            key, phase = _key(fault.birth), fault.birth.phase
            alike = [birth for birth in self._each(fault.births) if birth.phase == phase and _key(birth) == key]
            fault.count = max(len({birth.call.place for birth in alike if not birth.repeat}), 1)

    def harmless(self) -> list[Birth]:
        involved = self._excused
        for fault in self.faults:
            involved |= fault.involved | fault.call.births | fault.call.place.inf_read
        return [
            birth
            for birth in self.births
            if not birth.bit & involved and birth.phase == "forward" and birth.source != "uninitialised"
            if _key(birth) not in self._by_key
            and not birth.repeat
            and (birth.source == "data" or not birth.call.place.composite)
        ]

    def _each(self, births: int) -> Iterable[Birth]:
        return (self.births[n] for n in members(births))

    def _place_all(self, marks: list[Mark]) -> None:
        for mark in sorted(marks, key=lambda mark: mark.births & -mark.births):
            self._place(mark, in_loss=False)

    def _place(self, mark: Mark, in_loss: bool) -> None:
        for reached in self._each(mark.births & ~self._placed):
            birth = self._first_cause(reached)
            if in_loss and birth.kind == "inf" and (given := self._infinite_input(birth)):
                self.infinite_inputs.append(given)
                self._excused |= reached.bit | given.bit
                continue
            self._placed |= reached.bit
            origins = self._ancestry(birth)
            # A mask's -inf can feed two faults that have nothing else in common; an overflow or a NaN cannot.
            keys = [_key(o) for o in origins if o.kind != "inf" or o.source == "computed"]
            keys += [] if any(origin.kind == "nan" for origin in origins) else [_key(birth)]
            known = (self._by_key.get(key) for key in (*keys, *map(_key, origins)))
            fault = next((fault for fault in known if fault is not None), None)
            if fault is None:
                first_in_mark = birth.bit == mark.births & -mark.births
                fault = Fault(birth, mark.first_element() if first_in_mark else birth.position, self._origin(birth))
                self.faults.append(fault)
            for key in keys:
                self._by_key.setdefault(key, fault)
            fault.in_loss |= in_loss
            fault.births |= reached.bit | birth.bit
            fault.involved |= fault.births | sum(origin.bit for origin in origins)
            for own in self._each(birth.call.births):  # the -inf of a log whose backward fails, say
                fault.involved |= own.bit if own.call is birth.call and own.source == "computed" else 0

    def _first_cause(self, birth: Birth) -> Birth:
        """Some births only pass on an earlier one."""
        place = birth.call.place
        if birth.kind == "inf" and birth.phase == "forward" and place.composite and birth.source != "data":
            earlier = (b for b in self._each(place.inf_read) if b.source == "data" or b.call.place is not place)
            return next((self._first_cause(b) for b in earlier if b.bit < birth.bit), birth)
        if birth.inner is not None:  # a hand-written backward that was handed an infinite gradient
            earlier = (b for b in self._each(birth.origins) if b.phase == "backward" and b.call is not birth.call)
            return next(map(self._first_cause, earlier), birth)
        return birth

    def _infinite_input(self, birth: Birth) -> Birth | None:
        """The input that an inf came from, even if code put it back with a mask that was read off that input."""
        if birth.source == "data":
            return birth
        args = [*birth.call.recipe[1], *birth.call.recipe[2].values()] if birth.call.recipe else []
        for arg in args:
            if isinstance(arg, float) and arg in self._infinite_numbers:
                self.numbers[birth] = self._infinite_numbers[arg]
                return birth
        masks = [value for value in birth.call.operands if not value.dtype.is_floating_point]
        stack, seen = masks if birth.source == "constant" else [], set()
        while stack:
            value = stack.pop()
            for earlier in map(self._first_cause, self._each(value.births)):
                if earlier.source == "data" and earlier.kind == "inf":
                    return earlier
            if not value.dtype.is_floating_point and value not in seen:
                seen.add(value)
                stack += value.parents
        return None

    def _ancestry(self, birth: Birth) -> list[Birth]:
        found: dict[Birth, None] = {}
        stack = [birth]
        while stack and len(found) < 16:
            fresh = [o for o in map(self._first_cause, self._each(stack.pop().origins)) if o not in found]
            found.update(dict.fromkeys(fresh))
            stack += fresh
        return [origin for origin in found if origin is not birth]

    def _origin(self, birth: Birth) -> Birth | None:
        if birth.source == "data":
            return birth
        origins = [self._first_cause(origin) for origin in self._each(birth.origins)]
        return min(origins, key=lambda origin: (origin.kind != "nan", origin.source != "computed"), default=None)


def _key(birth: Birth) -> Hashable:
    return birth.value if birth.source == "data" else birth.call.place.identity
