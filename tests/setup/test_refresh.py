import subprocess
import sys

import nbformat
import pytest

from scripts.refresh_notebooks import ROOT, WIDGET_VIEW, RefreshError, refresh, select

PRINTS = "import os\nprint(os.environ['NANLAB_DEVICE'], flush=True)\nprint(os.environ['OMP_NUM_THREADS'], 0.5)"
PICTURE = """import secrets
display({"text/html": f'<img alt="a NaN" src="data:image/png;base64,{secrets.token_hex()}/tmp/">'}, raw=True)"""


def nbval(path):
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "conftest", "--nbval", str(path)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


def test_a_second_refresh_changes_nothing(write_notebook):
    path = write_notebook(PRINTS, "import ipywidgets\nipywidgets.IntSlider()")
    refresh(path)
    saved = path.read_bytes()
    printed, widget = nbformat.read(path, as_version=4).cells
    assert [output.text for output in printed.outputs] == ["cpu\n1 0.5\n"]
    assert WIDGET_VIEW not in widget.outputs[0].data
    refresh(path)
    assert path.read_bytes() == saved


def test_nbval_ignores_a_picture_s_bytes_but_not_its_alt_text_or_a_number(write_notebook):
    path = write_notebook(PRINTS, PICTURE)
    refresh(path)
    assert " 2 passed" in nbval(path)
    notebook = nbformat.read(path, as_version=4)
    printed, picture = (cell.outputs[0] for cell in notebook.cells)
    printed.text = printed.text.replace("0.5", "0.6")
    picture.data["text/html"] = picture.data["text/html"].replace("a NaN", "an inf")
    nbformat.write(notebook, path)
    assert " 2 failed" in nbval(path)


@pytest.mark.parametrize(
    ("source", "cause"),
    [("1 / 0", "ZeroDivisionError"), ("import ipykernel\nprint(ipykernel.__file__)", "cell 2 prints a path")],
)
def test_a_failure_leaves_the_file_untouched(write_notebook, source, cause):
    path = write_notebook("print(1)", source)
    before = path.read_bytes()
    with pytest.raises(RefreshError, match=cause):
        refresh(path)
    assert path.read_bytes() == before


def test_an_edit_during_the_run_is_kept(write_notebook):
    path = write_notebook("from pathlib import Path\nPath('01_example.ipynb').write_text('edited')")
    with pytest.raises(RefreshError, match="edited while it ran"):
        refresh(path)
    assert path.read_text() == "edited"


def test_an_unknown_name_is_refused():
    with pytest.raises(SystemExit, match="No notebook matches 'lesson nine'"):
        select(["lesson nine"])


def test_a_folded_output_starts_with_a_line_that_spoils_nothing_and_is_still_compared(write_notebook):
    path = write_notebook("print('the answer')", PICTURE)
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.metadata["jupyter"] = {"outputs_hidden": True}
    nbformat.write(notebook, path)
    refresh(path)
    printed, picture = (cell.outputs[0] for cell in nbformat.read(path, as_version=4).cells)
    assert printed.text.startswith("(Predict first") and picture.data["text/html"].startswith("(Predict first")
    assert " 2 passed" in nbval(path)
    path.write_text(path.read_text().replace("the answer\\n", "another\\n"))
    assert " 1 failed" in nbval(path)
