"""Runs a function once, forward and backward, and says where its inf and NaN came from."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanlab.tracing import internals
from nanlab.tracing.backward import Backward
from nanlab.tracing.blame import Blame
from nanlab.tracing.clues import Readers, gather
from nanlab.tracing.excerpt import Excerpt
from nanlab.tracing.forward import Recorder
from nanlab.tracing.marks import Mark
from nanlab.tracing.names import Names
from nanlab.tracing.places import Locator
from nanlab.tracing.record import Call, Value, members
from nanlab.tracing.result import Trace
from nanlab.tracing.watcher import Watcher
from nanlab.tracing.wording import Wording


def trace(fn: Callable[..., Any], /, *inputs: Any, **kwargs: Any) -> Trace:
    """Run `fn(*inputs, **kwargs)`, which returns a scalar loss, and its backward pass, and explain any inf or NaN.

    `fn` runs once and no `.grad` is changed. If `fn` calls backward itself, that call is the one observed.

    >>> x = torch.tensor([4.0, 0.0], requires_grad=True)
    >>> finding = trace(lambda x: x.sqrt().sum(), x).findings[0]
    >>> finding.site.op, finding.phase, finding.index, finding.arithmetic
    ('sqrt', 'backward', (1,), '1 / 0')
    """
    if not callable(fn):
        raise TypeError(
            f"trace needs the function that computes the loss, but got a {type(fn).__name__}: "
            "write trace(fn, x), not trace(fn(x))"
        )
    require_grad_mode("trace")
    locator, names = Locator(sys._getframe()), Names(fn, inputs, kwargs)
    recorder = Recorder(locator, names)
    backward = Backward(recorder)
    try:
        try:
            with Watcher(backward):
                returned = fn(*inputs, **kwargs)
        except Exception as error:
            _add_note(error, recorder, backward)
            raise
        with internals.unwatched():
            loss, value, in_loss = _finish(returned, recorder, backward)
            with torch.no_grad():
                return _conclude(loss, value, in_loss, recorder, backward)
    finally:
        returned = None  # so that the recorder is the last to hold the graph, and frees it in a safe order
        backward.close()
        recorder.close()


def require_grad_mode(caller: str) -> None:
    if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
        context = "torch.inference_mode()" if torch.is_inference_mode_enabled() else "torch.no_grad()"
        raise RuntimeError(f"{caller} needs gradients, but was called under {context}: move the call out of that block")


def require_scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        got = "None" if loss is None else f"a {type(loss).__name__}"
        hint = "without .item()" if isinstance(loss, float) else "and nothing else"
        raise TypeError(f"the function returned {got}: return the loss as a tensor, {hint}")
    if loss.numel() != 1:
        raise ValueError(
            f"the loss must be a scalar, but has shape {list(loss.shape)}: reduce it with .sum() or .mean()"
        )
    if loss.is_complex():
        raise ValueError(f"the loss must be real, but is {loss.dtype}: take its .abs() or .real")
    return loss


def _finish(returned: Any, recorder: Recorder, backward: Backward) -> tuple[float, Value, list[Mark]]:
    """Run backward unless the function has; return the loss, its record, and the marks of every loss."""
    earlier = [mark for _, _, marks in backward.losses for mark in marks]
    if backward.losses and not (isinstance(returned, Tensor) and returned.numel() == 1):
        value, loss, _ = backward.losses[-1]
        backward.hits = backward.hits or backward.inner_hits
        return float(loss), value, earlier
    loss, place = require_scalar(returned), recorder.locator.at_return()
    reader = Call("return", place, place, [])
    value = recorder.value_of(loss, reader)
    recorder.locator.release_frames()
    value.hold()
    marks = recorder.ledger.read(loss)
    if loss.requires_grad and backward.spent.isdisjoint(backward.graph([loss])[0]):
        backward.run_ours(loss, reader)
    elif backward.spent:
        backward.hits = backward.hits or backward.inner_hits
    elif any(operand.requires_grad for call in recorder.calls for operand in call.operands):
        raise ValueError(
            "the loss does not depend on any tensor that requires grad: "
            "look for torch.no_grad(), inference mode, .detach() or .item() on the way to it"
        )
    else:
        raise ValueError("no tensor that the function uses requires grad: call .requires_grad_() on an input")
    return float(loss.detach()), value, [*earlier, *marks]


def _settle_names(recorder: Recorder) -> None:
    sources = (operand.source() for call in recorder.calls for operand in call.operands if operand.call is None)
    recorder.names.settle(recorder.locator.outer_modules, set(map(id, sources)))


def _add_note(error: Exception, recorder: Recorder, backward: Backward) -> None:
    """Code often raises because of a NaN; if the last calls handled one, say where it came from."""
    recent = (recorder.births[n] for call in recorder.calls[-8:] for n in members(call.births))
    if birth := next((birth for birth in recent if birth.kind == "nan"), None):
        _settle_names(recorder)
        error.add_note(Wording(recorder.names, backward).before_exception(birth))


def _conclude(loss: float, value: Value, in_loss: list[Mark], recorder: Recorder, backward: Backward) -> Trace:
    _settle_names(recorder)
    updated = [(leaf, tensor) for leaf, tensor in backward.leaves.items() if leaf.overwritten]
    weights = [(leaf, [m for m in recorder.ledger.read(t) if m.births & ~leaf.births]) for leaf, t in updated]
    blame = Blame(recorder.births, in_loss, backward.hits, weights, recorder.names.infinite_numbers)
    readers: Readers = {}
    for call in recorder.calls if blame.faults else ():
        for operand in call.operands:
            if operand.call is not None:
                readers.setdefault(operand.call, []).append(call)
    clues = {fault: gather(fault, readers) for fault in blame.faults}
    wording = Wording(recorder.names, backward)
    excerpt = Excerpt(value, blame.faults, recorder.calls, wording)
    return Trace(
        loss,
        wording.headline(loss, blame),
        tuple(wording.finding(fault, clues[fault], excerpt.position(fault), len(clues) == 1) for fault in clues),
        wording.notes(blame),
        wording.harmless(blame),
        recorder.op_count,
        excerpt.nodes({fault: own.element for fault, own in clues.items()}),
    )
