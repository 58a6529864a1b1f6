"""Everything that can be checked before the long work of `train` and `eval`, and then the rollout it allows."""

import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Self

from longrein.core.episodes import Outcome
from longrein.core.errors import LongreinError
from longrein.core.models import ModelFiles
from longrein.core.run_folder import RunFolder
from longrein.core.serving import listen, url_of
from longrein.engines.client import EngineClient, engine_session
from longrein.gateway.calls import Gateway
from longrein.gateway.client import GatewayClient
from longrein.rollout.episodes import EpisodeRunner
from longrein.runs.config import RunConfig
from longrein.runs.parts import offer_to_sandboxes, start_gateway
from longrein.sandboxes.base import Sandboxes
from longrein.tasks.task import Task
from longrein.tokenizer_alignment.chat_model import ChatModel


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    files: ModelFiles
    model: ChatModel
    sandboxes: Sandboxes
    listener: socket.socket

    @classmethod
    async def check(cls, stack: AsyncExitStack, config: RunConfig, tasks: list[Task], *, weights: bool) -> Self:
        """The quick checks come first, and downloads last."""
        listener = stack.enter_context(listen("127.0.0.1", config.gateway.port))
        config.engine.check()
        model = ChatModel.load(ModelFiles.find(config.model, weights=False), config.chat_template)
        sandboxes = await config.sandbox.prepare({task.image for task in tasks})
        async with sandboxes.open(image=tasks[0].image):
            pass
        if bundle := config.harness.bundle():
            await bundle.build()
        return cls(config, ModelFiles.find(config.model, weights=weights), model, sandboxes, listener)

    async def start_rollout(
        self, stack: AsyncExitStack, run: RunFolder, engine: EngineClient
    ) -> tuple[EpisodeRunner, Gateway]:
        gateway = await start_gateway(stack, run, self.model, [engine], self.listener)
        for abandoned in list(gateway.episodes.live):
            await gateway.episodes.finish(abandoned, Outcome(fault="The run was stopped."))
        sockets = await offer_to_sandboxes(stack, gateway)
        session = await stack.enter_async_context(engine_session())
        client = GatewayClient(session, url_of(self.listener), run.admin_key())
        runner = EpisodeRunner(self.config.rollout, self.config.harness, self.sandboxes, client, sockets, gateway.name)
        return runner, gateway


def refuse_overlap(training: list[Task], held_out: list[Task]) -> None:
    def content(task: Task) -> object:
        return task.prompt, task.image, tuple(sorted(task.files.items()))

    trained = {content(task): task for task in training}
    if same := [(task, trained[content(task)]) for task in held_out if content(task) in trained]:
        raise LongreinError(
            f"{len(same)} of the evaluation tasks are training tasks too: {same[0][0].id!r} has the prompt and "
            f"files of {same[0][1].id!r}. Remove them, or set eval.allow_overlap = true."
        )
