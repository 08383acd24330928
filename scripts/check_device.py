"""Run the package's tests and every lesson's code on one device, from a checkout, with or without Jupyter."""

import argparse
import os
import subprocess
import sys
from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("torch", "pytest", "hypothesis", "matplotlib", "mpmath")
JUPYTER = ("IPython", "ipykernel", "ipywidgets", "comm", "nbformat", "nbclient")


def run_tests(options: list[str]) -> bool:
    import pytest

    def skip_if_jupyter_is_missing(report: "pytest.CollectReport | pytest.TestReport") -> None:
        for name in JUPYTER:
            if report.failed and f"ModuleNotFoundError: No module named '{name}'" in report.longreprtext:
                report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {name}")

    class WithoutJupyter:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
            skip_if_jupyter_is_missing(report := (yield))
            return report

        @pytest.hookimpl(wrapper=True)
        def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
            skip_if_jupyter_is_missing(report := (yield))
            return report

    # Those two folders test Jupyter and the installers, on no device.
    arguments = ["--quiet", "tests", "--ignore=tests/browser", "--ignore=tests/setup", *options]
    return pytest.main(arguments, plugins=[WithoutJupyter()]) == 0


def run_lesson(path: Path, device: str) -> bool:
    print(f"Running {path.name}", flush=True)
    command = [sys.executable, str(ROOT / "scripts/run_lesson.py"), str(path)]
    env = os.environ | {"NANLAB_DEVICE": device, "MPLBACKEND": "agg"}
    lesson = subprocess.run(command, cwd=path.parent, env=env, capture_output=True, text=True)
    if lesson.returncode:
        print(lesson.stderr)
    return lesson.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.", allow_abbrev=False)
    parser.add_argument("device", help="cuda, cuda:1 or cpu")
    options, pytest_options = parser.parse_known_args()
    if missing := [name for name in NEEDED if not find_spec(name)]:
        parser.error(f"this Python lacks {', '.join(missing)}. Run: python -m pip install {' '.join(missing)}")

    # The checkout need not be installed.
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    import torch

    from nanlab.device import choose_device

    try:
        device = choose_device(options.device)
    except ValueError as error:
        parser.error(str(error))

    results = {"tests": run_tests(pytest_options)}
    results |= {path.stem: run_lesson(path, str(device)) for path in sorted((ROOT / "notebooks").glob("*.ipynb"))}
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"\n| torch {torch.__version__} on {hardware} | Result |\n|---|---|")
    for name, passed in results.items():
        print(f"| {name} | {'passed' if passed else 'FAILED'} |")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
