"""One call of a torch function, which can be run again on other values without a side effect."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from nanlab.tracing import ops
from nanlab.tracing.state import RandomState


def tensors_in(items: Iterable[Any]) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(item)
    return found


def substitute(items: Iterable[Any], slot: type, supply: Iterator[Any]) -> list[Any]:
    """The items with each instance of `slot`, at any depth, replaced by the next of the supply."""
    filled = []
    for item in items:
        if isinstance(item, slot):
            item = next(supply)
        elif isinstance(item, list | tuple) and not isinstance(item, torch.Size):
            inner = substitute(item, slot, supply)
            item = inner if isinstance(item, list) else tuple(inner)
        filled.append(item)
    return filled


class Invocation:
    """Build it before the call, so that an operand which the call overwrites is copied in time."""

    __slots__ = ("args", "before", "func", "kwargs", "name", "operands", "random", "targets")

    def __init__(self, raw_name: str, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        self.name, in_place = ops.parse(raw_name)
        self.func, self.args, self.kwargs = func, args, kwargs
        self.operands = self.before = tensors_in((*args, *kwargs.values()))
        self.targets: list[Tensor] = []
        if kwargs.get("out") is not None:
            self.targets = tensors_in([kwargs["out"]])
        elif in_place or kwargs.get("inplace"):
            self.targets = tensors_in(args[:1]) or self.operands[:1]
        if self.targets:
            written = set(map(id, self.targets))
            self.before = [t.detach().clone() if id(t) in written else t for t in self.operands]
        elif self.name in ops.KEEP_STATISTICS:
            self.before = [t.detach().clone() if t.dim() == 1 else t for t in self.operands]
        self.random = RandomState(t.device for t in self.operands) if ops.may_be_random(self.name) else None

    @property
    def is_pointwise(self) -> bool:
        return self.name in ops.POINTWISE and not self.is_foreach and "out" not in self.kwargs

    @property
    def is_foreach(self) -> bool:
        return bool(self.args) and isinstance(self.args[0], list | tuple)

    def results(self, returned: Any) -> list[Tensor]:
        return self.targets or tensors_in((returned,))

    def prepare(self, operands: list[Tensor]) -> Callable[[], list[Tensor]]:
        """The same call on these operands, ready to run."""
        copy_all = self.targets or "norm" in self.name  # batch norm's many kernels all write its statistics
        operands = [t.detach().clone() if copy_all else t.detach() for t in operands]
        supply = iter(operands)
        args = substitute(self.args, Tensor, supply)
        values = [v.clone_state() if isinstance(v, torch.Generator) else v for v in self.kwargs.values()]
        kwargs = dict(zip(self.kwargs, substitute(values, Tensor, supply), strict=True))
        copies = dict(zip(map(id, reversed(self.operands)), reversed(operands), strict=True))

        def run() -> list[Tensor]:
            with self._same_random_numbers():
                returned = self.func(*args, **kwargs)
            return [copies[id(t)] for t in self.targets] or tensors_in((returned,))

        return run

    @contextlib.contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        if self.random is None:
            yield
            return
        now = RandomState(t.device for t in self.operands)
        self.random.restore()
        try:
            yield
        finally:
            now.restore()
