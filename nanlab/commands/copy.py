"""`nanlab copy`: hand out the notebooks, and leave alone any that a learner has changed."""

import json
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the notebooks inside the package; in a checkout they lie beside it.
COURSE = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"


def copy_course(folder: Path, clean: bool = False) -> str:
    """Write the notebooks that `folder` lacks, and return a report. `clean` also clears the unchanged ones."""
    notebooks = sorted(COURSE.glob("[0-9][0-9]_*.ipynb"))
    if not notebooks:
        raise FileNotFoundError(f"There are no notebooks in {COURSE}. Install nanlab again.")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give the name of a folder, new or existing.")
    if clean and folder.resolve() == COURSE:
        raise ValueError(
            f"{folder} is the course's original, and --clean would erase its outputs. Give another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)

    written, kept = 0, []
    for notebook in notebooks:
        original = notebook.read_bytes()
        cleared = without_outputs(original)
        target = folder / notebook.name
        present = target.read_bytes() if target.exists() else None
        if present is None or (clean and present == original != cleared):
            write_whole(target, cleared if clean else original)
            written += 1
        elif present not in (original, cleared):
            kept.append(notebook.name)

    report = f"The course is in {folder.resolve()} ({written} of {len(notebooks)} notebooks written)."
    if kept:
        report += f"\nKept your version of {', '.join(kept)}. For a fresh copy, rename yours and run this again."
    return report


def without_outputs(notebook: bytes) -> bytes:
    content = json.loads(notebook)
    for cell in content["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    return f"{json.dumps(content, indent=1, ensure_ascii=False)}\n".encode()


def write_whole(target: Path, content: bytes) -> None:
    # Half a file, from a full disk, would pass for the learner's own version ever after.
    draft = target.with_name(f".{target.name}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
