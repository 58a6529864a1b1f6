"""A client's save is finished when the server is stopped."""

import asyncio
from contextlib import suppress

import psutil
import pytest
import tinker

from tests.support.commands import REPOSITORY
from tests.support.gateway import until
from tests.support.tinker_server import tinker_server

MODEL = REPOSITORY / "tests/stored/format-2/model"


def send_to_all(processes, order):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            order(process)


@pytest.mark.slow
def test_sigterm_finishes_the_save_that_is_under_way(tmp_path):
    with tinker_server(MODEL, tmp_path / "run", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        service = tinker.ServiceClient()
        client = service.create_lora_training_client(server.model, 4).result()
        state = client.save_state("first").result().path

        children = psutil.Process(server.process.process.pid).children()
        saves = server.folder(state).parent
        send_to_all(children, psutil.Process.suspend)
        saving = client.save_state("last")
        asyncio.run(until((saves / ".last.partial").exists, 60))
        server.process.process.terminate()
        server.process.wait_for("Finishing the checkpoint")
        send_to_all(children, psutil.Process.resume)
        assert server.process.process.wait(120) == 143
        assert server.folder(saving.result(30).path) == saves / "last"
        assert sorted(path.name for path in saves.iterdir()) == ["first", "last"]
