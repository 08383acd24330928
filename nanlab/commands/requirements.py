"""The versions that nanlab's metadata asks for. Without `packaging`, which a plain install does not have."""

import operator
import re
import sys
from dataclasses import dataclass
from importlib.metadata import requires

COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Requirement:
    name: str
    bounds: str

    def __str__(self) -> str:
        return f"{self.name}{self.bounds}"

    def allows(self, version: str) -> bool:
        bounds = re.findall(r"([<>]=?)([\d.]+)", self.bounds)
        return all(COMPARISONS[sign](release(version), release(bound)) for sign, bound in bounds)


def release(version: str) -> tuple[int, ...]:
    """Return the three leading numbers: (2, 13, 0) for "2.13", "2.13.0+cpu" and "2.13.0a0"."""
    numbers = re.findall(r"\d+", re.split(r"[^\d.]", version)[0])
    return tuple(map(int, [*numbers, "0", "0", "0"][:3]))


def requirements(extra: str = "") -> list[Requirement]:
    """Return what `extra` adds, or without one, what every install needs."""
    found = []
    for line in requires("nanlab") or []:
        request, _, marker = line.partition(";")
        if marker.partition("extra ==")[2].strip(" '\"") == extra:
            name = re.split(r"[^\w.-]", request)[0]
            found.append(Requirement(name, request.removeprefix(name).strip()))
    return found


def install_command(*wanted: object) -> str:
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return " ".join([python, "-m pip install", *(f'"{requirement}"' for requirement in wanted)])
