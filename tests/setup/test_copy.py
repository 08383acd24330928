import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from nanlab.cli import main
from nanlab.commands import copy

NAMES = ["00_start_here.ipynb", "01_next.ipynb"]


@pytest.fixture(autouse=True)
def original(write_notebook, monkeypatch, tmp_path):
    cell = new_code_cell("print(1)", execution_count=1, outputs=[new_output("stream", text="1\n")])
    for name in NAMES:
        write_notebook(new_markdown_cell("−∞"), cell, name=f"original/{name}")
    monkeypatch.setattr(copy, "COURSE", tmp_path / "original")
    return copy.COURSE


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new folder" / "course"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_writes_every_notebook_and_nothing_else(original, folder):
    assert main(["copy", str(folder)]) == 0
    assert contents(folder) == contents(original)


@pytest.mark.parametrize("options", [[], ["--clean"]])
@pytest.mark.parametrize("work", [b'{"cells": []}', b"not even JSON", b""])
def test_a_changed_notebook_is_kept_and_a_missing_one_restored(folder, capsys, options, work):
    main(["copy", str(folder)])
    (folder / NAMES[0]).write_bytes(work)
    (folder / NAMES[1]).unlink()
    assert main(["copy", str(folder), *options]) == 0
    assert (folder / NAMES[0]).read_bytes() == work
    assert (folder / NAMES[1]).exists()
    assert f"Kept your version of {NAMES[0]}." in capsys.readouterr().out


def test_clean_drops_the_outputs_and_a_later_copy_does_not_bring_them_back(folder, capsys):
    for options in ([], ["--clean"], []):
        main(["copy", str(folder), *options])
    notebook = nbformat.read(folder / NAMES[0], as_version=4)
    nbformat.validate(notebook)
    text, code = notebook.cells
    assert (text.source, code.source, code.outputs, code.execution_count) == ("−∞", "print(1)", [], None)
    assert "Kept" not in capsys.readouterr().out


def test_clean_refuses_the_original(original, capsys):
    before = contents(original)
    assert main(["copy", "--clean", str(original)]) == 1
    assert "would erase its outputs" in capsys.readouterr().err
    assert contents(original) == before


def test_a_file_in_place_of_the_folder_is_named(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["copy", str(tmp_path / "notes")]) == 1
    assert "notes is a file" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_mistyped_option_writes_nothing(folder, capsys):
    with pytest.raises(SystemExit):
        main(["copy", str(folder), "--clear"])
    assert "--clear" in capsys.readouterr().err
    assert not folder.exists()
