"""One browser and one viewer for all pages. Each run is made when a test first asks for it."""

import asyncio
import shutil
from pathlib import Path

import pytest
import pytest_asyncio

from tests.support.browser import chromium, page_in, viewer_of
from tests.support.commands import REPOSITORY, longrein, read_lines
from tests.support.gateway import gateway_rig
from tests.support.scored_run import write_config as write_scored_config
from tests.support.scored_run import write_rows
from tests.support.scripted_run import run_commands, runner_on, tasks_of
from tests.support.tiny_run import write_config
from tests.viewer.scenes import MARKUP, confer, finish, fix_a_bug, write_a_file

shared = pytest_asyncio.fixture(scope="session", loop_scope="session")


@shared
async def browser():
    async with chromium() as launched:
        yield launched


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    async with page_in(browser) as opened:
        yield opened


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """The folder that the viewer shows. It begins with two runs that the release 0ec2752 stored."""
    folder = tmp_path_factory.mktemp("runs")
    for name in ("run", "team"):
        shutil.copytree(REPOSITORY / "tests/stored/format-2" / name, folder / f"stored-{name}")
    return folder


@pytest.fixture(scope="session")
def url(runs):
    with viewer_of(runs, log=runs.parent / "viewer.log") as address:
        yield address


def exported(run: Path):
    output = run.parent.parent / f"{run.name}.jsonl"
    longrein("export", run, "--format", "jsonl", "--output", output)
    return read_lines(output)


@pytest.fixture(scope="session")
def config(tmp_path_factory, tiny_model):
    return write_config(tmp_path_factory.mktemp("config"), tiny_model)


@pytest.fixture(scope="session")
def trained(runs, config):
    """The episodes of the run "trained": six steps of the tiny model."""
    longrein("train", config, f"run_dir={runs / 'trained'}")
    return exported(runs / "trained")


@shared
async def agent(runs, qwen3):
    """The episodes of the run "agent", with tools, branches and markup."""
    async with gateway_rig(qwen3, runs / "agent") as rig:
        for task, reward in (("empty-cart", 0.0), ("empty-cart", 1.0), (MARKUP, 0.5)):
            await fix_a_bug(rig, reward, task, group=task)
        await finish(rig, await rig.open(task="empty-cart", group="empty-cart"), fault=MARKUP)
        await write_a_file(rig, "résumé.txt", "needle x", "notes-1", 0.9996)
        await write_a_file(rig, "ladder.txt", "rungs", "notes-2", 0.25)
        await write_a_file(rig, "ladder.md", "rails", "notes-2", 0.75)
    return exported(runs / "agent")


@shared
async def chores(runs, chatml):
    """The ids in the run "chores", by what happened. The quickstart's first task is played in a real sandbox."""
    copy = tasks_of(source=REPOSITORY / "examples/chores/train.jsonl")[0]
    (runs.parent / "silent.jsonl").write_text('{"prompt": "Make it.", "verifier": "test -f made"}')
    [silent] = tasks_of(source=runs.parent / "silent.jsonl")
    async with gateway_rig(chatml, runs / "chores") as rig, runner_on(rig, [copy, silent]) as runner:
        plays = {
            "moved": (copy, "mv garden.txt engine.txt"),
            "copied": (copy, "cp garden.txt engine.txt"),
            "silent": (silent, "true"),
        }
        return {name: (await run_commands(rig, runner, *played))[0].ref.episode for name, played in plays.items()}


@shared
async def host(tmp_path_factory, chatml):
    """A gateway that stands where a hosted model's provider would."""
    async with gateway_rig(chatml, tmp_path_factory.mktemp("host") / "run", any_key=True) as rig:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPENAI_BASE_URL", f"{rig.url}/v1")
            patch.setenv("OPENAI_API_KEY", "any")
            yield rig


@shared
async def team(runs, chatml, host):
    """The id of the one episode in the run "team", which has two policies of its own and a hosted one."""
    policies = {"writer": chatml, "critic": chatml, "guest": "openai/other"}
    async with gateway_rig(chatml, runs / "team", policies=policies) as rig:
        return await confer(rig)


@shared
async def hosted_evaluation(runs, tmp_path_factory, host):
    """The name of an evaluation of a hosted model on two held-out sets. The verifier fails on one hard task."""
    folder = tmp_path_factory.mktemp("evaluated")
    write_rows(folder / "easy.jsonl", [1, 1, 1, 0])
    write_rows(folder / "hard.jsonl", [1, 0, 0, None])
    sets = 'eval.sets.easy.tasks.source = "easy.jsonl"\neval.sets.hard.tasks.source = "hard.jsonl"'
    config = write_scored_config(folder, "openai/hosted", sets)
    arguments = ["eval", config, f"run_dir={runs / 'hosted'}", 'engine={kind="litellm"}']
    await asyncio.to_thread(longrein, *arguments, code=1)
    return "hosted/evals/001"
