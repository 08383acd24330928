"""Watches a backward pass through hooks on its nodes, which leave the arithmetic as it is."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from nanlab.tracing import internals, marks, ops
from nanlab.tracing.arithmetic import GRADIENT, Replay, unseen
from nanlab.tracing.elements import can_be_bad, count_bad, kinds_in, mask_of, readable
from nanlab.tracing.forward import Recorder
from nanlab.tracing.internals import GraphNode, Port
from nanlab.tracing.invocation import tensors_in
from nanlab.tracing.marks import Mark, births_in
from nanlab.tracing.places import is_checkpoint
from nanlab.tracing.record import Birth, Call, Value
from nanlab.tracing.state import Buffers, RandomState
from nanlab.tracing.watcher import Watcher

Gradients = tuple[Tensor | None, ...]


@dataclass
class Hit:
    """A leaf whose gradient is not finite."""

    leaf: Value
    key: int  # the same for every pass that reaches this tensor, even after an update
    marks: list[Mark]
    bad: int  # elements
    has_nan: bool


class Backward:
    """Runs and watches the backward passes of one trace."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._cleanup = contextlib.ExitStack()
        self.hits: list[Hit] = []
        self.inner_hits: list[Hit] = []  # from the function's own autograd.grad, whose results may be only a step
        self.leaves: dict[Value, Tensor] = {}
        self.unread: list[Value] = []
        self.losses: list[tuple[Value, Tensor, list[Mark]]] = []  # what the function itself called backward on
        self.spreaders: list[tuple[Call, int]] = []  # with the births: one bad element became several
        self.converters: list[tuple[Call, int]] = []  # an inf became NaN
        self.spent: set[GraphNode] = set()
        self._pending: dict[Port, tuple[list[Mark], Tensor | None]] = {}
        self._second_order: set[GraphNode] = set()
        self._in_loss = 0  # births of a NaN that is known to have reached the loss
        self._converted = 0  # births whose gradient is NaN by now
        self._stash: dict[int, tuple[Tensor, Tensor | None]] | None = None

    def close(self) -> None:
        self._cleanup.close()
        for table in (self.spent, self._pending, self._second_order):
            table.clear()

    def graph(self, roots: Iterable[Tensor]) -> tuple[list[GraphNode], list[Tensor]]:
        """The nodes and the leaves that these tensors depend on."""
        nodes: dict[GraphNode, None] = {}
        leaves: dict[int, Tensor] = {}
        stack = [internals.port_of(root) for root in roots if root.requires_grad]
        while stack:
            node, _ = port = stack.pop()
            if (leaf := self.recorder.boundaries.get(port, getattr(node, "variable", None))) is not None:
                leaves[id(leaf)] = leaf
            elif node is not None and node not in nodes:
                nodes[node] = None
                stack += reversed(node.next_functions)
        return list(nodes), list(leaves.values())

    def run_ours(self, loss: Tensor, reader: Call) -> None:
        """Find the gradients without leaving them anywhere."""
        nodes, leaves = self.graph([loss])
        keep = self.recorder.borrows_graph
        self._note_roots([loss])
        self._stash = {}
        try:
            if any(is_checkpoint(node.name()) for node in nodes):
                # A re-entrant checkpoint refuses autograd.grad.
                self._set_aside(leaves)
                for leaf in leaves:
                    leaf.retain_grad()
                with self._hooked(nodes), internals.watched():
                    loss.backward(retain_graph=keep)
                gradients: Iterable[Tensor | None] = [leaf.grad for leaf in leaves]
            else:
                with self._hooked(nodes), internals.watched():
                    gradients = torch.autograd.grad(loss, leaves, retain_graph=keep, allow_unused=True)
            self._collect(leaves, gradients, reader, self.hits)
        finally:
            for leaf, gradient in self._stash.values():
                leaf.grad = gradient
            self._stash = None

    def run_theirs(self, func: Any, args: tuple, kwargs: dict[str, Any], inside: Call | None) -> Any:
        """Watch a call of backward or autograd.grad that the traced function makes."""
        nodes, finish = self._begin(func is torch.autograd.grad, args, kwargs, inside)
        with self._hooked(nodes):
            returned = func(*args, **kwargs)
        finish(returned)
        return returned

    def join_theirs(self, args: tuple, kwargs: dict[str, Any], inside: Call | None, done: Callable[[], None]) -> None:
        """Watch a call of autograd.backward that is already under way, and call `done` at its end."""
        nodes, finish = self._begin(False, args, kwargs, inside)
        hooks = self._cleanup.enter_context(contextlib.ExitStack())
        hooks.enter_context(self._hooked(nodes))

        def end() -> None:
            hooks.close()
            finish(None)
            done()

        with internals.unwatched():
            node, _ = internals.port_of(args[0][0])
        hooks.callback(node.register_prehook(lambda _: internals.after_this_backward(end)).remove)

    def _begin(
        self, returns: bool, args: tuple, kwargs: dict[str, Any], inside: Call | None
    ) -> tuple[list[GraphNode], Callable[[Any], None]]:
        """The nodes that a call will run, and what to do with its result. `returns` is for autograd.grad."""
        recorder, roots = self.recorder, tensors_in(args[:1])
        with internals.unwatched():
            call = recorder.new_call("autograd.grad" if returns else "backward", inside)
            call.operands += [recorder.value_of(root, call) for root in roots]
            self._note_roots(roots)
            nodes, leaves = self.graph(roots)
            seeds = [kwargs.get("gradient"), kwargs.get("grad_tensors"), kwargs.get("grad_outputs")]
            for root, seed in zip(roots, tensors_in(seeds), strict=False):
                recorder.value_of(seed, call)
                if root.requires_grad and (own := recorder.ledger.read(seed)):
                    self._send(internals.port_of(root), [mark._replace(kind="any") for mark in own], seed)
            if returns:
                leaves = [leaf for leaf in args[1] if isinstance(leaf, Tensor)]
            else:
                leaves = [leaf for leaf in leaves if leaf.is_leaf]
                self._set_aside(leaves)
                self._note_stale(leaves, call)
            if inside is None and not (returns and (kwargs.get("create_graph") or kwargs.get("retain_graph"))):
                self.spent.update(nodes)
                pairs = zip(call.operands, roots, strict=True)
                self.losses += [(v, t.detach().clone(), recorder.ledger.read(t)) for v, t in pairs if t.numel() == 1]

        def finish(returned: Any) -> None:
            with internals.unwatched():
                if not returns:
                    self._collect(leaves, [leaf.grad for leaf in leaves], call, self.hits)
                elif len(leaves) == len(returned):
                    self._collect(leaves, returned, call, self.inner_hits if inside is None else None)
                    recorder.count(call)
                    for gradient in tensors_in(returned):
                        recorder.result_value(gradient, call).births = births_in(recorder.ledger.read(gradient))
                if inside is None:
                    self._pending.clear()

        return nodes, finish

    def _note_roots(self, roots: list[Tensor]) -> None:
        for root in roots:
            self._in_loss |= births_in(self.recorder.ledger.read(root), "nan") if root.numel() == 1 else 0

    @contextlib.contextmanager
    def _hooked(self, nodes: list[GraphNode]) -> Iterator[None]:
        handles = []
        try:
            for node in nodes:
                if internals.function_class(node):
                    handles.append(node.register_prehook(functools.partial(self._before_python, node)))
                handles.append(node.register_hook(functools.partial(self._after, node)))
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _set_aside(self, leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if self._stash is not None and id(leaf) not in self._stash:
                self._stash[id(leaf)] = leaf, leaf.grad if leaf.is_leaf or leaf.retains_grad else None
                leaf.grad = None

    def _note_stale(self, leaves: list[Tensor], call: Call) -> None:
        """Backward adds to .grad, which may be bad already."""
        for leaf in leaves:
            if leaf.is_leaf and leaf.grad is not None and kinds_in(leaf.grad):
                own = [mark._replace(kind="any") for mark in self.recorder.ledger.read(leaf.grad)]
                own = own or [self._unexplained("stale", call, self.recorder.value_of(leaf, call), leaf.grad)]
                self._send(internals.port_of(leaf), own, leaf.grad.clone())

    def _collect(
        self, leaves: list[Tensor], gradients: Iterable[Tensor | None], call: Call, hits: list[Hit] | None
    ) -> None:
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is None:
                continue
            value, elements = self.recorder.value_of(leaf, call), readable(gradient)
            # A checkpoint detaches its inputs, and hands their gradients on.
            real = hits is not None and not (value.call and value.call.aside)
            if real and hits is self.hits:
                self.leaves[value] = leaf
                self.unread += [] if can_be_bad(elements) else [value]
            if can_be_bad(gradient) and (self._stash is not None or value.wants_gradient):
                value.gradient = elements if self._stash is not None else elements.clone()
            port = internals.port_of(leaf)
            if kinds := kinds_in(elements):
                own = self._arrived(port, elements) or [self._unexplained("accumulated", call, value, elements)]
                value.gradient_births |= births_in(own)
                self._mark_as_value(elements, own, kinds)
                if real and hits is not None:
                    hits.append(Hit(value, id(leaf), own, count_bad(elements), "nan" in kinds))
            self._pending.pop(port, None)

    def _mark_as_value(self, gradient: Tensor, own: list[Mark], kinds: tuple) -> None:
        """From here on the gradient is a tensor like any other."""
        split = [
            Mark(mark.births, kind, None if mark.where is None else mark.where * mask_of(kind, gradient), mark.element)
            for kind in kinds
            for mark in own
        ]
        self.recorder.ledger.write(gradient, [mark for mark in split if mark.where is None or mark.where.any()])

    def _before_python(self, node: GraphNode, incoming: Gradients) -> None:
        """Python code is watched as it runs, since running it again could have side effects."""
        with internals.unwatched():
            for slot, gradient in enumerate(incoming):
                if gradient is not None and (kinds := kinds_in(gradient)):
                    self._mark_as_value(gradient, self._arrived((node, slot), gradient), kinds)
        internals.push_function_mode(Watcher(self, self.recorder.owners[node]))

    def _after(self, node: GraphNode, outgoing: Gradients, incoming: Gradients) -> None:
        python = internals.function_class(node) is not None
        if python:
            internals.pop_function_mode()  # after an exception, the engine does this itself
        recorder, call = self.recorder, self.recorder.owners[node]
        with internals.unwatched():
            for slot, gradient in enumerate(incoming):
                value = recorder.ports.get((node, slot))
                if value is not None and gradient is not None:
                    if value.wants_gradient and not value.gradient_births and can_be_bad(gradient):
                        value.gradient = gradient.detach().clone()
                    value.gradient_births |= births_in(self._pending.get((node, slot), ([], None))[0])
            if torch.is_grad_enabled():  # create_graph
                known = len(recorder.owners)
                for gradient in tensors_in(outgoing):
                    recorder.adopt(gradient.grad_fn, call)
                fresh = reversed(recorder.owners)
                self._second_order.update(next(fresh) for _ in range(len(recorder.owners) - known))
            kinds = [() if gradient is None else kinds_in(readable(gradient)) for gradient in outgoing]
            if any(kinds):
                with torch.no_grad():
                    self._follow(node, call, incoming, outgoing, kinds, python)
            for slot in range(len(incoming)) if self._pending else ():
                self._pending.pop((node, slot), None)

    def _follow(
        self, node: GraphNode, call: Call, incoming: Gradients, outgoing: Gradients, kinds: list[tuple], python: bool
    ) -> None:
        recorder = self.recorder
        slots = [slot for slot, gradient in enumerate(incoming) if gradient is not None]
        given = [readable(gradient) for gradient in tensors_in(incoming)]
        values = [recorder.ports.get((node, slot)) for slot in slots]
        value = next((v for v in values if v is not None), call.results[0] if call.results else None)
        arrived = [self._arrived((node, slot), gradient) for slot, gradient in zip(slots, given, strict=True)]
        for own, gradient in zip(arrived, given, strict=True):
            if not own and kinds_in(gradient):
                own.append(self._unexplained("accumulated", call, value, gradient))
        results = [readable(g) if g is not None and own else None for g, own in zip(outgoing, kinds, strict=True)]
        handed_in = births_in(mark for own in arrived for mark in own)

        def rerun(gradients: list[Tensor]) -> list[Tensor]:
            return _run_node(node, dict(zip(slots, gradients, strict=True)), len(incoming), outgoing)

        doomed = call.births & self._in_loss if given else 0  # a saved NaN that is a finding already
        if python:
            inherited = [[] if r is None else self._left_by_python(node, r, handed_in) for r in results]
        elif doomed and (doomed == call.births or max(g.numel() for g in given) > marks.EXACT_SIZE):
            inherited = [[] if r is None else [Mark(handed_in | doomed, "any")] for r in results]
        elif (
            call.name in ops.PARTIAL
            and len(given) == 1
            and all(r is None or r.shape == given[0].shape for r in results)
        ):
            inherited = marks.inherit("any", given, arrived, results, None, partial=True)
        else:
            inherited = marks.inherit("any", given, arrived, results, lambda g: self._again(lambda: rerun(g)))
        replay = None
        for n, (result, own, port) in enumerate(zip(results, inherited, node.next_functions, strict=True)):
            if result is None:
                continue
            if passed := births_in(own):
                self._note_spread(call, passed, given, result, kinds[n])
            if (born := marks.unexplained("any", result, own)) is not None:
                birth = recorder.add_birth("any", "computed", call, value, result, born)
                birth.order = 2 if node in self._second_order else 1
                if not python:
                    replay = replay or self._replay(call, given, arrived, rerun)
                    birth.evidence = replay.explain(n, result, birth.position)
                elif call.meeting is not None:
                    birth.evidence, birth.inner = call.meeting
                self._finish(birth, given, result)
                if value and value.gradient is None and given and can_be_bad(given[0]):
                    value.gradient = given[0]
                own = [*own, marks.newborn(birth.bit, "any", born, not own)]
            self._send(port, own, result)
            target = recorder.known(port[0].variable) if hasattr(port[0], "variable") else recorder.ports.get(port)
            if target is not None:
                call.sent[target] = call.sent.get(target, 0) | births_in(own)

    def _left_by_python(self, node: GraphNode, result: Tensor, handed_in: int) -> list[Mark]:
        own = [Mark(m.births, "any", m.spelled_out(result)) for m in self.recorder.ledger.read(result)]
        if not own:
            return [Mark(handed_in, "any")] if handed_in else []
        # A saved inf or NaN that reaches the gradient is a birth of this node, as it is for a built-in one.
        saved = self.recorder.owners[node].births & ~(self._in_loss | handed_in)
        return own if is_checkpoint(node.name()) else [mark for mark in own if mark.births & ~saved]

    def _replay(self, call: Call, given: list[Tensor], arrived: list[list[Mark]], rerun: marks.Rerun) -> Replay:
        given = [g.masked_fill(mask_of("any", g), 0) if own else g for g, own in zip(given, arrived, strict=True)]
        roles = {value.key: "output" for value in call.results} | {value.key: "input" for value in call.operands}
        roles |= {internals.storage_key(g): GRADIENT for g in given if can_be_bad(g)}

        def attempt() -> Replay:
            replay = Replay(self.recorder.ledger.read, roles, [g for g in given if can_be_bad(g)])
            replay.run(lambda: rerun(given))
            return replay

        try:
            return self._again(attempt)
        except Exception:  # then nothing is explained, and the report shows the operands.
            return Replay(self.recorder.ledger.read, roles)

    def _again(self, work: Callable[[], Any]) -> Any:
        """Run a node once more. Under a non-re-entrant checkpoint that recomputes its block, which must not show."""
        try:
            return work()
        except CheckpointError:
            buffers = Buffers(self.recorder.locator.outer_modules.values())
            random = RandomState(buffer.device for buffer in buffers.copies)
            try:
                return internals.in_new_backward(work)
            finally:
                buffers.restore()
                random.restore()

    def _finish(self, birth: Birth, given: list[Tensor], result: Tensor) -> None:
        call = birth.call
        if birth.evidence is None:
            kept = [tensor for value in call.operands if (tensor := value.tensor()) is not None]
            roles = [GRADIENT] * len(given) + ["input"] * len(kept)
            birth.evidence = unseen(call.name, roles, [*given, *kept], result, birth.position)
        birth.origins = birth.evidence.origins
        reading = birth.evidence.read()
        met_bad = reading is None or not all(abs(x) < float("inf") for x in reading.operands)
        if not birth.origins and met_bad and birth.evidence.fed_by is None:
            birth.origins = call.births  # the saved tensor was a copy, which has no marks

    def _note_spread(self, call: Call, births: int, given: list[Tensor], result: Tensor, kinds: tuple) -> None:
        if call.name in ops.SELECTIONS or call.name in ops.RESHAPES or is_checkpoint(call.name) or not given:
            return
        if result.numel() != given[0].numel() or call.name in ops.PRODUCTS | ops.SOFTMAXES or "norm" in call.name:
            self.spreaders.append((call, births))
        if "nan" in kinds and births & ~self._converted and not any("nan" in kinds_in(g) for g in given):
            self.converters.append((call, births))
        self._converted |= births if "nan" in kinds else 0

    def _unexplained(self, source: str, call: Call, value: Value | None, gradient: Tensor) -> Mark:
        born = mask_of("any", gradient)
        birth = self.recorder.add_birth("any", source, call, value, gradient, born)
        return marks.newborn(birth.bit, "any", born, True)

    def _send(self, port: Port, own: list[Mark], gradient: Tensor) -> None:
        """Add marks to those waiting at a node, as the engine adds the gradients."""
        waiting, earlier = self._pending.get(port, ([], None))
        if waiting and len({mark.births for mark in (*waiting, *own)}) > 1 and gradient.numel() <= marks.EXACT_SIZE:
            if earlier is not None and earlier.shape == gradient.shape:
                waiting = [mark._replace(where=mark.spelled_out(earlier)) for mark in waiting]
            own = [mark._replace(where=mark.spelled_out(gradient)) for mark in own]
        alone = not waiting and gradient.numel() <= marks.EXACT_SIZE
        self._pending[port] = marks.condense([*waiting, *own]), gradient if alone else None

    def _arrived(self, port: Port, gradient: Tensor) -> list[Mark]:
        own = self._pending.get(port, ([], None))[0]
        return [m if m.where is None or m.where.shape == gradient.shape else Mark(m.births, "any") for m in own]


def _run_node(node: GraphNode, gradients: dict[int, Tensor], slots: int, real: Gradients) -> list[Tensor]:
    """Call a node's backward, and fit the results to its operands as the engine does."""
    with torch.no_grad():
        returned = node(*(gradients.get(slot) for slot in range(slots)))
        results = []
        for result, like in zip(returned if isinstance(returned, tuple) else (returned,), real, strict=True):
            if result is not None and like is not None:
                result = result if result.shape == like.shape else result.sum_to_size(like.shape)
                result = (result if like.is_complex() else result.real).to(like.dtype)
            results.append(result)
        return results
