"""What is noted while a function runs: its calls, its tensors, and the births of inf and NaN."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from nanlab.tracing import internals
from nanlab.tracing.arithmetic import Evidence
from nanlab.tracing.elements import Index, Kind
from nanlab.tracing.places import Place


@dataclass(eq=False, slots=True)
class Call:
    name: str
    place: Place  # where it is blamed
    group: Place  # the node that it is drawn in
    operands: list["Value"]
    recipe: tuple[Callable[..., Any], list[Any], dict[str, Any]] | None = None  # with Values in place of tensors
    function: Place | None = None  # the autograd.Function whose forward made this call
    results: list["Value"] = field(default_factory=list)
    births: int = 0  # of every inf and NaN in its operands and results
    sent: dict["Value", int] = field(default_factory=dict)  # the births in the gradients that its backward gave
    aside: bool = False  # made during a backward pass
    meeting: tuple[Evidence | None, Place] | None = None  # where its Python backward multiplied by a saved inf or NaN


class Value:
    """A tensor at one moment. It keeps the elements alive only once `hold` is called."""

    __slots__ = (
        *("births", "call", "dtype", "gradient", "gradient_births", "held", "key", "layout", "name", "overwritten"),
        *("parents", "reader", "requires_grad", "serial", "shape", "source", "storage", "wants_gradient"),
    )

    def __init__(self, tensor: Tensor, serial: int, call: Call | None) -> None:
        self.serial, self.call = serial, call
        self.parents: list[Value] = call.operands if call else []
        self.source = weakref.ref(tensor)
        self.shape = () if tensor.is_nested else tuple(tensor.shape)
        self.dtype, self.requires_grad = tensor.dtype, tensor.requires_grad
        self.name: str | None = None
        self.reader: Place | None = None  # where data was first read
        self.births = self.gradient_births = 0
        self.held: Tensor | None = None
        self.gradient: Tensor | None = None
        self.wants_gradient = self.overwritten = False
        self.key, self.storage, self.layout = 0, None, None
        if internals.has_memory(tensor):
            # Autograd saves tensors under other identities, so the storage outlives the Python object.
            storage = tensor.untyped_storage()
            self.key, self.storage = internals.storage_key(tensor), weakref.ref(storage)
            self.layout = tensor.storage_offset(), tensor.stride(), tensor.is_conj() or tensor.is_neg()

    def tensor(self) -> Tensor | None:
        """The elements as they were, if they still exist."""
        if self.held is not None or self.overwritten or self.storage is None or self.layout is None:
            return self.held
        storage, (offset, stride, lazy) = self.storage(), self.layout
        if storage is None or lazy or (storage.nbytes() == 0 and 0 not in self.shape):
            return None
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, offset, self.shape, stride)

    def role(self) -> str:
        """What to call it in a list of operands."""
        return self.variable() or self.name or ("parameter" if isinstance(self.source(), torch.nn.Parameter) else "")

    def variable(self) -> str | None:
        """The variable that the user assigned it to."""
        if self.call is None or self not in self.call.results:
            return None
        return self.call.group.variable(self.call.results.index(self))

    def hold(self, depth: int = 0) -> None:
        """Keep the elements and the gradient, and those of the ancestors down to this depth."""
        self.held, self.wants_gradient = self.tensor(), True
        for parent in self.parents[:3] if depth else ():
            parent.hold(depth - 1)


@dataclass(eq=False, slots=True)
class Birth:
    """Some elements that were finite before a call, or that came in already bad."""

    bit: int
    kind: Kind
    phase: Literal["forward", "backward"]
    source: Literal["computed", "constant", "data", "uninitialised", "accumulated", "stale"]
    call: Call  # for data, the first call that read it
    value: Value | None  # the result that holds it, or whose gradient the guilty backward received
    shape: tuple[int, ...]
    position: int  # of the first bad element
    number: float  # that element
    origins: int = 0  # the births that supplied an inf or NaN operand
    evidence: Evidence | None = None
    inner: Place | None = None  # the line inside a hand-written backward
    carrier: Call | None = None  # for data, the first call whose result it spoiled
    carried_to: Index = ()  # and the element of that result
    repeat: bool = False  # a checkpoint made it a second time
    order: int = 1  # 2 in the backward of a backward


def members(births: int) -> Iterator[int]:
    """The numbers of the births in a set, in the order they happened."""
    return (n for n, digit in enumerate(reversed(bin(births))) if digit == "1")
