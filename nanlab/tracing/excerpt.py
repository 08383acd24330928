"""Chooses the tensors that the picture shows, and copies out a window on each."""

from collections import Counter
from typing import Literal

from torch import Tensor

from nanlab.tracing.blame import Fault
from nanlab.tracing.elements import Index, first_bad, kinds_in, snapshot
from nanlab.tracing.graph import MAX_NODES, Edge, Node
from nanlab.tracing.places import Place
from nanlab.tracing.record import Birth, Call, Value
from nanlab.tracing.wording import Wording

_PADDED_TO = 6  # rows that fit on a projector under an explorer's controls


class Excerpt:
    def __init__(self, loss: Value, faults: list[Fault], calls: list[Call], wording: Wording) -> None:
        self.faults, self.wording, self.leaves = faults, wording, wording.backward.leaves
        self.operands: dict[Value, list[Value]] = {}  # of every tensor that the user would call a step to the loss
        stack = [loss]
        while stack:
            value = stack.pop()
            if value not in self.operands:
                self.operands[value] = self._operands_of(value)
                stack += self.operands[value]
        # Leaves come first, so that pictures side by side have the gradients that matter level with each other.
        tops = {leaf for leaf in self.leaves if not self.operands.get(leaf)}
        self.order = sorted(self.operands, key=lambda value: (value is loss, value not in tops, value.serial))
        self.born_at = {fault: self._drawn(fault.call, fault.birth) for fault in faults}
        chosen = self._choose(loss) if len(self.order) > MAX_NODES else set(self.order)
        self.positions = {value: n for n, value in enumerate(value for value in self.order if value in chosen)}
        self.involved = self.harmful = 0
        for fault in faults:
            self.involved, self.harmful = self.involved | fault.involved, self.harmful | fault.births
        self.sent: dict[tuple[Place, Value], int] = {}
        for call in calls if faults else ():
            for target, births in call.sent.items():
                self.sent[call.group, target] = self.sent.get((call.group, target), 0) | births

    def position(self, fault: Fault) -> int | None:
        value = self.born_at[fault]
        return None if value is None else self.positions.get(value)

    def nodes(self, elements: dict[Fault, Index]) -> tuple[Node, ...]:
        hidden = self._hidden_between() if len(self.positions) < len(self.order) else {}
        return tuple(self._node(value, elements, hidden) for value in self.positions)

    def _operands_of(self, value: Value) -> list[Value]:
        """A composite call is one node, so look through the tensors that it made for itself."""
        if value.call is None or value in self.leaves and not value.parents:
            return []
        outside, seen, stack = [], set(), value.parents[::-1]
        while stack:
            parent = stack.pop()
            if parent not in seen:
                seen.add(parent)
                if parent.call is not None and parent.call.group is value.call.group and parent.call is not value.call:
                    stack += parent.parents[::-1]
                else:
                    outside.append(parent)
        return sorted(outside, key=lambda parent: parent.serial) if value.call.group.composite else outside

    def _drawn(self, call: Call, birth: Birth) -> Value | None:
        if birth.value in self.operands and birth.carrier is None:
            return birth.value
        steps = [value for value in self.order if value.call is not None]
        same = (value for value in steps if value.call and value.call.group is call.group)
        # What a checkpoint runs again is drawn at its first run.
        again = (
            value for value in steps if call.aside and value.call and value.call.place.identity == call.place.identity
        )
        return next(same, None) or next(again, None)

    def _choose(self, loss: Value) -> set[Value]:
        births = [value for value in self.born_at.values() if value is not None][:3]
        wanted: list[Value | None] = [loss, *births]
        for fault in self.faults[:3]:
            birth, origin = self.born_at[fault], fault.origin
            wanted += self.operands[birth][:3] if birth else []
            if origin is not None:
                wanted.append(origin.value if origin.source == "data" else self._drawn(origin.call, origin))
            wanted += [hit.leaf for hit in fault.hits[:2]]
        wanted += [] if self.faults else list(self.leaves)[:3]
        chosen = list(dict.fromkeys(value for value in wanted if value in self.operands))[:MAX_NODES]

        # Fill the rest with the nearest neighbours that have something to show.
        neighbours: dict[Value, list[Value]] = {value: [] for value in self.order}
        for value in self.order:
            for operand in self.operands[value]:
                neighbours[operand].append(value)
        queue = births or [loss]
        seen = set(queue)
        for value in queue:
            for other in (*neighbours[value][:2], *self.operands[value][:3]):
                if other not in seen and len(chosen) < _PADDED_TO and other.held is not None and other.requires_grad:
                    seen.add(other)
                    queue.append(other)
                    chosen += [other] * (other not in chosen)
        return {value for value in chosen if value is not None}

    def _hidden_between(self) -> dict[Value, dict[int, int]]:
        """For each drawn node, how many undrawn operations lie between it and each drawn node above it."""
        above, below = dict.fromkeys(self.order, 0), dict.fromkeys(self.order, 0)
        bit = {value: 1 << position for value, position in self.positions.items()}
        for value in self.order:
            for operand in self.operands[value]:
                above[value] |= bit.get(operand) or above[operand]
        for value in reversed(self.order):
            for operand in self.operands[value]:
                below[operand] |= bit.get(value) or below[value]
        pairs = Counter((above[value], below[value]) for value in self.order if value not in bit)
        hidden: dict[Value, dict[int, int]] = {}
        ancestors: list[int] = []
        for value, position in self.positions.items():
            sources = [n for n in range(position) if above[value] >> n & 1]
            implied = 0  # a long edge that repeats a path through drawn nodes only adds clutter
            for n in sources:
                implied |= ancestors[n]
            ancestors.append(implied | above[value])
            hidden[value] = {
                n: sum(count for (up, down), count in pairs.items() if up >> n & 1 and down >> position & 1)
                for n in sources
                if not implied >> n & 1
            }
        return hidden

    def _node(self, value: Value, elements: dict[Fault, Index], hidden: dict[Value, dict[int, int]]) -> Node:
        drawn = list(self.positions)
        gaps = {self.positions[operand]: 0 for operand in self.operands[value] if operand in self.positions}
        gaps |= {n: count for n, count in hidden.get(value, {}).items() if n not in gaps}
        edges = tuple(Edge(n, count, self._carries(drawn[n], value, count)) for n, count in gaps.items())
        tensor, gradient = value.tensor() if value.held is not None or not value.call else None, value.gradient
        gradient = gradient if gradient is not None and gradient.shape == value.shape else None
        focus = self._focus(value, elements, [tensor, gradient])
        kind: Literal["leaf", "data", "op"] = "op"
        if value.call is None or value in self.leaves and not value.parents:
            kind = "leaf" if value.requires_grad or value in self.leaves else "data"
        return Node(
            kind,
            self.wording.name(value),
            self.wording.site(value.call.group) if value.call and kind == "op" else None,
            edges,
            None if tensor is None else snapshot(tensor, focus),
            None if gradient is None else snapshot(gradient, focus),
            bool(value.births & self.involved or value.gradient_births & self.harmful),
        )

    def _carries(self, source: Value, value: Value, hidden: int) -> bool:
        at_birth = any(born is value and source.births & fault.involved for fault, born in self.born_at.items())
        if at_birth or source.births & value.births & self.involved:
            return True
        if not hidden and value.call is not None and (value.call.group, source) in self.sent:
            return bool(self.sent[value.call.group, source] & self.harmful)
        handed_on = value.gradient_births | sum(fault.births for fault, born in self.born_at.items() if born is value)
        return bool((hidden or value.gradient is None) and source.gradient_births & handed_on & self.harmful)

    def _focus(self, value: Value, elements: dict[Fault, Index], tensors: list[Tensor | None]) -> Index:
        for fault, index in elements.items():
            born = self.born_at[fault]
            fits = len(index) == len(value.shape) and all(i < n for i, n in zip(index, value.shape, strict=True))
            if (
                fits
                and born is not None
                and (value is born or value.shape == born.shape or value in self.operands[born])
            ):
                return index
        for tensor in reversed(tensors):
            if tensor is not None and kinds_in(tensor):
                return first_bad(tensor)
        return (0,) * len(value.shape)
