"""The two log formats."""

import contextvars
import json
import logging
import sys

import pytest

from drainer.core.pod import Pod
from drainer.settings import LogSettings
from drainer.telemetry import logs
from drainer.telemetry.traces import log_as, trace_id

POD = Pod("shop", "web-1", "uid-1")
log = logging.getLogger("drainer.test")


@pytest.fixture(autouse=True)
def restore_logging():
    root, own = logging.getLogger(), [logging.getLogger(name) for name in ("drainer", "webhooks")]
    handlers, levels = root.handlers[:], {logger: logger.level for logger in (root, *own)}
    root.handlers.clear()
    yield
    root.handlers[:] = handlers
    for logger, level in levels.items():
        logger.setLevel(level)


def log_in_a_drain(message):
    def task():
        log_as(POD)
        log.info("%s", message)

    contextvars.Context().run(task)


def test_without_a_terminal_each_line_is_json_and_only_a_drains_lines_name_its_trace(capsys):
    logs.configure(LogSettings())
    log_in_a_drain("two\nlines")
    log.info("leading")
    log.debug("hidden")
    inside, outside = map(json.loads, capsys.readouterr().err.splitlines())
    assert (inside["message"], inside["pod"], inside["trace_id"]) == ("two\nlines", str(POD), trace_id(POD))
    assert outside.keys() == {"time", "level", "logger", "message"}


def test_an_exception_stays_on_its_json_line(capsys):
    logs.configure(LogSettings())
    log.error("fault", exc_info=ValueError("odd"))
    (line,) = capsys.readouterr().err.splitlines()
    assert json.loads(line)["exception"] == "ValueError: odd"


def test_a_terminal_gets_text_with_no_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    logs.configure(LogSettings())
    log_in_a_drain("red\x1b[31m\n")
    assert capsys.readouterr().err[9:] == f"INFO    red\\x1b[31m\\n pod=shop/web-1 trace_id={trace_id(POD)}\n"
