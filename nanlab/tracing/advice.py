"""Chooses advice by operation and mechanism. Where none is sure to apply, there is none."""

import cmath
import math

from nanlab.tracing import ops
from nanlab.tracing.blame import Fault
from nanlab.tracing.clues import Clues

ADVICE = {
    "log-sum": "safe.{op}, which gives a zero gradient where every term is -inf (lesson 1)",
    "log-normalized": "select before taking the log, or safe.log_normalize (lesson 2)",
    "log-unused": "select before taking the log, or safe.log (lesson 2)",
    "log-softmax": "log_softmax in place of the log of a softmax (lesson 2)",
    "log-sigmoid": "F.logsigmoid(x) for log(p) and F.logsigmoid(-x) for log(1 - p), from the logit x (lesson 2)",
    "zero-times-log": "replace the -inf by 0 before the product, and keep 0 out of the log that made it (lesson 2)",
    "branch": "safe.where, which keeps the elements that a branch does not own out of it (lesson 3)",
    "missing": "drop or fill the missing values before computing with them; for a loss, safe.masked_mse (lesson 4)",
    "cumprod": "safe.cumprod, whose gradient ignores an overflow that the loss does not use (lesson 5)",
    "float32": "keep the tensors of this step in float32, outside autocast (lesson 6)",
    "optimizer": "keep the weights and the optimizer's state in float32 (lesson 6)",
    "log-exp": "stay in log space: F.softplus for log(1 + exp(x)), logsumexp for the log of a sum of exp (lesson 1)",
    "exp-ratio": "torch.softmax or torch.sigmoid, which keep the exponentials in range",
    "exp-clamped": "clamp the exponent as well, since clamping the result comes after the overflow (lesson 5)",
    "dead-row": "give a fully masked row finite scores before the softmax, and zero its result afterwards (lesson 1)",
    "mask-last": "scale first and put the -inf in afterwards (lesson 4)",
    "norm": "torch.linalg.vector_norm, whose gradient at zero is 0, or add a small number inside the root",
    "root": "if a small change to the function is acceptable, clamp the input to a small positive minimum",
    "root-unused": "select before taking the root, so that it never sees the unused 0 (lesson 3)",
    "arc": "clamp the input strictly inside the interval, to [-1 + 1e-6, 1 - 1e-6] in float32",
    "domain": "find out why the input is negative; if that is only rounding, clamp it to a small positive minimum",
    "empty-mean": "if the divisor is a count, clamp it to at least 1",
    "all-ignored": "use reduction='sum' and divide by the number of labels that count, clamped to at least 1",
    "one-sample": "pass correction=0, or skip a batch that holds one sample",
    "ctc": "pass zero_infinity=True, or drop the samples whose input is too short for their target",
    "singular": "add a small multiple of the identity, as the matrix is singular",
}

_LOGS = ("log", "log2", "log10")


def advise(fault: Fault, clues: Clues, from_model: bool) -> str | None:
    """`from_model` says that the origin is a parameter or a buffer."""
    kind = _kind(fault, clues, from_model)
    return ADVICE[kind].format(op=clues.op) if kind else None


def _kind(fault: Fault, clues: Clues, from_model: bool) -> str | None:
    origin, place = clues.origin, fault.call.place
    if origin is not None and origin.source == "data" and origin.kind == "nan":
        return None if from_model or origin.value is None or origin.value.requires_grad else "missing"
    if clues.needs_float32:
        return "optimizer" if place.op.endswith(".step") else "float32"
    if any(evidence and evidence.dead_row for evidence in (clues.evidence, origin and origin.evidence)):
        return "dead-row"
    if clues.evidence is not None and clues.evidence.dtype.is_complex:
        return None
    if (
        place.composite
        or not place.seen
        or fault.birth.order > 1
        or fault.birth.inner
        or fault.birth.source != "computed"
    ):
        return None  # the operation is not one that the user can swap
    return _for_logs(fault, clues) or _for_unused(clues) or _for_operation(fault, clues)


