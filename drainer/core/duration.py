"""Durations as people type them in annotations and chart values."""

import re

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER}) *(ms|s|m|h) *")
_LONGEST = 64


def parse_duration(text: str) -> float:
    """Seconds, to the millisecond, in `45s`, `1m30s`, `500ms` or `30`. Raises ValueError."""
    typed = text.strip().lower()
    if len(typed) > _LONGEST:
        raise ValueError("is too long to be a duration")
    if re.fullmatch(_NUMBER, typed):
        typed += "s"
    if not typed or _PART.sub("", typed):
        raise ValueError("is negative" if re.match(r"-[0-9.]", typed) else "is not a duration")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(typed))
    if 0 < seconds < 0.001:
        raise ValueError("is less than 1ms")
    return round(seconds, 3)


def format_duration(seconds: float) -> str:
    """The short form, which `parse_duration` reads back."""
    hours, rest = divmod(round(max(seconds, 0) * 1000), 3_600_000)
    minutes, millis = divmod(rest, 60_000)
    parts = ((hours, "h"), (minutes, "m"), (millis / 1000, "s"))
    return "".join(f"{value:.12g}{unit}" for value, unit in parts if value) or "0s"
