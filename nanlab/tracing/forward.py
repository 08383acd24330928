"""Watches every torch call that a function makes, and notes where inf and NaN appear and where they go."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from nanlab.tracing import internals, marks, ops
from nanlab.tracing.arithmetic import Evidence, Replay, as_float, unseen
from nanlab.tracing.elements import Kind, can_be_bad, first_true, kinds_in, unravel
from nanlab.tracing.internals import GraphNode, Port
from nanlab.tracing.invocation import Invocation, substitute
from nanlab.tracing.marks import Ledger, Mark, births_in
from nanlab.tracing.names import Names
from nanlab.tracing.places import COMPILED, Locator, Place, function_name, is_checkpoint
from nanlab.tracing.record import Birth, Call, Value, members

# Values are kept for the picture only within these limits, so that memory stays near that of a plain step.
_FEW_CALLS = 16  # a program this short keeps everything
_SMALL_TENSOR, _MANY_VALUES = 4096, 500  # a longer one keeps its first small tensors
_MAX_PINNED = 6  # and the tensors around its first births


class Recorder:
    def __init__(self, locator: Locator, names: Names) -> None:
        self.locator, self.names, self.ledger = locator, names, Ledger()
        self.calls: list[Call] = []
        self.births: list[Birth] = []
        self.owners: dict[GraphNode, Call] = {}
        self.ports: dict[Port, Value] = {}
        self.boundaries: dict[Port, Tensor] = {}  # inputs that have a history; they count as leaves
        self.borrows_graph = False  # some nodes may be older than the trace, and are not ours to free
        self.op_count = 0
        self._group: Place | None = None
        self._values: dict[int, Value] = {}  # by the id of the tensor
        self._sharing: dict[int, list[Value]] = {}  # by storage: the values that its next write will outdate
        self._writers: dict[int, Value] = {}
        self._all_values: list[Value] = []
        self._large: list[Value] = []
        self._pinned: set[tuple[int, int]] = set()
        self._compiled: Place | None = None  # the last call of compiled code
        self._serial = self._extracted = 0
        self._uncarried = 0  # the births of NaN data that has not yet spoiled a result

    def close(self) -> None:
        """Let go of every tensor now: the records refer to each other, and would wait for the garbage collector."""
        nodes = list(self.owners)
        self.locator.close()
        for table in (self.ledger, self.owners, self.ports, self.boundaries):
            table.clear()
        for value in self._all_values:
            value.held = value.gradient = None
        for birth in self.births:
            birth.evidence = None
        internals.release(nodes)

    def observe(self, name: str, func: Any, args: tuple, kwargs: dict[str, Any], inside: Call | None) -> Any:
        call = self.new_call(ops.parse(name)[0], inside)
        if any(map(torch.nn.parameter.is_lazy, args)):
            return func(*args, **kwargs)
        if COMPILED in (call.group.op, inside and inside.name):  # its buffers are filled out of sight
            self._compiled = self._compiled if inside else call.group
            return func(*args, **kwargs)
        with internals.unwatched():
            invocation = Invocation(name, func, args, kwargs)
            call.operands += [self.value_of(tensor, call) for tensor in invocation.operands]
            before = [self.ledger.read(tensor) for tensor in invocation.operands]
            if invocation.targets:
                self._before_write(invocation, call)
        returned = func(*args, **kwargs)
        with internals.unwatched():
            results = invocation.results(returned)
            if invocation.targets or any(all(r is not t for t in invocation.operands) for r in results):
                self._record(invocation, call, before, results, inside)
        return returned

    def new_call(self, name: str, inside: Call | None = None) -> Call:
        places = self.locator.locate(name)
        if places is None:  # on the thread that runs a device's backward
            assert inside is not None
            places = inside.place, inside.group, None
        return Call(name, places[0], places[1], [], function=places[2], aside=inside is not None)

    def value_of(self, tensor: Tensor, reader: Call) -> Value:
        """The record of a tensor as it is now, made on first sight."""
        value = self.known(tensor)
        node = tensor.grad_fn if tensor.requires_grad and not _is_stale_view(tensor) else None
        if value is not None and value.overwritten and value.key in self._writers:
            # Written through another view of the same memory.
            old, writer = value, self._writers[value.key]
            value = self._new_value(tensor, writer.call)
            value.parents = [old, *(parent for parent in writer.parents if parent.key != old.key)]
            value.name, value.births = old.name, births_in(self.ledger.read(tensor))
            if writer.call is not None:
                self.adopt(node, writer.call)
        elif node is not None and node not in self.owners:
            value = self._made_unseen(tensor, value, reader)
        elif value is None:
            value = self._new_value(tensor, None)
            value.reader, value.name = reader.place, self.names.look_up(tensor, self.locator.user_frame)
            self._explain_rest(tensor, value, reader, "data")
        if node is not None:
            self.ports.setdefault((node, tensor.output_nr), value)
        return value

    def known(self, tensor: Tensor) -> Value | None:
        value = self._values.get(id(tensor))
        return value if value is not None and value.source() is tensor else None

    def adopt(self, node: GraphNode | None, call: Call) -> None:
        """Make a call the owner of every unowned node from this one down."""
        stack = [node]
        while stack:
            node = stack.pop()
            if node is not None and node not in self.owners:
                self.owners[node] = call
                stack += [child for child, _ in node.next_functions]

    def add_birth(
        self, kind: Kind, source: Any, call: Call, value: Value | None, tensor: Tensor, born: Tensor
    ) -> Birth:
        position, shape = first_true(born), tuple(tensor.shape)
        number = as_float(tensor.detach()[unravel(position, shape)].item())
        phase: Any = "backward" if kind == "any" else "forward"
        birth = Birth(1 << len(self.births), kind, phase, source, call, value, shape, position, number)
        self.births.append(birth)
        site = id(call.place.code), call.place.offset
        if source == "computed" and value and site not in self._pinned and len(self._pinned) < _MAX_PINNED:
            self._pinned.add(site)
            value.hold(depth=2)
            self._large = [large for large in self._large if large is not value and large not in value.parents]
        return birth

    def result_value(self, tensor: Tensor, call: Call) -> Value:
        value = self._new_value(tensor, call)
        call.results.append(value)
        if tensor.requires_grad and not _is_stale_view(tensor) and tensor.grad_fn is not None:
            self.adopt(tensor.grad_fn, call)
            self.ports[tensor.grad_fn, tensor.output_nr] = value
        return value

    def count(self, call: Call) -> None:
        self.calls.append(call)
        if call.group is not self._group and not call.aside:
            self._group, self.op_count = call.group, self.op_count + 1
            if self.op_count == _FEW_CALLS + 1:
                for value in self._large:
                    value.held, value.wants_gradient = None, False

    def _new_value(self, tensor: Tensor, call: Call | None) -> Value:
        self._serial += 1
        value = self._values[id(tensor)] = Value(tensor, self._serial, call)
        self._all_values.append(value)
        if value.key:
            self._sharing.setdefault(value.key, []).append(value)
            small = self._serial <= _MANY_VALUES and tensor.untyped_storage().nbytes() <= 8 * _SMALL_TENSOR
            if small or self.op_count <= _FEW_CALLS:
                value.held, value.wants_gradient = tensor.detach(), True
                if not small:
                    self._large.append(value)
        return value

    def _before_write(self, invocation: Invocation, call: Call) -> None:
        for tensor, copy, value in zip(invocation.operands, invocation.before, call.operands, strict=True):
            if copy is tensor or not value.key:
                continue
            storage = tensor.untyped_storage()
            for other in self._sharing.pop(value.key, ()):
                if other.storage is not None and other.storage() is storage:
                    other.overwritten = True
                    if other.held is not None:
                        other.held = copy if other is value else other.held.clone()

    def _record(
        self, invocation: Invocation, call: Call, before: list[list[Mark]], results: list[Tensor], inside: Call | None
    ) -> None:
        self.count(call)
        supply = iter(call.operands)
        args = substitute(invocation.args, Tensor, supply)
        kwargs = dict(zip(invocation.kwargs, substitute(invocation.kwargs.values(), Tensor, supply), strict=True))
        call.recipe = invocation.func, args, kwargs
        values = [self.result_value(result, call) for result in results]
        read = [mark for own in before for mark in own]
        call.births = births_in(read)
        call.place.inf_read |= births_in(read, "inf")
        if invocation.targets:
            for tensor, value in zip(results, values, strict=True):
                self._writers[value.key] = value
                value.name = next(
                    v.name for t, v in zip(invocation.operands, call.operands, strict=True) if t is tensor
                )
        elif {value.key for value in values} <= {value.key for value in call.operands} - {0}:  # views
            for tensor, value in zip(results, values, strict=True) if read else ():
                value.births = births_in(self.ledger.read(tensor))
            return
        if call.name in ops.UNINITIALISED:
            for tensor, value in zip(results, values, strict=True):
                self._explain_rest(tensor, value, call, "uninitialised")
            return

        rerun = None if invocation.is_pointwise and len(results) == 1 else lambda given: invocation.prepare(given)()
        replay = None
        outcomes = marks.follow(invocation.before, before, results, rerun, call.name in ops.PARTIAL)
        for n, (result, value, (own, births)) in enumerate(zip(results, values, outcomes, strict=True)):
            for mark in own:
                for data in (self.births[n] for n in members(mark.births & self._uncarried)):
                    self._uncarried ^= data.bit
                    data.carrier, replay = call, replay or self._replay(invocation, call)
                    position = first_true(mark.spelled_out(result) != 0)
                    data.carried_to = unravel(position, value.shape)
                    self._explain(data, replay.explain(n, result, position), invocation, result, position)
                    value.hold(depth=1)
                if inside and not inside.meeting and call.name in ("mul", "div") and mark.births & inside.births:
                    replay = replay or self._replay(invocation, call)
                    inside.meeting = replay.explain(n, result, first_true(mark.spelled_out(result) != 0)), call.place
            for kind, born in births:
                source = "constant" if _writes_constant(invocation, result) else "computed"
                birth = self.add_birth(kind, source, call, value, result, born)
                if source == "computed":
                    replay = replay or self._replay(invocation, call)
                    self._explain(birth, replay.explain(n, result, birth.position), invocation, result, birth.position)
                    if kind == "nan":
                        birth.origins = marks.sources(invocation.before, before, birth.position, result, rerun is None)
                        if any(isinstance(arg, float) and math.isnan(arg) for arg in invocation.args):
                            birth.origins |= self._extracted
                if inside is not None:
                    _move_into_backward(birth, inside)
                own.append(marks.newborn(birth.bit, kind, born, not births_in(own, kind)))
            if own or invocation.targets:
                self.ledger.write(result, own)
                value.births = births_in(own)
                call.births |= value.births
        if call.births and call.name in ops.KEEP_STATISTICS:
            for tensor, value in zip(invocation.operands[1:], call.operands[1:], strict=True):
                self._explain_rest(tensor, value, call, "computed")

    def note_extracted(self, tensor: Tensor) -> None:
        """A NaN that leaves as a Python number may come back as an operand."""
        with internals.unwatched():
            self._extracted = births_in(self.ledger.read(tensor), "nan") or self._extracted

    def _replay(self, invocation: Invocation, call: Call) -> Replay:
        replay = Replay(lambda tensor: [], {value.key: value.role() for value in call.operands}, worded=False)
        replay.attempt(invocation.prepare(invocation.before))
        return replay

    def _explain(
        self, birth: Birth, evidence: Evidence | None, invocation: Invocation, result: Tensor, position: int
    ) -> None:
        roles = [value.role() for value in (birth.carrier or birth.call).operands]
        birth.evidence = evidence or unseen(invocation.name, roles, invocation.before, result, position)

    def _made_unseen(self, tensor: Tensor, value: Value | None, reader: Call) -> Value:
        """A tensor whose last step was no torch function: an autograd.Function, or work done before the trace."""
        node = tensor.grad_fn
        assert node is not None
        if self.names.is_input(tensor) and value is None:
            value = self._new_value(tensor, None)
            value.reader, value.name = reader.place, self.names.look_up(tensor, None)
            self.boundaries[node, tensor.output_nr], self.borrows_graph = tensor, True
            self.adopt(node, reader)
            self._explain_rest(tensor, value, reader, "data")
            return value
        maker = value.call if value else None
        place = maker.function if maker else None
        name = None if place else self.names.look_up(tensor, self.locator.user_frame)
        call = self._unseen_call(node, place, reader, name)
        if value is None:
            self.count(call)
            value = self.result_value(tensor, call)
            value.name = name
        else:
            value.requires_grad, call.results = True, [value]
            if maker is not None and call.group is maker.group:
                self._serial += 1
                value.parents, value.serial = [*value.parents, *call.operands], self._serial
        call.births = value.births
        for operand in call.operands:
            call.births |= operand.births
        self._explain_rest(tensor, value, call, "computed")
        return value

    def _unseen_call(self, node: GraphNode, place: Place | None, reader: Call, variable: str | None) -> Call:
        def guessed(node: GraphNode) -> Place:
            function = internals.function_class(node)
            name = function_name(function) if function else re.sub(r"Backward\d*$|.*::", "", node.name()).lower()
            self.locator.met_compiled |= name == COMPILED
            return reader.place.guess(name, variable)

        place = place or guessed(node)
        if place.op == COMPILED and self._compiled is not None:
            place, self._compiled = self._compiled, None
        inside_wrapper = reader.group is not reader.place or reader.place.composite and not place.seen
        call = Call(place.op, place, reader.group if inside_wrapper else place, [], aside=reader.aside)
        self.borrows_graph |= internals.function_class(node) is None
        self.owners[node], stack = call, list(node.next_functions)
        while stack:
            child, _ = port = stack.pop()
            if port in self.ports:
                call.operands.append(self.ports[port])
            elif hasattr(child, "variable"):
                call.operands.append(self.value_of(child.variable, call))
            elif child is not None and child not in self.owners:
                earlier = guessed(child)
                self.owners[child] = Call(earlier.op, earlier, call.group, [], aside=call.aside)
                self.borrows_graph = True
                stack += child.next_functions
        return call

    def _explain_rest(self, tensor: Tensor, value: Value, call: Call, source: str) -> None:
        """Give a birth to the bad elements of a tensor that was filled out of our sight."""
        if not can_be_bad(tensor) or not (kinds := kinds_in(tensor)):
            return
        own = self.ledger.read(tensor)
        for kind in kinds:
            born = marks.unexplained(kind, tensor, own)
            if born is None:
                continue
            handed_in = [n for n in members(call.births) if self.births[n].kind == kind] if source == "computed" else []
            if handed_in:
                own.append(Mark(sum(1 << n for n in handed_in), kind, born.int()))
                continue
            birth = self.add_birth(kind, source, call, value, tensor, born)
            self._uncarried |= birth.bit if (source, kind) == ("data", "nan") else 0
            own.append(marks.newborn(birth.bit, kind, born, not births_in(own, kind)))
        self.ledger.write(tensor, own)
        value.births = births_in(own)


def _is_stale_view(tensor: Tensor) -> bool:
    """Asking for the grad_fn of some overwritten views raises, where the user's own call might not."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return True
    return False


def _writes_constant(invocation: Invocation, result: Tensor) -> bool:
    numbers = [x for x in (*invocation.args, *invocation.kwargs.values()) if isinstance(x, float)]
    if invocation.name in ("tensor", "as_tensor", "asarray", "new_tensor"):
        return not any(isinstance(arg, Tensor) for arg in invocation.args[invocation.name == "new_tensor" :])
    return invocation.name in ops.FILLS and not all(map(math.isfinite, numbers))


def _move_into_backward(birth: Birth, inside: Call) -> None:
    if is_checkpoint(inside.name):
        birth.repeat = True
        return
    birth.inner = birth.call.place
    birth.phase, birth.call, birth.value = "backward", inside, inside.results[0] if inside.results else None
