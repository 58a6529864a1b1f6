"""Running `longrein` as a user does."""

import io
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import structlog

from longrein.cli.main import main
from longrein.config import plugins
from longrein.telemetry.logs import warn_once

REPOSITORY = Path(__file__).parents[2]
LONGREIN = str(Path(sys.executable).with_name("longrein"))


def longrein(*arguments, code=0, **options):
    command = [sys.executable, "-m", "longrein", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def longrein_here(*arguments, code=0):
    """Run `longrein` in this process, which saves its imports. It takes the main thread, and no event loop may run."""
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    stdout = io.StringIO()
    stderr = io.StringIO()
    plugins.load_file.cache_clear()  # A new process would remember neither a user's files nor its warnings.
    warn_once.cache_clear()
    with (
        mock.patch.object(sys, "argv", ["longrein", *map(str, arguments)]),
        mock.patch.object(sys, "excepthook"),
        mock.patch.dict(os.environ),
        _log_settings_kept(),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    done = subprocess.CompletedProcess(arguments, ending.value.code, stdout.getvalue(), stderr.getvalue())
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
    return done


@contextmanager
def _log_settings_kept():
    settings = structlog.get_config() if structlog.is_configured() else None
    try:
        yield
    finally:
        structlog.reset_defaults()
        if settings:
            structlog.configure(**settings)


class Background:
    def __init__(self, command, log, env):
        self.log, self.mark = log, secrets.token_hex(8)
        with log.open("w") as output:
            environment = {**os.environ, **env, "STARTED_BY_TEST": self.mark}
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=output, env=environment, start_new_session=True
            )

    def wait_for(self, pattern, seconds=300):
        deadline = time.monotonic() + seconds
        while not (match := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return match

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(120)

    def descendants(self):
        """Found by their environment too, since a process that outlives its parent gets another."""
        found = set()
        with suppress(psutil.Error):
            found.update(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == self.mark:
                    found.add(process)
        return found


@contextmanager
def in_background(*arguments, log, env=None, program=LONGREIN):
    running = Background([program, *arguments], log, env or {})
    try:
        yield running
    finally:
        if running.process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                running.press_ctrl_c()
        for process in running.descendants():
            with suppress(psutil.Error):
                process.kill()
        running.process.kill()
        running.process.wait()


def survivors(processes, seconds=5):
    def alive(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def assert_page_has(page, marker, lines, request):
    """A generated part of the docs, which runs from the marker to the next heading or the end."""
    head, _, rest = page.read_text().partition(marker)
    _, heading, tail = rest.partition("\n## ")
    text = head + marker + "\n" + "\n".join(lines) + "\n" + heading + tail
    if request.config.getoption("write_docs"):
        page.write_text(text)
    assert page.read_text() == text


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]
