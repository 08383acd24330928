"""The `nanlab` command."""

import argparse
import sys
from pathlib import Path

from nanlab.commands.copy import copy_course
from nanlab.commands.doctor import doctor
from nanlab.commands.lab import open_lab


def main(arguments: list[str] | None = None) -> int:
    parser = build_parser()
    options, unknown = parser.parse_known_args(arguments)
    if unknown and options.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        if options.command == "doctor":
            return doctor()
        if options.command == "copy":
            print(copy_course(options.folder.expanduser(), clean=options.clean))
        else:
            address = [f"--{name}={value}" for name in ("ip", "port") if (value := getattr(options, name)) is not None]
            open_lab(options.folder.expanduser(), [*address, *unknown])
    except (OSError, ValueError, ModuleNotFoundError) as error:
        print(f"nanlab {options.command}: {error}", file=sys.stderr)
        return 1
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nanlab", description="A course on NaN gradients in PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)

    copy = commands.add_parser("copy", help="write the course into a folder, keeping any notebook that was changed")
    copy.add_argument("folder", type=Path, metavar="DIR")
    copy.add_argument("--clean", action="store_true", help="drop the saved outputs, so that learners predict first")

    lab = commands.add_parser(
        "lab",
        help="copy the course and open it in JupyterLab",
        epilog="Other options go to JupyterLab, such as --no-browser. Write those with a value as --name=value.",
        allow_abbrev=False,
    )
    lab.add_argument(
        "folder", type=Path, metavar="DIR", nargs="?", default="nanlab-course", help="default: %(default)s"
    )
    # Declared, or the 9000 of "--port 9000" would be taken for DIR.
    lab.add_argument("--port", type=int, help="the port to listen on")
    lab.add_argument("--ip", help="the address to listen on")

    commands.add_parser("doctor", help="check this installation, and say what to do about each problem")
    return parser
