"""What the training loop decides, in one process, with a scripted engine and a trainer that has no model."""

import asyncio
import json
from contextlib import asynccontextmanager

import openai
import pytest

import longrein
from longrein.config.loading import load_config
from longrein.orchestrator.commands.train import train
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.state import Phase
from longrein.orchestrator.status import await_effect, send_command, status_of
from longrein.runtime.run_folder import RunFolder
from longrein.trainer.protocol import SkipReason, StepReport
from longrein.trajectories.reader import Trajectories
from longrein.types.errors import first_cause
from longrein.weights.store import WeightStore
from tests.support import scored_run
from tests.support.commands import longrein_here, read_lines
from tests.support.fake_parts import UPDATED
from tests.support.gateway import until, user
from tests.support.models import write_model

NOT_FINITE = StepReport(updates=0, skipped_updates=1, skip_reason=SkipReason.NON_FINITE_GRADIENT)
NO_GROUP = StepReport(updates=0, skip_reason=SkipReason.NO_GROUP)
PLUGINS = """
import asyncio

import longrein
import numpy
from tests.support.toy import ask_once


class Breaks(longrein.Callback):
    def on_evaluation(self, training):
        1 / (training.step - 2)


class Misleads(longrein.Callback):
    def on_step(self, training):
        training.metrics.update({"train/updates": 0, "weights/version": 99})


class Steer(longrein.Callback):
    def note(self, training, text):
        with (training.run_dir / "events").open("a") as file:
            print(text, file=file)

    async def on_step(self, training):
        training.metrics["mine/twice"] = numpy.float64(2 * training.step)
        training.metrics["mine/nothing"] = numpy.nan
        {1: training.save, 2: training.evaluate, 4: training.stop}.get(training.step, int)()

    def on_evaluation(self, training):
        training.metrics["eval/reward"] = float(training.step == 2)
        self.note(training, f"evaluated {training.step}")

    def on_checkpoint(self, training, folder):
        assert (folder / "state.json").exists()
        self.note(training, f"saved {folder.name}")

    def on_end(self, training):
        self.note(training, "end")


async def ask_both(task, base_url):
    import aiohttp

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for model in ("lead", "second"):
            request = {"model": model, "messages": [{"role": "user", "content": task.prompt}]}
            await (await session.post(f"{base_url}/chat/completions", json=request)).read()


async def stuck_on_one_task(task, base_url):
    await ask_once(task, base_url)
    await asyncio.sleep(3600 if task.prompt == "train 0" else 0)
"""


@pytest.fixture
def config(parts, tiny_model, tmp_path):
    scored_run.write_rows(tmp_path / "train.jsonl", [1, 0, 1, 0, 1, 0])
    scored_run.write_rows(tmp_path / "eval.jsonl", [1, 0])
    (tmp_path / "plugins.py").write_text(PLUGINS)
    tables = 'tasks.source = "train.jsonl"\neval.tasks.source = "eval.jsonl"'
    return scored_run.write_config(tmp_path, tiny_model, tables)


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


def callback(config, name):
    return f'callbacks=[{{kind="{config.parent}/plugins.py:{name}"}}]'


def harness(config, name):
    return f"harness.kind={config.parent}/plugins.py:{name}"


@asynccontextmanager
async def live(config, *overrides):
    """Train in a task of the test's own loop. Yields the task and the run's handle."""
    handle = RunHandle()
    task = asyncio.create_task(train(load_config(config, overrides, RunConfig), handle))
    try:
        async with asyncio.timeout(60):
            yield task, handle
    finally:
        handle.control.stop_at_once.set()
        task.cancel()
        await asyncio.wait([task])


async def command(run, name):
    """Do what `longrein pause` and its like do, through the run's control routes."""
    status = await asyncio.to_thread(send_command, run, name)
    return await asyncio.to_thread(await_effect, run, name, status.pid)


def versions_trained(run, batches):
    """For each batch, its step and the versions that sampled it."""
    with Trajectories.in_folder(run.trajectories) as stored:
        for step, groups in batches:
            turns = [turn for group in groups for sample in group for turn in stored.tree(sample.episode).turns]
            yield step, {version for turn in turns for version in turn.versions.tolist()}


@pytest.mark.parametrize("staleness", [0, 1])
def test_no_batch_is_staler_than_the_bound_and_no_episode_is_trained_twice(config, parts, run, staleness):
    longrein_here("train", config, "steps=6", f"rollout.max_staleness={staleness}")
    lags = [step - 1 - min(versions) for step, versions in versions_trained(run, parts.batches["policy"])]
    assert len(lags) == 6 and max(lags) == staleness
    episodes = [sample.episode for _, groups in parts.batches["policy"] for group in groups for sample in group]
    assert len(set(episodes)) == len(episodes) == 6 * 4


