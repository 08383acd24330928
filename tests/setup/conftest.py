import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook


@pytest.fixture
def write_notebook(tmp_path):
    """Writes a notebook whose cells are the given sources, or the given cells."""

    def write(*sources, name="01_example.ipynb"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        cells = [new_code_cell(source) if isinstance(source, str) else source for source in sources]
        nbformat.write(new_notebook(cells=cells), path)
        return path

    return write
