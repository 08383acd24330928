"""Run the tests and the notebooks on each supported torch, in conda-forge environments that are kept in DIR."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
# The ends of pyproject.toml's range and the tested torch, each on another of the supported Pythons.
PYTHON_FOR_TORCH = {"2.9.1": "3.11", "2.13.0": "3.12", "2.14.1": "3.13"}


def build(prefix: Path, torch: str) -> None:
    if not (prefix / "conda-meta").is_dir():
        packages = [f"python={PYTHON_FOR_TORCH[torch]}", f"pytorch-cpu={torch}", "pip"]
        create = ["micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge", f"--prefix={prefix}"]
        subprocess.run([*create, *packages], check=True, stdout=sys.stderr)
    # Naming the torch stops pip from replacing it, should pyproject.toml's range ever exclude it.
    install = [f"{prefix}/bin/python", "-m", "pip", "install", "--quiet", "--editable", ".[test]", f"torch=={torch}.*"]
    subprocess.run(install, check=True, cwd=ROOT, stdout=sys.stderr)


def test(prefix: Path, pytest_options: list[str]) -> tuple[bool, str]:
    """Return whether the suite passed, and its counts as table cells."""
    report = prefix / "report.xml"
    report.unlink(missing_ok=True)
    # Notebooks are run without comparing their outputs, and the browser tests do not depend on torch.
    pytest = [f"{prefix}/bin/python", "-m", "pytest", "--quiet", "--nbval-lax", "--ignore=tests/browser"]
    env = os.environ | {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    run = subprocess.run([*pytest, f"--junit-xml={report}", *pytest_options], cwd=ROOT, env=env, stdout=sys.stderr)
    if not report.exists():
        return False, "- | - | -"
    counts = ElementTree.parse(report).getroot()[0].attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    return run.returncode == 0, f"{int(counts['tests']) - failed - skipped} | {failed} | {skipped}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.", allow_abbrev=False)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--torch", choices=PYTHON_FOR_TORCH, action="append", help="only this one (default: all)")
    options, pytest_options = parser.parse_known_args()
    if not shutil.which("micromamba"):
        parser.error("this needs micromamba on PATH")

    rows, all_passed = [], True
    for torch in options.torch or PYTHON_FOR_TORCH:
        prefix = options.folder.resolve() / f"torch-{torch}"
        try:
            build(prefix, torch)
        except subprocess.CalledProcessError:
            sys.exit(f"Could not build {prefix}; the reason is above. Delete that folder to start it afresh.")
        passed, counts = test(prefix, pytest_options)
        all_passed &= passed
        rows.append(f"| {torch} | {PYTHON_FOR_TORCH[torch]} | {counts} | {'passed' if passed else 'FAILED'} |")
    print("| torch | Python | Passed | Failed | Skipped | Result |", "|---|---|--:|--:|--:|---|", *rows, sep="\n")
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