def test_it_evaluates_and_saves_when_those_are_due_and_at_the_end(config, run):
    settings = "steps=7", "eval.every=3", "trainer.checkpoint_every=2", "trainer.keep_checkpoints=9"
    longrein_here("train", config, *settings)
    assert [line["step"] for line in read_lines(run.metrics) if "eval/reward" in line] == [0, 3, 6, 7]
    assert run.checkpoint_steps() == [2, 4, 6, 7]


def test_callbacks_save_evaluate_and_stop_and_the_best_checkpoint_is_kept(config, run):
    done = longrein_here("train", config, "steps=20", callback(config, "Steer"), "trainer.keep_checkpoints=1")
    assert "after 4 steps" in done.stdout and "'mine/nothing' to what is not a finite number" in done.stderr
    events = (run.path / "events").read_text().splitlines()
    assert sorted(events[:-1]) == [*(f"evaluated {n}" for n in (0, 2, 4)), *(f"saved 00000{n}" for n in (1, 2, 4))]
    assert events[-1] == "end" and read_lines(run.metrics)[-1]["mine/twice"] == 8
    assert run.checkpoint_steps() == [2, 4]
    exported = longrein_here("export", run.path, "--format", "model", "--step", "best", "--json")
    assert json.loads(exported.stdout)["step"] == 2


def test_a_callback_that_fails_is_named_and_costs_no_checkpoint(config, run):
    failed = longrein_here("train", config, "steps=2", callback(config, "Breaks"), code=1)
    assert "on_evaluation of the callback" in failed.stderr and "ZeroDivisionError" in failed.stderr
    assert run.checkpoint_steps() == [2]


def test_metrics_that_a_callback_overwrites_change_no_decision(config, parts):
    longrein_here("train", config, "steps=2", callback(config, "Misleads"))
    longrein_here("train", config, "steps=3")
    assert (parts.trainers["policy"].job.version, parts.trainers["policy"].updates) == (2, 3)


def test_a_batch_that_moves_no_weight_is_replaced_and_five_in_a_row_end_the_run(config, parts, run):
    reports = iter([UPDATED, NOT_FINITE, NOT_FINITE, UPDATED, *[NOT_FINITE] * 5])
    parts.report = lambda policy_id, step: next(reports)
    failed = longrein_here("train", config, "steps=4", code=1)
    assert "step 2 is skipped, as its gradient is not finite" in failed.stderr
    assert "Step 3 was tried on 5 batches" in failed.stderr and "Lower trainer.learning_rate" in failed.stderr
    lines = read_lines(run.metrics)[1:]
    assert [(line["weights/version"], line["train/skipped_updates"]) for line in lines] == [(1, 0), (2, 2)]
    assert WeightStore.of(run.policy()).numbers() == [0, 1, 2]


@pytest.mark.parametrize(
    ("reason", "fix"),
    [(SkipReason.ALL_TRUNCATED, "Raise rollout.max_tokens"), (SkipReason.NO_GROUP, "Check the harness's time-outs")],
)
def test_the_error_has_the_fix_for_the_reason_that_the_trainer_gave(config, parts, reason, fix):
    parts.report = lambda policy_id, step: StepReport(updates=0, skip_reason=reason)
    assert fix in longrein_here("train", config, code=1).stderr


def test_dropping_leaves_a_stuck_group_behind(config, run):
    settings = "steps=8", "rollout.on_stale=drop", "rollout.concurrency=16"
    longrein_here("train", config, harness(config, "stuck_on_one_task"), *settings)
    lines = read_lines(run.metrics)[1:]
    assert len(lines) == 8 and any(line["train/dropped_stale"] for line in lines)
    assert not any(line["train/faults"] for line in lines)


def test_a_colocated_engine_starts_first_and_the_trainer_has_one_turn_for_each_step(config, parts):
    settings = "steps=2", "engine.colocate=true", "trainer.checkpoint_every=1"
    assert "max_staleness = 0" in longrein_here("train", config, *settings, code=1).stderr
    longrein_here("train", config, *settings, "rollout.max_staleness=0")
    start = ["engine starts", "engine sleeps", "trainer starts", "trainer offloads", "engine wakes"]
    step = ["engine sleeps", "trainer onloads", "train", "publish", "trainer offloads", "engine wakes", "save"]
    assert parts.events == start + 2 * step


async def test_the_next_step_trains_while_a_version_is_stored_and_each_line_has_its_own_version(config, run, parts):
    parts.may_publish = lambda step: until(lambda: step == 3 or len(parts.batches["policy"]) > step)
    async with live(config, "steps=3", "rollout.max_staleness=2") as (training, _):
        await training
    assert [(line["step"], line["weights/version"]) for line in read_lines(run.metrics)[1:]] == [(1, 1), (2, 2), (3, 3)]


