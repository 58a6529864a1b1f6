"""`longrein harness check`: one episode of a harness against a scripted model, and what it did."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, chdir
from dataclasses import dataclass
from pathlib import Path

from longrein.engines.clients.base import engine_session
from longrein.engines.router import Router
from longrein.harnesses.base import Harness
from longrein.models.files import ModelFiles
from longrein.orchestrator.gateway_server import one_policy, running_gateway
from longrein.orchestrator.local_rollout import local_runner
from longrein.orchestrator.manifest import RunManifest
from longrein.orchestrator.partial_configs import HarnessConfig
from longrein.orchestrator.preparation import prepare_harness
from longrein.orchestrator.run import Run
from longrein.rollout.config import RolloutConfig
from longrein.runtime.http import listen, serving, url_of
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.temporary import temporary_folder
from longrein.tasks.task import Attempt, Score, Task
from longrein.testing import scripted_model
from longrein.testing.scripted_engine import ScriptedEngine
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord

_LIMITS = RolloutConfig(max_turns=30, timeout=300, retries=0)


@dataclass(frozen=True)
class HarnessCheckResult:
    model: ChatModel
    episode: EpisodeRecord
    tree: TokenTree
    routes: dict[str, int]
    """How often it called each."""


class _WroteTheFile:
    async def score(self, attempt: Attempt) -> Score:
        if attempt.sandbox is None:  # It ran here, in the scratch folder.
            return Score(float(Path(scripted_model.FILE).exists()))
        written = await attempt.sandbox.run(["cat", scripted_model.FILE], timeout=60)
        return Score(float(written.stdout.strip() == "hello"))


async def check_harness(config: HarnessConfig, replies: Sequence[str]) -> HarnessCheckResult:
    with temporary_folder() as scratch, ExitStack() as stack:
        if not isinstance(config.harness, Harness):  # A function writes where it runs.
            stack.enter_context(chdir(scratch))
        files = ModelFiles(scripted_model.write_model(Path(scratch, "model")))
        model = ChatModel.load(files)
        script = scripted_model.ScriptedModel(model, replies or scripted_model.script_for(config.harness.kind))
        return await rehearse(
            config, files, model, ScriptedEngine(script, model.vocabulary.decode), Path(scratch, "run")
        )


async def rehearse(
    config: HarnessConfig, files: ModelFiles, model: ChatModel, engine: ScriptedEngine, run_dir: Path
) -> HarnessCheckResult:
    run, task = RunFolder(run_dir), Task("check", scripted_model.PROMPT, _WroteTheFile())
    async with AsyncExitStack() as stack:
        sandboxes = await prepare_harness(config.harness, config.sandbox, [task])
        engine_port, port = (stack.enter_context(listen("127.0.0.1", 0)) for _ in range(2))
        await stack.enter_async_context(serving(engine.create_app(), engine_port))
        router = await Router.attach(
            await stack.enter_async_context(engine_session()), "", sglang=[url_of(engine_port)]
        )
        manifest = RunManifest.for_server("eval", "scripted", files, model, config.history)
        await stack.enter_async_context(Run.open(run, manifest))
        gateway = await stack.enter_async_context(running_gateway(run, one_policy(run, model, router), port))
        runner = await stack.enter_async_context(local_runner(config.harness, sandboxes, _LIMITS, gateway, run))
        await runner.run(task, temperature=1.0, group="check")
        [episode] = await gateway.episodes.writer.read(lambda stored: list(stored.episodes()))
        return HarnessCheckResult(
            model, episode, await gateway.episodes.tree(episode.id), gateway.metrics.requests_by_route()
        )