def _for_logs(fault: Fault, clues: Clues) -> str | None:
    op, origin, reading = clues.op, clues.origin, clues.reading
    maker = origin.call.name if origin is not None and origin.source == "computed" else None
    if op in ("logsumexp", "logaddexp", "logcumsumexp") and clues.backward and origin and origin.number == -math.inf:
        return "log-sum" if maker not in _LOGS else None  # through a log of 0, the gradient would be finite but wrong
    if clues.lost is not None and (op in _LOGS or maker in _LOGS):
        log = fault.call if op in _LOGS else origin.call if origin else None
        source = log.operands[0].call if log else None
        if clues.lost.call.name == "softmax" and source is clues.lost.call:
            return "log-softmax"
        if clues.lost.call.name == "sigmoid" and source and (source is clues.lost.call or source.name == "sub"):
            return "log-sigmoid"
    if "exp" in (op, maker) and clues.overflow is not None and clues.dropped_by not in ops.BRANCHES:
        steps = [name for name in ((op,) if op != "exp" else ()) + clues.after if name not in ("add", "sum")]
        if steps and steps[0] in ("log", "log1p"):
            return "log-exp"
        if steps and steps[0] in ("div", "reciprocal") and {"add", "sum"} & {*clues.after[:2], *_feeding(fault)}:
            return "exp-ratio"
        if op == "exp" and clues.backward and reading and reading.gradient == 0 and "clamp" in clues.after[:3]:
            return "exp-clamped"
    if op == "mul" and not clues.backward and reading and -math.inf in reading.operands and 0 in reading.operands:
        takes_log = any(name in (*_LOGS, "log_softmax") for name in _feeding(fault))
        return "zero-times-log" if takes_log else None
    return None


def _feeding(fault: Fault) -> list[str]:
    return [operand.call.name for operand in fault.call.operands if operand.call]


def _for_unused(clues: Clues) -> str | None:
    origin = clues.origin
    if clues.op == "cumprod" and clues.backward and clues.overflow is not None:
        return "cumprod" if clues.dropped_by or clues.reading and clues.reading.gradient == 0 else None
    if clues.op in ("mul", "div") and clues.backward and origin and origin.source == "constant":
        return "mask-last" if origin.number == -math.inf else None
    if clues.dropped_by in ops.BRANCHES and clues.op in ops.POINTWISE:
        return None if clues.dropped_by.startswith("safe.") else "branch"
    if clues.dropped_by and clues.op == "log" and clues.reading and clues.reading.operands == (0, 0):
        return "log-normalized" if clues.before[:1] == ("div",) else "log-unused"
    return None


def _for_operation(fault: Fault, clues: Clues) -> str | None:
    op, reading, call = clues.op, clues.reading, fault.call
    operands = reading.operands if reading else ()
    exponent = call.recipe[1][1] if op == "pow" and call.recipe and len(call.recipe[1]) > 1 else None
    is_root = op == "sqrt" or isinstance(exponent, float) and 0 < exponent < 1
    if (
        clues.origin is not None
        or not all(map(cmath.isfinite, operands))
        and not is_root
        and op not in ("acos", "asin")
    ):
        return None
    if is_root and clues.backward:
        squares = clues.before[:1] in (("mse_loss",), ("dot",)) or (
            clues.before[:1] in (("sum",), ("mean",)) and clues.before[1:2] in (("square",), ("pow",))
        )
        return "norm" if squares else "root-unused" if clues.dropped_by else "root"
    if op in ("acos", "asin") and (clues.backward or operands and abs(operands[0]) < 1.01):
        return "arc"
    if (op in (*_LOGS, "sqrt", "pow") and not clues.backward) and operands and isinstance(operands[0], float):
        return "domain" if -0.02 < operands[0] < 0 else None
    if op == "div" and operands == (0, 0) and not clues.backward:
        divisor = call.operands[-1]
        if divisor.call is None or divisor.call.name not in ("sum", "count_nonzero"):
            return None
        if clues.lost is not None:
            return "exp-ratio" if clues.lost.call.name == "exp" == clues.before[0] else None
        # Clamping a divisor that is being learned would leave a finite, wrong gradient.
        return None if divisor.requires_grad else "empty-mean"
    if op in ("cross_entropy", "nll_loss") and not clues.backward and call.recipe and len(call.operands) == 2:
        labels, ignored = call.operands[1].tensor(), call.recipe[2].get("ignore_index", -100)
        return "all-ignored" if labels is not None and bool((labels == ignored).all()) else None
    if op in ("std", "var") and not clues.backward and call.operands and call.results:
        return "one-sample" if math.prod(call.operands[0].shape) == math.prod(call.results[0].shape) > 0 else None
    if op == "ctc_loss" and fault.birth.number == math.inf:
        return "ctc"
    if op == "logdet" and fault.birth.number == -math.inf:
        return "singular"
    return None
