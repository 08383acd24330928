"""Hold the course to Binder's limits. Run it with the Python that scripts/replay_binder.sh built, on Linux."""

import argparse
import os
import random
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from classroom_client import Learner, Notebook, free_port, local_session, megabytes, private_jupyter, sampling, serving

COURSE = Path(__file__).resolve().parents[1] / "notebooks"
SECONDS, NOTEBOOK_MB, COURSE_MB = 30, 450, 2000
MOVES = 10


@contextmanager
def jupyterlab(folder: Path, *options: str) -> Iterator[tuple[Learner, psutil.Process]]:
    """Start JupyterLab on one core, which its kernels inherit."""
    port, token = free_port(), secrets.token_hex()
    core = str(max(os.sched_getaffinity(0)))
    command = ["taskset", "--cpu-list", core, sys.executable, "-m", "jupyterlab", str(folder), *options]
    command += ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    url, http = f"http://127.0.0.1:{port}/", local_session()
    http.headers["Authorization"] = f"token {token}"
    with tempfile.TemporaryDirectory() as scratch:
        env = private_jupyter(Path(scratch)) | {"JUPYTER_TOKEN": token}
        with serving(command, f"{url}api", Path(scratch, "log"), env=env, cwd=scratch) as server:
            yield Learner(url, http), server


def play(notebook: Notebook) -> None:
    chance = random.Random(0)
    for _ in range(MOVES if notebook.sliders else 0):
        notebook.move_a_slider(chance)


def each_alone(notebooks: list[Path]) -> bool:
    """A fresh server for each, so that every notebook pays for importing torch, in time and in memory."""
    print(f"| Notebook | Seconds (under {SECONDS}) | Peak MB (under {NOTEBOOK_MB}) | With the server, MB | Target |")
    print("|---|--:|--:|--:|---|")
    passed = True
    for path in notebooks:
        with (
            jupyterlab(path.parent) as (learner, server),
            sampling(lambda: (megabytes(server.children(recursive=True)), megabytes([server])), 0.1) as samples,
        ):
            start = time.perf_counter()
            notebook = learner.open(path.name)
            notebook.run_all()
            seconds = time.perf_counter() - start
            play(notebook)
        peak = max(kernel for kernel, _ in samples)
        met = seconds < SECONDS and peak < NOTEBOOK_MB
        passed &= met
        print(
            f"| {path.stem} | {seconds:.1f} | {peak:.0f} | {max(map(sum, samples)):.0f} | {verdict(met)} |", flush=True
        )
    return passed


def all_in_turn(notebooks: list[Path], *options: str) -> float:
    """Return the peak of the server and its kernels, with every tab left open and every kernel left alive."""
    with (
        jupyterlab(notebooks[0].parent, *options) as (learner, server),
        sampling(lambda: megabytes([server, *server.children(recursive=True)]), 0.25) as samples,
    ):
        tabs = []
        for path in notebooks:
            tabs.append(tab := learner.open(path.name))
            tab.run_all()
            play(tab)
            tab.run(f"my_work = {tab.path!r}")
        for tab in tabs:
            if tab.run("print(my_work)").strip() != tab.path:
                raise RuntimeError(f"{tab.path} lost its variables")
    return max(samples)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=COURSE, help="the notebooks to run (default: the course)")
    parser.add_argument("--compare", action="store_true", help="also run all in turn without nanlab-kernels")
    options = parser.parse_args()
    if not (notebooks := sorted(options.folder.resolve().glob("*.ipynb"))):
        parser.error(f"there are no notebooks in {options.folder}")

    passed = each_alone(notebooks)
    peak = all_in_turn(notebooks)
    print(f"\n| All {len(notebooks)} in turn, with the server | Peak MB (under {COURSE_MB}) | Target |\n|---|--:|---|")
    print(f"| As configured | {peak:.0f} | {verdict(peak < COURSE_MB)} |", flush=True)
    if options.compare:
        plain = all_in_turn(notebooks, "--ServerApp.jpserver_extensions=nanlab_kernels=False")
        print(f"| Without nanlab-kernels | {plain:.0f} | none |")
    return int(not (passed and peak < COURSE_MB))


if __name__ == "__main__":
    sys.exit(main())
