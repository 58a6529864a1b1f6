"""A checkpoint that was begun is finished, whatever stops the run."""

import asyncio
import logging
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import pytest
import structlog

from longrein.orchestrator.callbacks import Callback
from longrein.telemetry.logs import configure_logs
from tests.support.commands import in_background, survivors
from tests.support.gateway import user
from tests.support.tiny_run import write_config


class Interrupter(Callback):
    """Sends a signal just as the checkpoint of step 2 begins."""

    how: str

    def on_step(self, training):
        children = psutil.Process().children(recursive=True)
        if training.step == 2 and self.how == "as Slurm does":
            for process in (psutil.Process(), *children):
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        elif training.step == 2:
            for process in children if self.how == "with a frozen trainer" else ():
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            os.killpg(0, signal.SIGINT)


def interrupted(command, folder, model, how):
    config = write_config(folder, model)
    if command == "sft":
        (folder / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
        config.write_text(f'run_dir = "{folder}/run"\nmodel = "{model}"\nsteps = 6\ndata.source = "chats.jsonl"')
    (folder / "tmp").mkdir()
    settings = [f'callbacks=[{{kind="{__file__}:Interrupter", how="{how}"}}]', "trainer.checkpoint_every=2"]
    env = {"TMPDIR": str(folder / "tmp"), "PYTHONPATH": str(Path(__file__).parents[2])}
    return in_background(command, config, *settings, log=folder / "log", env=env)


@pytest.mark.parametrize(
    ("command", "how", "code"),
    [
        ("sft", "as a terminal does", 130),
        pytest.param("train", "as a terminal does", 130, marks=pytest.mark.slow),
        pytest.param("train", "as Slurm does", 143, marks=pytest.mark.slow),
    ],
)
def test_a_signal_lets_the_checkpoint_finish(tiny_model, tmp_path, command, how, code):
    with interrupted(command, tmp_path, tiny_model, how) as training:
        assert training.process.wait(600) == code, training.log.read_text()
        assert not survivors(training.descendants())
    printed = training.log.read_text()
    assert "Finishing the checkpoint" in printed and "resumes from step 2" in printed
    assert "Traceback" not in printed and "ASGI" not in printed
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["000002"]
    assert not list((tmp_path / "tmp").glob("longrein*"))


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(tiny_model, tmp_path):
    with interrupted("sft", tmp_path, tiny_model, "with a frozen trainer") as training:
        training.wait_for("Finishing the checkpoint")
        time.sleep(1)
        assert training.process.poll() is None
        assert training.press_ctrl_c() == 130 and not survivors(training.descendants())
    assert "resumes from step 0" in training.log.read_text() and not list(tmp_path.glob("run/checkpoints/0*"))


async def test_a_call_that_the_end_of_its_episode_cuts_short_logs_nothing(rig, monkeypatch, caplog):
    monkeypatch.setattr("longrein.gateway.http_response.KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(logging.getLogger("uvicorn.error"), "filters", [])
    monkeypatch.setattr(structlog, "configure", lambda **_: None)
    configure_logs()
    episode, rig.engine.before_token = await rig.open(), lambda _: asyncio.Future()
    url = f"{rig.url}/e/{episode['api_key']}/v1/chat/completions"
    body = {"messages": [user("Go.")]}
    async with rig.session.post(url, json=body) as reply:
        await rig.gateway.episodes.close(episode["id"])
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
    assert "ASGI" not in caplog.text
