"""Everything that can be checked before the long work of `train` and `eval`, and then the rollout it allows."""

import asyncio
import socket
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from longrein.core.episodes import Outcome
from longrein.core.errors import LongreinError
from longrein.core.models import ModelFiles
from longrein.core.plugins import find
from longrein.core.run_folder import RunFolder
from longrein.core.serving import listen
from longrein.engines.client import EngineClient, engine_session
from longrein.engines.hosted import require_litellm
from longrein.engines.kinds import HostedEngine
from longrein.gateway.calls import Gateway
from longrein.gateway.client import GatewayClient
from longrein.harnesses.harness import AnyHarness, Harness
from longrein.rollout.agents import Agent, FunctionAgent, SandboxedAgent
from longrein.rollout.config import RolloutConfig
from longrein.rollout.episodes import EpisodeRunner
from longrein.runs import understudy
from longrein.runs.config import RunConfig
from longrein.runs.parts import offer_to_sandboxes, start_gateway, trainable
from longrein.sandboxes.base import Sandboxes
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.staging import specs_of
from longrein.tasks.task import Task
from longrein.tasks.verifiers import needs_sandbox
from longrein.tokenizer_alignment.chat_model import ChatModel


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    files: ModelFiles
    model: ChatModel
    sandboxes: Sandboxes | None
    listener: socket.socket
    harness: AnyHarness | None

    @classmethod
    async def check(
        cls, stack: AsyncExitStack, config: RunConfig, tasks: list[Task], *, weights: bool, training: bool = False
    ) -> Self:
        """The quick checks come first, and downloads last."""
        listener = stack.enter_context(listen(config.gateway.host, config.gateway.port))
        config.engine.check()
        if isinstance(config.engine, HostedEngine):
            require_litellm(config.model)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="longrein-")))
            name, weights = str(understudy.write_model(scratch / "model")), False  # No token of it is ever stored.
        else:
            name = config.model
        model = ChatModel.load(ModelFiles.find(name, weights=False), config.chat_template)
        harness = _harness_for(config, tasks)
        sandboxes = await prepare_harness(harness, config.sandbox, tasks) if harness else None
        files = (
            await asyncio.to_thread(trainable, name, config.trainer)
            if training
            else ModelFiles.find(name, weights=weights)
        )
        return cls(config, files, model, sandboxes, listener, harness)

    @property
    def hosted(self) -> tuple[str, int] | None:
        """The model and its context window, if someone else runs it."""
        engine = self.config.engine
        return (self.config.model, engine.context_window) if isinstance(engine, HostedEngine) else None

    async def start_rollout(
        self, stack: AsyncExitStack, run: RunFolder, engine: EngineClient | None
    ) -> tuple[EpisodeRunner | None, Gateway]:
        config, engines = self.config, [engine] if engine else []
        gateway = await start_gateway(stack, run, self.model, engines, self.listener, hosted=self.hosted)
        if not config.online:  # There, the agents are someone else's, and are still running.
            for abandoned in [*gateway.episodes.live, *gateway.episodes.closed]:
                await gateway.episodes.finish(abandoned, Outcome(fault="The run was stopped."))
        if self.harness is None:
            return None, gateway
        return await start_runner(stack, self.harness, self.sandboxes, config.rollout, gateway, run), gateway


def _harness_for(config: RunConfig, tasks: list[Task]) -> AnyHarness | None:
    environments = sum(task.env is not None for task in tasks)
    if environments and (environments < len(tasks) or isinstance(config.harness, Harness)):
        raise LongreinError("Text environments are played by the built-in agent. Leave out [harness], and other tasks.")
    if config.harness is None and environments:
        return AnyHarness.model_validate({"kind": "env"})
    if tasks and (config.harness is None or (config.harness.kind == "env" and not environments)):
        raise LongreinError("These tasks need a [harness] table. `longrein harness list` names the kinds.")
    return config.harness


async def prepare_harness(harness: AnyHarness, sandboxes: Sandboxes, tasks: list[Task]) -> Sandboxes | None:
    """Checks that the harness can run the tasks, and gives the sandboxes to use if it needs any."""
    if harness.side_model:
        require_litellm(harness.side_model)
    if not isinstance(harness, Harness):
        for task in tasks:
            if task.sandbox != SandboxSpec() or needs_sandbox(task.verifier):
                raise LongreinError(
                    f"The task {task.id!r} has an image or a verifier command, and a harness that is a function has "
                    "no sandbox for them. Use a verifier function, or have the harness return the reward."
                )
        return None
    if unscored := next((task for task in tasks if task.verifier is None), None):
        raise LongreinError(f'The task {unscored.id!r} needs a "verifier", such as a shell command that exits with 0.')
    sandboxes = await sandboxes.prepare(specs_of(tasks))
    async with sandboxes.open(tasks[0].sandbox):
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
        return task.prompt, task.sandbox.image, tuple(sorted(task.files.items()))

    trained = {content(task): task for task in training}
    if same := [(task, trained[content(task)]) for task in held_out if content(task) in trained]:
        raise LongreinError(
            f"{len(same)} of the evaluation tasks are training tasks too: {same[0][0].id!r} has the prompt and "
            f"files of {same[0][1].id!r}. Remove them, or set eval.allow_overlap = true."
        )
