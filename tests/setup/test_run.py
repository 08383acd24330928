"""run.py on a real virtual environment, with pip's downloads replaced by a record of what was asked for."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TORCH, LAB, TEST = "torch==2.13.0", "--editable .[lab]", "--editable .[test]"


def set_up(folder, extra="lab", fail_on=None):
    """Run the set-up of the run.py in `folder`, and return its requests to pip."""
    requests = []

    def install(_, *request):
        requests.append(" ".join(request))
        if requests[-1] == fail_on:
            raise KeyboardInterrupt

    script = runpy.run_path(str(folder / "run.py"))["set_up"]
    script.__globals__["install"] = install
    script(extra)
    return requests


def clone(folder):
    for name in ("run.py", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = clone(tmp_path_factory.mktemp("a path with spaces"))
    return folder, set_up(folder)


@pytest.fixture
def moved(first_run, tmp_path):
    return Path(shutil.copytree(first_run[0], tmp_path / "moved here", symlinks=True))


@pytest.fixture
def installed(moved):
    set_up(moved)
    return moved


def test_torch_is_installed_first_and_alone_and_only_once(first_run):
    folder, requests = first_run
    assert requests == [TORCH, LAB]
    assert set_up(folder) == []


def test_a_moved_folder_is_installed_again(moved):
    assert set_up(moved) == [TORCH, LAB]


def test_the_test_tools_are_added_when_needed_and_then_serve_the_lab_too(installed):
    assert set_up(installed, "test") == [TORCH, TEST]
    assert set_up(installed, "lab") == []


def test_changed_requirements_are_installed(installed):
    with (installed / "pyproject.toml").open("a") as file:
        file.write("# changed\n")
    assert set_up(installed) == [TORCH, LAB]


def test_an_interrupted_install_is_repaired_and_other_packages_are_kept(installed):
    with pytest.raises(KeyboardInterrupt):
        set_up(installed, "test", fail_on=TEST)
    (pip,) = installed.glob(".venv/**/site-packages/pip-*.dist-info")
    half = pip.with_name("half-1.0.dist-info")
    half.mkdir()
    (half / "METADATA").write_text("Name: half\nVersion: 1.0\n")
    mine = shutil.copytree(pip, pip.with_name("mine-1.0.dist-info"))
    assert set_up(installed) == [TORCH, LAB]
    assert (half.exists(), mine.exists()) == (False, True)


@pytest.mark.skipif(sys.platform == "win32", reason="a Windows environment has no links")
def test_an_environment_whose_python_is_gone_is_mended(installed):
    python = installed / ".venv/bin/python"
    python.unlink()
    python.symlink_to(installed / "uninstalled")
    assert set_up(installed) == [TORCH, LAB]
    assert python.exists()


def test_an_old_python_is_told_what_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 9, 0))
    with pytest.raises(SystemExit, match="needs Python 3.11 or newer"):
        set_up(clone(tmp_path))
    assert not (tmp_path / ".venv").exists()


def test_a_python_that_cannot_make_environments_is_told_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "venv.py").write_text("raise SystemExit('ensurepip is not available')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(SystemExit, match="apt install python3-venv"):
        set_up(clone(tmp_path))


def test_an_unknown_command_is_named_and_installs_nothing(tmp_path):
    with pytest.raises(SystemExit, match="no command 'lba'"):
        runpy.run_path(str(clone(tmp_path) / "run.py"))["main"]("lba")
    assert not (tmp_path / ".venv").exists()
