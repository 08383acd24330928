"""Reads the Python stack to find which of the user's lines made a call, and inside what."""

import bisect
import dis
import functools
import inspect
import linecache
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal

import torch
from torch import nn

from nanlab.tracing.graph import Site

Role = Literal["user", "library", "module", "composite", "safe", "function", "compiled"]

# A call into one of these is one step to its user, however many operations it runs.
_COMPOSITE = ("torch.distributions", "torch.optim", "torch.nn.utils", "torch.nn.init", "torch.amp.grad_scaler")
_LIBRARIES = ("torch.", "nanlab.tracing.", "contextlib.", "functools.", "copy.")
COMPILED = "torch.compile"


@dataclass(eq=False, slots=True)
class Place:
    """One call, as the user made it."""

    op: str
    code: CodeType
    offset: int
    line: int
    module: nn.Module | None
    composite: bool = False  # its operations are the library's business
    assigns: bool = True  # its result is what the user's expression gives
    seen: bool = True  # if not, the line is a guess
    inf_read: int = 0  # for a composite, the births of every inf that it has read

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for every run of the same expression."""
        return self.op, self.code.co_filename, self.line, _instructions(self.code, self.offset)[0].positions

    def variable(self, position: int) -> str | None:
        """The variable that receives the call's result, or the result at this position if they are unpacked."""
        if not self.assigns:
            return None
        current, *following = _instructions(self.code, self.offset)
        following = [i for i in following[current.opname == "PRECALL" :] if i.opname != "EXTENDED_ARG"]
        if following and following[0].opname == "UNPACK_SEQUENCE":
            if self.composite:  # which of its many tensors came out in which position is not known
                return None
            following = following[1:]
        else:
            position = 0
        names: list[str] = []
        for instruction in following:
            if not re.match("STORE_(FAST|NAME|DEREF|GLOBAL)", instruction.opname):
                break
            stored = instruction.argval  # Python 3.13 packs two instructions into one
            names += [stored] if isinstance(stored, str) else stored[: instruction.opname.count("STORE")]
        return names[position] if position < len(names) and names[position] != "_" else None

    def guess(self, op: str, variable: str | None) -> "Place":
        """Where an unseen call was made, given that this one reads its result from a variable."""
        line, offset = self.line, self.offset
        for instruction in _disassembled(self.code)[1]:
            stores = instruction.opname.startswith("STORE_") and instruction.offset < self.offset
            stored = instruction.argval[0] if isinstance(instruction.argval, tuple) and stores else instruction.argval
            if stores and stored == variable and instruction.positions and instruction.positions.lineno:
                line, offset = instruction.positions.lineno, instruction.offset
        return Place(op, self.code, offset, line, self.module, assigns=False, seen=False)

    def site(self, module: str | None, name: str | None = None) -> Site:
        file = self.code.co_filename
        source = linecache.getline(file, self.line).strip()
        return Site(self.op, file, self.line, source, module, name, self.code.co_name)


@functools.lru_cache(maxsize=64)
def _disassembled(code: CodeType) -> tuple[list[int], list[dis.Instruction]]:
    instructions = list(dis.get_instructions(code))
    return [instruction.offset for instruction in instructions], instructions


