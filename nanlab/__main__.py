"""`python -m nanlab`, for when the `nanlab` command is not on PATH."""

import sys

from nanlab.cli import main

if __name__ == "__main__":
    sys.exit(main())
