"""Show the package's own code in a lesson."""

import inspect
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Source:
    """Python code that a notebook highlights."""

    code: str

    def __repr__(self) -> str:
        return self.code

    def _repr_markdown_(self) -> str:
        return f"````python\n{self.code}````"


def source(function: Any) -> Source:
    """Return the source of the file that defines `function`: in `nanlab.safe`, a file is one topic."""
    return Source(inspect.getsource(inspect.getmodule(inspect.unwrap(function)) or function))
