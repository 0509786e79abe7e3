"""What the commands print. Text from the cluster can hold anything, so none reaches a terminal raw."""

import sys
from collections.abc import Iterable, Sequence

from pydantic import BaseModel


class CommandError(Exception):
    """One line for the user."""


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def some(names: Iterable[str], most: int = 5) -> str:
    found = sorted(set(names))
    return ", ".join(found[:most]) + (f" and {len(found) - most} more" if len(found) > most else "")


def show(lines: Iterable[str]) -> None:
    print("".join(f"{printable(line)}\n" for line in lines), end="", flush=True)


def show_json(document: BaseModel) -> None:
    print(document.model_dump_json(by_alias=True, indent=2), flush=True)


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr, flush=True)
