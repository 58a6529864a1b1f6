"""Everything that can be checked before the long work of `train` and `eval`, and then the rollout it allows."""

import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Self

from longrein.core.episodes import Outcome
from longrein.core.errors import LongreinError
from longrein.core.models import ModelFiles
from longrein.core.plugins import find
from longrein.core.run_folder import RunFolder
from longrein.core.serving import listen
from longrein.engines.client import EngineClient, engine_session
from longrein.engines.hosted import require_litellm
from longrein.gateway.calls import Gateway
from longrein.gateway.client import GatewayClient
from longrein.harnesses.harness import AnyHarness, Harness
from longrein.rollout.agents import Agent, FunctionAgent, SandboxedAgent
from longrein.rollout.config import RolloutConfig
from longrein.rollout.episodes import EpisodeRunner
from longrein.runs.config import RunConfig
from longrein.runs.parts import offer_to_sandboxes, start_gateway
from longrein.sandboxes.base import Sandboxes
from longrein.tasks.task import Task
from longrein.tasks.verifiers import CommandVerifier
from longrein.tokenizer_alignment.chat_model import ChatModel


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    files: ModelFiles
    model: ChatModel
    sandboxes: Sandboxes | None
    listener: socket.socket

    @classmethod
    async def check(cls, stack: AsyncExitStack, config: RunConfig, tasks: list[Task], *, weights: bool) -> Self:
        """The quick checks come first, and downloads last."""
        listener = stack.enter_context(listen(config.gateway.host, config.gateway.port))
        config.engine.check()
        model = ChatModel.load(ModelFiles.find(config.model, weights=False), config.chat_template)
        sandboxes = await prepare_harness(config.harness, config.sandbox, tasks) if config.harness else None
        return cls(config, ModelFiles.find(config.model, weights=weights), model, sandboxes, listener)

    async def start_rollout(
        self, stack: AsyncExitStack, run: RunFolder, engine: EngineClient
    ) -> tuple[EpisodeRunner | None, Gateway]:
        config, gateway = self.config, await start_gateway(stack, run, self.model, [engine], self.listener)
        for abandoned in [] if config.online else list(gateway.episodes.live):  # Others' agents are still there.
            await gateway.episodes.finish(abandoned, Outcome(fault="The run was stopped."))
        if config.harness is None:
            return None, gateway
        return await start_runner(stack, config.harness, self.sandboxes, config.rollout, gateway, run), gateway


async def prepare_harness(harness: AnyHarness, sandboxes: Sandboxes, tasks: list[Task]) -> Sandboxes | None:
    """Checks that the harness can run the tasks, and gives the sandboxes to use if it needs any."""
    if harness.side_model:
        require_litellm(harness.side_model)
    if not isinstance(harness, Harness):
        for task in tasks:
            if task.image or isinstance(task.verifier, CommandVerifier):
                raise LongreinError(
                    f"The task {task.id!r} has an image or a verifier command, and a harness that is a function has "
                    "no sandbox for them. Use a verifier function, or have the harness return the reward."
                )
        return None
    if unscored := next((task for task in tasks if task.verifier is None), None):
        raise LongreinError(f'The task {unscored.id!r} needs a "verifier", such as a shell command that exits with 0.')
    sandboxes = await sandboxes.prepare({task.image for task in tasks})
    async with sandboxes.open(image=tasks[0].image):
        pass
    if bundle := harness.bundle():
        await bundle.build()
    return sandboxes


async def start_runner(
    stack: AsyncExitStack,
    harness: AnyHarness,
    sandboxes: Sandboxes | None,
    config: RolloutConfig,
    gateway: Gateway,
    run: RunFolder,
) -> EpisodeRunner:
    agent: Agent
    if isinstance(harness, Harness) and sandboxes is not None:
        sockets = await offer_to_sandboxes(stack, gateway)
        agent = SandboxedAgent(harness, sandboxes, sockets, gateway.context_length, config.max_tokens)
    else:
        agent = FunctionAgent(find(harness.entry_points, harness.kind))
    session = await stack.enter_async_context(engine_session())
    return EpisodeRunner(config, harness, agent, GatewayClient(session, gateway.url, run.admin_key()))


def refuse_overlap(training: list[Task], held_out: list[Task]) -> None:
    def content(task: Task) -> object:
        return task.prompt, task.image, tuple(sorted(task.files.items()))

    trained = {content(task): task for task in training}
    if same := [(task, trained[content(task)]) for task in held_out if content(task) in trained]:
        raise LongreinError(
            f"{len(same)} of the evaluation tasks are training tasks too: {same[0][0].id!r} has the prompt and "
            f"files of {same[0][1].id!r}. Remove them, or set eval.allow_overlap = true."
        )
