"""The function mode through which the tracer sees one thread's torch calls."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nanlab.tracing import internals, ops
from nanlab.tracing.record import Call

if TYPE_CHECKING:
    from nanlab.tracing.backward import Backward


class Watcher(TorchFunctionMode):
    """Sends this thread's torch calls to be watched. `inside` is the call whose Python backward is running."""

    def __init__(self, backward: "Backward", inside: Call | None = None) -> None:
        self.backward, self.inside, self.paused = backward, inside, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # This method must not become part of a compiled graph.
        if torch.compiler.is_dynamo_compiling() or self.paused or internals.inside_transform():
            return func(*args, **kwargs)
        name = ops.raw_name(func)
        if name is None:
            if func in (Tensor.item, Tensor.__float__):
                self.backward.recorder.note_extracted(args[0])
            elif unannounced := internals.unannounced_backward():
                self.paused = True
                self.backward.join_theirs(*unannounced, self.inside, lambda: setattr(self, "paused", False))
            return func(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return self.backward.run_theirs(func, args, kwargs, self.inside)
        return self.backward.recorder.observe(name, func, args, kwargs, self.inside)
