"""What a check concludes, and how that is printed."""

from collections import Counter
from typing import Literal

from drainer.core.objects import Model
from drainer.core.track import count


class Finding(Model):
    check: str
    level: Literal["ok", "warning", "failure", "skipped"]
    message: str
    fix: str = ""  # may have several lines


class Diagnosis(Model):
    healthy: bool
    findings: list[Finding]


def ok(check: str, message: str) -> Finding:
    return Finding(check=check, level="ok", message=message)


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding(check=check, level="warning", message=message, fix=fix)


def failure(check: str, message: str, fix: str) -> Finding:
    return Finding(check=check, level="failure", message=message, fix=fix)


def skipped(check: str, message: str, fix: str = "") -> Finding:
    return Finding(check=check, level="skipped", message=f"not checked: {message}", fix=fix)


_TAGS = {"ok": "ok", "warning": "WARN", "failure": "FAIL", "skipped": "skip"}


def render(findings: list[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        lines.append(f"{_TAGS[finding.level]:<6}{finding.check:<17}{finding.message}")
        for number, line in enumerate(finding.fix.splitlines()):
            lines.append(f"{'':<6}{'     ' if number else 'fix: '}{line}")
    levels = Counter(finding.level for finding in findings)
    summary = f"{count(levels['failure'], 'failure')}, {count(levels['warning'], 'warning')}"
    return [*lines, "", summary + (f", {levels['skipped']} not checked." if levels["skipped"] else ".")]