async def test_a_version_that_cannot_be_stored_ends_a_run_that_waits_for_its_episodes(config, parts):
    async def fail(step):
        await asyncio.sleep(0.1)
        raise longrein.LongreinError("The storage is full.")

    parts.may_publish = fail
    async with live(config, "steps=3", "rollout.max_staleness=0") as (training, _):
        await asyncio.wait([training])
    assert "The storage is full." in str(first_cause(training.exception()))


async def test_weights_travel_to_a_colocated_engine_before_the_trainer_has_left_its_gpus(config, parts):
    parts.may_offload = lambda: until(lambda: "publish" not in parts.events or 1 in parts.prepared)
    async with live(config, "steps=1", "engine.colocate=true", "rollout.max_staleness=0") as (training, _):
        await training
    assert parts.prepared == [0, 1]


async def test_a_run_is_paused_saved_resumed_and_stopped_from_outside(config, run):
    async with live(config, "steps=10000", "trainer.checkpoint_every=10000") as (training, handle):
        await until(lambda: handle.state.step > 0 or training.done())
        paused = await command(run, "pause")
        assert (paused.state, paused.saved_step) == ("paused", 0)
        saved = await command(run, "checkpoint")
        assert (saved.state, saved.step, saved.saved_step) == ("paused", paused.step, paused.step)
        await command(run, "resume")
        await until(lambda: handle.state.step > paused.step)
        stopped = await command(run, "stop")
        result = await training
    assert stopped.state == "stopped" and stopped.step == stopped.saved_step == result.steps > paused.step
    assert result.after == 0.5 and result.model.is_dir()


async def test_a_resume_rolls_back_the_steps_after_the_checkpoint(config, parts, run):
    async def hang_at_step_5(policy_id, step):
        return await asyncio.Future() if step == 5 else UPDATED

    parts.report = hang_at_step_5
    settings = "steps=6", "trainer.checkpoint_every=3"
    async with live(config, *settings) as (training, handle):
        await until(lambda: (handle.state.step, handle.state.saved_step) == (4, 3) or training.done())
        await until(lambda: read_lines(run.metrics)[-1]["step"] == 4)  # It is written once its version is stored.
    assert (status_of(run).state, status_of(run).saved_step) == ("stopped", 3)

    parts.report = lambda policy_id, step: UPDATED
    async with live(config, *settings) as (training, _):
        await training
    lines = read_lines(run.metrics)
    assert [line["step"] for line in lines] == list(range(7))
    assert [line["weights/version"] for line in lines[1:]] == [1, 2, 3, 6, 7, 8]  # Version 5 has the weights of 3.
    assert [line["step"] for line in read_lines(run.path / "metrics.rolled-back.jsonl")] == [4]
    assert parts.trainers["policy"].updates == 6 and status_of(run).state == "finished"


@pytest.mark.parametrize("steps", [1, 2], ids=["at the end", "while the next step trains"])
@pytest.mark.parametrize("then", ["it is written", "another part fails too", "the trainer dies", "a second Ctrl-C"])
async def test_a_cancelled_run_waits_for_its_checkpoint_while_that_can_be_had(
    config, parts, run, monkeypatch, steps, then
):
    asked = asyncio.Event()
    written = asyncio.Event()
    failing = asyncio.Event()

    def may_save():
        asked.set()
        return written.wait()

    async def only_step_1(policy_id, step):
        return UPDATED if step == 1 else await asyncio.Future()

    async def other_part(*_):
        await failing.wait()
        raise longrein.LongreinError("Another part has failed.")

    parts.may_save = may_save
    parts.report = only_step_1
    monkeypatch.setattr("longrein.orchestrator.sources.rollout.retain", other_part)
    async with live(config, f"steps={steps}", "trainer.checkpoint_every=1") as (training, handle):
        await asked.wait()
        training.cancel()
        await until(lambda: handle.state.phase is Phase.FINISHING_CHECKPOINT)
        if then == "another part fails too":
            failing.set()
            await asyncio.sleep(0.05)
        events = {"the trainer dies": parts.trainers["policy"].lost, "a second Ctrl-C": handle.control.stop_at_once}
        events.get(then, written).set()
        await until(training.done)
    assert training.cancelled() or str(first_cause(training.exception())) == "Another part has failed."
    assert run.checkpoint_steps() == ([1] if written.is_set() else [])


@pytest.fixture
def two_policies(config, tmp_path):
    other = write_model(tmp_path / "other", seed=1)
    return harness(config, "ask_both"), f'policies={{lead={{}}, second={{model="{other}"}}}}'


