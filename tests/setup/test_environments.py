"""The files that each describe an environment must describe the same one."""

import json
import tomllib
from pathlib import Path

import yaml

from nanlab.commands.lab import FIRST_NOTEBOOK
from run import OLDEST_PYTHON, TESTED_TORCH
from scripts.check_versions import PYTHON_FOR_TORCH

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOCAL, BINDER, HUB = (yaml.safe_load((ROOT / at / "environment.yml").read_text()) for at in (".", "binder", "deploy"))


def test_binder_has_the_packages_of_the_conda_environment():
    assert LOCAL["dependencies"] == [*BINDER["dependencies"], {"pip": ["--editable ."]}]
    assert LOCAL["channels"] == BINDER["channels"] == HUB["channels"] == ["conda-forge", "nodefaults"]


def test_conda_has_the_tested_torch_and_the_lab_extra():
    # conda-forge's "matplotlib" would bring Qt.
    lab = {each.replace("matplotlib", "matplotlib-base") for each in PROJECT["optional-dependencies"]["lab"]}
    assert lab | {f"pytorch-cpu={TESTED_TORCH}"} <= set(BINDER["dependencies"])


def test_the_version_matrix_spans_the_declared_range():
    oldest, *_, newest = PYTHON_FOR_TORCH
    major, minor, _ = newest.split(".")
    assert PROJECT["dependencies"] == [f"torch>={oldest},<{major}.{int(minor) + 1}"]
    assert TESTED_TORCH in PYTHON_FOR_TORCH


def test_run_py_asks_for_the_declared_python():
    assert PROJECT["requires-python"] == ">={}.{}".format(*OLDEST_PYTHON)


def test_binder_opens_the_first_notebook():
    layout = json.loads((ROOT / "binder/workspace.json").read_text())["data"]["layout-restorer:data"]
    assert layout["main"]["current"] == f"notebook:notebooks/{FIRST_NOTEBOOK}"
