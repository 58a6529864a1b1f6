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


@dataclass(frozen=True, kw_only=True)
class HarnessCheckResult:
    """The episode that a harness ran against the scripted model."""

    model: ChatModel
    episode: EpisodeRecord
    tree: TokenTree
    routes: dict[str, int]
    """How often the harness called each of the gateway's routes."""


class _FileVerifier:
    """A verifier that checks whether the scripted tool call wrote its file."""

    async def score(self, attempt: Attempt) -> Score:
        if attempt.sandbox is None:  # It ran here, in the scratch folder.
            return Score(float(Path(scripted_model.FILE).exists()))
        written = await attempt.sandbox.run(["cat", scripted_model.FILE], timeout=60)
        return Score(float(written.stdout.strip() == "hello"))


async def check_harness(config: HarnessConfig, replies: Sequence[str]) -> HarnessCheckResult:
    """Run one episode in a temporary folder. The model gives `replies`, or else a script that suits the harness."""
    with temporary_folder() as scratch, ExitStack() as stack:
        if not isinstance(config.harness, Harness):  # A function writes where it runs.
            stack.enter_context(chdir(scratch))
        files = ModelFiles(scripted_model.write_model(Path(scratch, "model")))
        model = ChatModel.load(files)
        script = scripted_model.ScriptedModel(model, replies or scripted_model.script_for(config.harness.kind))
        engine = ScriptedEngine(script, model.vocabulary.decode)
        return await run_scripted_episode(config, files, model, engine, Path(scratch, "run"))


async def run_scripted_episode(
    config: HarnessConfig, files: ModelFiles, model: ChatModel, engine: ScriptedEngine, run_dir: Path
) -> HarnessCheckResult:
    """Run one episode of a harness through a real gateway, with a scripted engine behind it."""
    run = RunFolder(run_dir)
    task = Task("check", scripted_model.PROMPT, _FileVerifier())
    async with AsyncExitStack() as stack:
        sandboxes = await prepare_harness(config.harness, config.sandbox, [task])
        engine_listener = stack.enter_context(listen("127.0.0.1", 0))
        gateway_listener = stack.enter_context(listen("127.0.0.1", 0))
        await stack.enter_async_context(serving(engine.create_app(), engine_listener))
        session = await stack.enter_async_context(engine_session())
        router = await Router.attach(session, "", sglang=[url_of(engine_listener)])
        manifest = RunManifest.for_server("eval", "scripted", files, model, config.history)
        await stack.enter_async_context(Run.open(run, manifest))
        gateway = await stack.enter_async_context(
            running_gateway(run, one_policy(run, model, router), gateway_listener)
        )
        runner = await stack.enter_async_context(local_runner(config.harness, sandboxes, _LIMITS, gateway, run))
        await runner.run(task, temperature=1.0, group="check")
        [episode] = await gateway.episodes.writer.read(lambda stored: list(stored.episodes()))
        tree = await gateway.episodes.tree(episode.id)
        return HarnessCheckResult(model=model, episode=episode, tree=tree, routes=gateway.metrics.requests_by_route())