def _instructions(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instruction that was running at this offset, and the next few."""
    offsets, instructions = _disassembled(code)
    start = max(bisect.bisect_right(offsets, offset) - 1, 0)
    return instructions[start : start + 10]


def location(site: Site) -> str:
    """'model.py, line 3', or just 'line 3' for a notebook cell, whose file name changes with every run."""
    in_cell = site.file.startswith("<") or re.search(r"(ipykernel|xpython)_\d+", site.file)
    return f"line {site.line}" if in_cell else f"{Path(site.file).name}, line {site.line}"


def _role(frame: FrameType) -> Role:
    module, code = f"{frame.f_globals.get('__name__')}.", frame.f_code
    if module.startswith("nanlab.safe."):
        return "safe"
    if module == "torch.nn.modules.module." and code.co_name == "_call_impl":
        return "module"
    if module.startswith(_COMPOSITE) and "<" not in code.co_qualname and code.co_name not in ("__get__", "forward"):
        return "composite"
    if module == "torch._dynamo.eval_frame." and code.co_name == "compile_wrapper":
        return "compiled"
    generated = re.search(r"^<eval_with_key|codegen\(", code.co_filename)  # by torch.fx or torch.compile
    return "library" if generated or module.startswith(_LIBRARIES) else "user"


def _function_of(code: CodeType) -> str | None:
    """The autograd.Function whose forward this is. Its `apply` has no frame, where torch writes that in C."""
    if code.co_name != "forward" or code.co_varnames[:1] == ("self",):
        return None
    classes = torch.autograd.Function.__subclasses__()
    for function in classes:
        if getattr(inspect.unwrap(function.forward), "__code__", None) is code:
            return function_name(function)
        classes += function.__subclasses__()
    return None


def _composite_name(frame: FrameType, role: Role) -> str:
    name, variables = frame.f_code.co_name, frame.f_locals
    if "self" in variables:
        owner = type(variables["self"]).__name__
        name = owner if name == "__init__" else f"{owner}.{name}"
    return f"safe.{name}" if role == "safe" else name


class Locator:
    """Finds places below `root`, the frame that calls the traced function."""

    def __init__(self, root: FrameType) -> None:
        self._root: FrameType | None = root
        self._roles: dict[int, tuple[Role, str | None, CodeType]] = {}  # by id, as a code object is slow to hash
        self._open: dict[tuple[Role, FrameType], Place] = {}  # the composite calls that were running at the last look
        self._last: tuple[FrameType | None, Place | None] = None, None
        self.outer_modules: dict[int, nn.Module] = {}
        self.user_frame: FrameType | None = None
        self.met_compiled = False
        self._top_frame: FrameType | None = None  # the traced function's own

    def at_return(self) -> Place:
        """The place at which the traced function has just returned."""
        if self._top_frame is None:
            places = self.locate("return")
            assert places is not None
            return places[0]
        frame = self.user_frame = self._top_frame
        return Place("return", frame.f_code, frame.f_lasti, frame.f_lineno or frame.f_code.co_firstlineno, None)

    def release_frames(self) -> None:
        """A frame that has finished keeps all its tensors alive."""
        self._open, self._last, self.user_frame, self._top_frame = {}, (None, None), None, None

    def close(self) -> None:
        self._root = None
        self.release_frames()

    def locate(self, op: str) -> tuple[Place, Place, Place | None] | None:
        """The place to blame, the place to draw, and that of the autograd.Function being applied, if any.

        None where no user code is on this thread's stack.
        """
        stack = self._stack()
        roles = [role for role, _ in stack]
        if "user" not in roles:
            return None
        user = roles.index("user")
        self.user_frame = stack[user][1]
        self._top_frame = stack[len(roles) - 1 - roles[::-1].index("user")][1]
        self.met_compiled |= "compiled" in roles
        if "module" in roles:
            outer = stack[len(roles) - 1 - roles[::-1].index("module")][1].f_locals["self"]
            self.outer_modules[id(outer)] = outer
        previous, self._open = self._open, {}

        def enclosing(depth: int) -> Place:
            role, frame = key = stack[depth]
            if key not in previous:
                name = self._roles[id(frame.f_code)][1] if role == "function" else None
                previous[key] = self._place(name or _composite_name(frame, role), stack, depth, True)
            return self._open.setdefault(key, previous[key])

        special = [depth for depth, role in enumerate(roles) if role in ("composite", "safe", "function")]
        special = [depth for depth in special if "user" in roles[depth:]]
        inner = [depth for depth in special if depth < user]
        place = enclosing(inner[-1]) if inner else self._place(op, stack, 0, False)
        wrappers = [depth for depth in special if roles[depth] != "composite"]
        applied = [depth for depth in wrappers if roles[depth] == "function"]
        function = (place if applied[-1] < user else enclosing(applied[-1])) if applied else None

        # One call of a library layer runs several operations, and only the last one's result is assigned.
        entry, (last_entry, last_place) = stack[user - 1][1] if user else None, self._last
        if entry is last_entry and entry is not None and last_place is not None and last_place is not place:
            last_place.assigns = False
        self._last = entry, place
        return place, enclosing(wrappers[-1]) if wrappers else place, function

    def _stack(self) -> list[tuple[Role, FrameType]]:
        stack, inside, seen_user = [], True, False
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and (inside or not seen_user):
            known = self._roles.get(id(frame.f_code))
            if known is None:
                known = self._roles[id(frame.f_code)] = _role(frame), _function_of(frame.f_code), frame.f_code
            stack.append((known[0], frame))
            if known[1] is not None and not is_checkpoint(known[1]):
                stack.append(("function", frame))
            seen_user = seen_user or known[0] == "user"
            inside = inside and frame is not self._root
            frame = frame.f_back
        return stack

    def _place(self, op: str, stack: list[tuple[Role, FrameType]], depth: int, composite: bool) -> Place:
        caller = next(frame for role, frame in stack[depth:] if role == "user")
        module = next((frame.f_locals["self"] for role, frame in stack[depth:] if role == "module"), None)
        line = caller.f_lineno or caller.f_code.co_firstlineno
        return Place(op, caller.f_code, caller.f_lasti, line, module, composite)


def function_name(function: type) -> str:
    return COMPILED if function.__name__ == "CompiledFunction" else function.__name__


def is_checkpoint(function: str) -> bool:
    """A checkpoint runs the user's code again in backward, so the blame belongs inside it."""
    return "checkpoint" in function.lower()
