"""Percentiles, tables and progress lines for the demo and the benchmark."""

import math
import sys
from collections.abc import Iterable, Sequence


def percentile(values: Iterable[float], rank: float) -> float:
    """By nearest rank, so the p99 of fewer than a hundred values is the worst."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * rank / 100) - 1, 0)]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def progress(message: str, passing: bool = False) -> None:
    """On a terminal, the next line replaces a `passing` one."""
    if sys.stderr.isatty():
        print(f"\r\033[K{message}", end="" if passing else "\n", file=sys.stderr, flush=True)
    else:
        print(message, file=sys.stderr, flush=True)
