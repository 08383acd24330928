"""Run a notebook's code in plain Python, drawing what it would show. Needs no part of Jupyter."""

import argparse
import ast
import json
import linecache
import sys
import types
from pathlib import Path
from typing import Any


def display(*values: Any) -> None:
    """Render each value as a notebook would, since drawing is where a tensor on another device goes wrong."""
    for value in values:
        repr(value)
        for method in ("_repr_mimebundle_", "_repr_html_", "_repr_markdown_"):
            if hasattr(type(value), method):
                getattr(value, method)()


def run_cell(source: str, name: str, namespace: dict[str, Any]) -> Any:
    """Run the code, and return the value of its last line if that is an expression."""
    # Reports and tracebacks quote the line that they blame.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    cell = ast.parse(source, name)
    last = cell.body.pop() if cell.body and isinstance(cell.body[-1], ast.Expr) else None
    exec(compile(cell, name, "exec"), namespace)
    return eval(compile(ast.Expression(last.value), name, "eval"), namespace) if isinstance(last, ast.Expr) else None


def run_notebook(path: Path) -> None:
    module = sys.modules["lesson"] = types.ModuleType("lesson")
    vars(module)["display"] = display
    for number, cell in enumerate(json.loads(path.read_bytes())["cells"], start=1):
        if cell["cell_type"] == "code":
            try:
                display(run_cell("".join(cell["source"]), f"{path.stem}-cell-{number}", vars(module)))
            except Exception:
                if "raises-exception" not in cell["metadata"].get("tags", []):
                    raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    run_notebook(parser.parse_args().notebook)
