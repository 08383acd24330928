"""Show the package's own code in a lesson."""

import inspect
from dataclasses import dataclass
from html import escape
from typing import Any


@dataclass(frozen=True, repr=False)
class Source:
    """A module's code, which a notebook shows folded and highlighted."""

    module: str
    code: str

    def __repr__(self) -> str:
        return self.code

    def _repr_markdown_(self) -> str:
        summary = f"Read the source of {escape(self.module)}"
        return f"<details><summary>{summary}</summary>\n\n````python\n{self.code}````\n\n</details>"


def source(function: Any) -> Source:
    """Return the source of the file that defines `function`: in `nanlab.safe`, a file is one topic."""
    module = inspect.getmodule(inspect.unwrap(function)) or function
    return Source(module.__name__, inspect.getsource(module))
