"""Task files, sandboxes and models cannot drive the terminal."""

import io
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from longrein.cli.display import showing
from longrein.runtime.terminal import printable
from longrein.telemetry.logs import log
from tests.support.commands import longrein_here

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b31m\rb\x08\u202e[blink]c[/nothing]"
SHOWN = r"a\u001b]0;title\u0007\u001b[2J\u009b31m\rb\b\u202e[blink]c[/nothing]"


def on_a_terminal(*arguments):
    """What a terminal gets, but for our own colours and live display."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "longrein", *map(str, arguments)]
    env = os.environ | {"TERM": "xterm"}
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=env),
        os.fdopen(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        received = b""
        with suppress(OSError):  # It has closed.
            while block := screen.read(65536):
                received += block
    return re.sub(r"\x1b\[(\?25[hl]|[\d;]*m|1A)|\r?\x1b\[2K|\r(?=\n)", "", received.decode())


def assert_harmless(text):
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", text), repr(text)


def test_only_what_can_drive_a_terminal_is_spelled_out():
    assert printable(HOSTILE) == SHOWN
    assert printable("tab\there\r\ncafé 日本語 👩‍💻 \\n \udc9b") == "tab\there\ncafé 日本語 👩‍💻 \\n \\udc9b"


def test_a_log_line_and_its_traceback_are_harmless_however_structlog_is_set_up():
    with capture_logs() as logs:
        try:
            raise ValueError(HOSTILE)
        except ValueError:
            log.exception(HOSTILE, task=HOSTILE)
    assert logs[0]["event"].count(SHOWN) == 2 and logs[0]["task"] == SHOWN


def test_a_bugs_traceback_and_a_librarys_log_line_are_harmless():
    program = f"""import logging, longrein.cli.main as cli
def app():
    logging.getLogger("library").error({HOSTILE!r})
    raise ValueError({HOSTILE!r})
cli.app = app
cli.main()"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert_harmless(printed := done.stderr.decode())
    assert done.returncode == 1 and printed.startswith(SHOWN) and f"ValueError: {SHOWN}" in printed


def test_the_live_display_shows_markup_and_escape_codes_as_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    screen = io.StringIO()
    screen.isatty = lambda: True
    with showing(screen) as handle:
        handle.state.phase = SimpleNamespace(value=HOSTILE)
        print(HOSTILE)  # As a verifier function might.
    assert screen.getvalue().count(SHOWN) >= 2 and "title\x07" not in screen.getvalue()


@pytest.fixture
def config(tmp_path):
    (tmp_path / "score.py").write_text(f"""from longrein import Score
def score(attempt):
    print({HOSTILE!r})
    return Score(1.0, metrics={{{HOSTILE!r}: 1.0}}, log={HOSTILE!r})
""")
    row = {"id": HOSTILE, "prompt": HOSTILE, "metadata": {HOSTILE: 1}, "verifier": {"function": "score.py:score"}}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    (tmp_path / "run.toml").write_text(f'run_dir = "{tmp_path}/run"\ntasks.source = "tasks.jsonl"')
    return tmp_path / "run.toml"


@pytest.mark.parametrize("command", ["show", pytest.param("check", marks=pytest.mark.slow)])
def test_a_task_file_cannot_drive_the_terminal(config, command):
    assert_harmless(text := on_a_terminal("tasks", command, config))
    assert SHOWN in text


def test_json_keeps_the_text_whole(config):
    printed = longrein_here("tasks", "show", config, "--json").stdout
    assert_harmless(printed)
    [task] = json.loads(printed)["tasks"]
    assert (task["id"], task["prompt"], task["metadata"]) == (HOSTILE, HOSTILE, {HOSTILE: 1})


@pytest.mark.slow
def test_a_sandboxs_output_cannot_drive_the_terminal():
    command = json.dumps(["printf", "%s", HOSTILE.replace("\r", "")])
    text = on_a_terminal("harness", "check", "command", f"harness.command={command}", "sandbox.kind=bubblewrap")
    assert_harmless(text)
    assert "The end of its stdout:\n  " + SHOWN.replace(r"\r", "") in text


@pytest.mark.slow
def test_a_metrics_name_cannot_drive_the_terminal(config, tiny_model):
    text = on_a_terminal("eval", config, f"model={tiny_model}", "rollout.max_tokens=4")
    assert_harmless(text.replace("\r", ""))  # The live display goes back to the start of its line.
    assert f"verifier/{SHOWN} 1" in text