def test_policies_are_trained_saved_and_resumed_together(config, parts, run, two_policies):
    longrein_here("train", config, *two_policies, "steps=2")
    result = json.loads(longrein_here("train", config, *two_policies, "steps=3", "--json").stdout)
    assert parts.batches["lead"] == parts.batches["second"] and len(parts.batches["lead"]) == 3
    last_line = read_lines(run.metrics)[-1]
    for name in ("lead", "second"):
        assert parts.trainers[name].job.checkpoint == str(run.checkpoints / "000002/trainer" / name)
        assert parts.engines[name].version == last_line[f"policy/{name}/weights/version"] == 3
        assert result["policies"][name]["model"] == str(run.path / "policies" / name / "model")
    assert last_line["train/updates"] == 2 and "weights/version" not in last_line


def test_a_policy_may_go_unasked_but_not_without_a_finite_gradient(config, parts, two_policies):
    parts.report = lambda policy_id, step: UPDATED if policy_id == "lead" else NO_GROUP
    assert "second is not updated in some steps" in longrein_here("train", config, *two_policies, "steps=6").stderr
    parts.report = lambda policy_id, step: UPDATED if policy_id == "lead" else NOT_FINITE
    failed = longrein_here("train", config, *two_policies, "steps=20", code=1)
    assert "The policy second has missed 5 steps, as its gradient is not finite" in failed.stderr


def test_a_batch_in_which_no_policy_has_a_turn_to_train_is_no_step(config, parts, run, two_policies):
    parts.report = lambda policy_id, step: NO_GROUP if len(parts.batches[policy_id]) == 1 else UPDATED
    trained = longrein_here("train", config, *two_policies, "steps=2")
    assert "step 1 is skipped, as no group had two episodes in which a policy that is trained" in trained.stderr
    for name in ("lead", "second"):
        assert [step for step, _ in parts.batches[name]] == [1, 1, 2]
        assert [line[f"policy/{name}/weights/version"] for line in read_lines(run.metrics)[1:]] == [1, 2]

    parts.report = lambda policy_id, step: NO_GROUP
    failed = longrein_here("train", config, *two_policies, "steps=3", code=1)
    assert "Step 3 was tried on 5 batches" in failed.stderr
    assert "Check which models the harness asks for" in failed.stderr


def test_a_policy_that_is_named_policy_is_stored_as_a_named_one(config, run):
    longrein_here("train", config, "policies={policy={}}")
    assert (run.path / "policies/policy/model").is_dir() and not (run.path / "model").exists()
    assert read_lines(run.metrics)[-1]["policy/policy/weights/version"] == 1


@pytest.fixture
def online(parts, tiny_model, run):
    rollout = {"groups_per_step": 1, "group_size": 4, "temperature": 0.7}
    return {"run_dir": str(run.path), "model": str(tiny_model), "steps": 2, "online": {}, "rollout": rollout}


async def give_rewards(run, handle, rewards):
    await until(lambda: handle.state.phase is Phase.WAITING_FOR_REWARDS)
    for reward in rewards:
        async with longrein.Episode(run.gateway_url(), admin_key=run.admin_key()) as episode:
            async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
                await client.chat.completions.create(model="policy", messages=[user("Go.")])
            episode.reward = reward


async def test_rewards_that_wait_for_a_step_outlive_a_stop(online, parts, run):
    async with live(online) as (training, handle):
        await give_rewards(run, handle, range(7))
        await until(lambda: handle.state.step == 1)
        await command(run, "stop")
        assert (await training).steps == 1
    async with live(online) as (training, handle):
        await give_rewards(run, handle, [7])
        await training
    assert [line["train/reward"] for line in read_lines(run.metrics)] == [1.5, 5.5]
    assert {exchange.params["temperature"] for exchange in parts.engines["policy"].log} == {0.7}


async def test_a_run_that_waits_for_rewards_obeys_commands_at_once(online, run):
    async with live(online) as (training, handle):
        await give_rewards(run, handle, [])
        statuses = [await command(run, name) for name in ("pause", "resume", "checkpoint", "stop")]
        result = await training
    assert [status.state for status in statuses] == ["paused", "running", "running", "stopped"]
    assert statuses[-1].step == 0 and (result.model / "model.safetensors").exists()


def test_the_python_api_trains_and_evaluates(config, capsys):
    trained = longrein.train(config, "steps=2")
    assert (trained.steps, trained.before, trained.after) == (2, 0.5, 0.5)
    assert "step 2/2  reward" in capsys.readouterr().out
    assert longrein.evaluate(config).metrics["eval/reward"] == 0.5
