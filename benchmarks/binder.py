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


def alone(path: Path, *options: str) -> tuple[float, float, float]:
    """Return the seconds, the peak of the kernel and its template, and the peak with the server.

    The server is new, so the notebook pays for importing torch, in time and in memory.
    """
    with (
        jupyterlab(path.parent, *options) as (learner, server),
        sampling(lambda: (megabytes(server.children(recursive=True)), megabytes([server])), 0.05) as samples,
    ):
        start = time.perf_counter()
        notebook = learner.open(path.name)
        notebook.run_all()
        seconds = time.perf_counter() - start
        play(notebook)
    return seconds, max(kernel for kernel, _ in samples), max(map(sum, samples))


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
    parser.add_argument("--unforked", action="store_true", help="turn nanlab-kernels off, for comparison")
    options = parser.parse_args()
    if not (notebooks := sorted(options.folder.resolve().glob("*.ipynb"))):
        parser.error(f"there are no notebooks in {options.folder}")
    server_options = ["--ServerApp.jpserver_extensions=nanlab_kernels=False"] if options.unforked else []

    print(f"| Notebook | Seconds (under {SECONDS}) | Peak MB (under {NOTEBOOK_MB}) | With the server, MB | Target |")
    print("|---|--:|--:|--:|---|")
    met = []
    for path in notebooks:
        seconds, peak, with_server = alone(path, *server_options)
        met.append(seconds < SECONDS and peak < NOTEBOOK_MB)
        print(f"| {path.stem} | {seconds:.1f} | {peak:.0f} | {with_server:.0f} | {verdict(met[-1])} |", flush=True)
    peak = all_in_turn(notebooks, *server_options)
    met.append(peak < COURSE_MB)
    print(f"| All {len(notebooks)} in turn (under {COURSE_MB} MB) | | | {peak:.0f} | {verdict(met[-1])} |")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
