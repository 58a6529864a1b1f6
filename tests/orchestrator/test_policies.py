"""Several policies in one run, with real engines and trainers."""

import asyncio
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from statistics import fmean

import openai
import pyarrow.parquet as pq
import pytest
import tomli_w

import longrein as package
from longrein.config.loading import load_config
from longrein.diagnostics.audit import audit_each
from longrein.diagnostics.doctor.checks import run_checks
from longrein.diagnostics.export import ExportFormat, export
from longrein.orchestrator.commands.train import tasks_to_train
from longrein.orchestrator.config import RunConfig
from longrein.runtime.run_folder import RunFolder
from longrein.trajectories.reader import Trajectories
from longrein.weights.store import WeightStore
from tests.support import team
from tests.support.commands import REPOSITORY, in_background, longrein, longrein_here, read_lines
from tests.support.fake_parts import engines_in_process
from tests.support.gateway import user
from tests.support.models import write_model

NAMES = ["adviser", "guest", "lead", "second"]


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    other = write_model(tmp_path_factory.mktemp("other"), seed=1)
    return tiny_model, other, team.write_adapter(tmp_path_factory.mktemp("adapter"), other)


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    config = team.write_config(tmp_path_factory.mktemp("team"), *models)
    with pytest.MonkeyPatch.context() as monkeypatch:
        engines_in_process(monkeypatch)
        return config, RunFolder(config.parent / "run"), longrein_here("train", config).stdout


def test_each_policy_is_trained_on_its_own_turns_and_reward(trained):
    _, run, printed = trained
    with Trajectories.in_folder(run.trajectories) as stored:
        played = [(e.outcome, stored.tree(e.id).turns) for e in stored.episodes() if not e.settings.evaluation]
    for line in read_lines(run.metrics)[1:]:
        batch = [each for each in played if each[0].reward is not None and each[1][0].versions[0] == line["step"] - 1]
        for name in ("lead", "second"):
            own = [turn for _, turns in batch for turn in turns if turn.policy == name]
            assert line[f"policy/{name}/train/sampled_tokens"] == sum(len(turn.sampled) for turn in own)
            assert line[f"policy/{name}/train/logprob_gap_max"] < 1e-3 < line[f"policy/{name}/train/grad_norm"]
        assert line["policy/lead/train/reward"] == pytest.approx(fmean(outcome.reward for outcome, _ in batch))
        assert line["policy/second/train/reward"] == fmean(outcome.policy_rewards["second"] for outcome, _ in batch)
        assert line["engine/serving"] == 2  # Three policies share one.
    assert [WeightStore(run.weights, name).numbers() for name in NAMES] == [[], [0], [0, 1, 2], [0, 1, 2]]
    assert run.policy("lead").model.is_dir() and run.policy("second").adapter.is_dir() and "reward of second" in printed


def test_each_policy_has_its_own_verdict(trained, tmp_path):
    run = RunFolder(shutil.copytree(trained[1].path, tmp_path / "run"))
    reports = audit_each(run, 4)
    assert {name: (report.problems, report.rescored_turns) for name, report in reports.items()} == dict.fromkeys(
        NAMES, ([], 4)
    )
    with closing(sqlite3.connect(run.trajectories / "gateway-0.sqlite")) as shard, shard:
        shard.execute(
            "UPDATE turns SET policy = 'adviser', checksum = NULL WHERE policy = 'guest' AND rowid % 2"
        )  # The same model, bare.
    assert [name for name, report in audit_each(run, 16).items() if not report.passed] == ["adviser"]


def test_an_exported_row_has_its_policy_and_that_ones_reward(trained, tmp_path):
    run = trained[1]
    export(run, ExportFormat.PARQUET, tmp_path / "all")
    rows = pq.read_table(tmp_path / "all").to_pylist()
    assert {(row["policy"], row["reward"] >= 10) for row in rows} == {(name, name == "second") for name in NAMES}
    assert export(run, ExportFormat.SFT, tmp_path / "sft", 10, "second") == 8
    assert export(run, ExportFormat.SFT, tmp_path / "sft", 10, "lead") == 0
    assert "Name one with --policy" in longrein_here("export", run.path, "--format=model", code=1).stderr
    assert "frozen" in longrein_here("export", run.path, "--format=adapter", "--policy=guest", code=1).stderr
    longrein_here("export", run.path, "--format=adapter", "--policy=second", "--step=1")
    assert (run.path / "exports/second/adapter-1/adapter_model.safetensors").exists()


def load(folder, *overrides):
    return load_config(team.write_config(folder, "one", "two", "adapter"), overrides, RunConfig)


def test_a_policy_takes_the_runs_settings_and_the_stored_config_means_the_same(tmp_path):
    overrides = "trainer.preset=ppo", "policies.second.trainer.preset=grpo", "policies.guest.engine={kind='sglang'}"
    config = load(tmp_path, *overrides, "policies.lead.trainer.learning_rate=1")
    lead, second, guest = (config.policies[name] for name in ("lead", "second", "guest"))
    assert (lead.model, lead.trainer.learning_rate, lead.trainer.has_critic) == ("one", 1, True)
    assert (second.trainer.learning_rate, second.trainer.has_critic, guest.trainer) == (3e-3, False, None)
    assert (second.engine.env, guest.engine.env) == ({"CUDA_VISIBLE_DEVICES": ""}, {})
    stored = tomllib.loads(tomli_w.dumps(config.as_table()))
    assert load_config(stored, (), RunConfig).as_table() == config.as_table()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["policies.guest.trainer.ranks=2"], "policies.guest: a frozen policy takes no trainer"),
        (["policies.lead.trainer.learnin_rate=1"], "policies.lead.trainer: unknown key 'learnin_rate'"),
        (["policies.lead.trainer.checkpoint_every=3"], "set trainer.checkpoint_every"),
        (["policies.a/b.frozen=true"], "letters, digits"),
        (["policies.lead=3"], "policies.lead"),
        (["policies={}"], "at least 1"),
        (["policies={a={frozen=true}}"], "nothing to train"),
        (["policies.guest.frozen=false"], "policies.guest: An adapter is only served"),
        (["policies.lead.engine.kind=litellm"], "policies.lead: .* Set frozen = true"),
        (["engine.kv=keep"], "policies.second: engine.kv"),
        (["engine={url='http://127.0.0.1:8100'}"], "both have http://127.0.0.1:8100"),
        (
            ["cluster.storage=/a", "engine={}", "trainer={}", "policies.lead.trainer.env.CUDA_VISIBLE_DEVICES='0'"],
            "Ray",
        ),
    ],
)
def test_a_config_that_cannot_work_is_refused(tmp_path, overrides, words):
    with pytest.raises(package.LongreinError, match=words):
        tasks_to_train(load(tmp_path, *overrides))


async def test_the_doctor_looks_at_each_policy(models, tmp_path):
    report = await run_checks(
        team.write_config(tmp_path, *models[:2], tmp_path), ["policies.lead.model=./gone"], None, None
    )
    assert [each.name for each in report.checks if each.status == "problem"] == ["lead: model", "guest: adapter"]


async def test_the_doctor_wants_no_engine_on_this_machine_if_the_policies_train_on_a_cluster(models, tmp_path):
    config = team.write_config(tmp_path, *models)
    overrides = ["engine={kind='sglang', program='not-installed'}", "trainer={}"]
    here = await run_checks(config, overrides, None, None)
    on_cluster = await run_checks(config, [*overrides, "cluster.storage=/shared"], None, None)
    assert "lead: engine" in [check.name for check in here.checks if check.status == "problem"]
    assert [check.name for check in on_cluster.checks if check.status == "problem"] == []


@pytest.mark.slow
def test_a_killed_run_resumes_each_policy(models, tmp_path):
    config = team.write_config(tmp_path, *models)
    run = RunFolder(tmp_path / "run")
    settings = "steps=8", "rollout.max_staleness=1", "trainer.checkpoint_every=3", "policies.adviser.frozen=false"
    settings += "policies.adviser.trainer.lora.rank=2", "trainer.snapshot_every=2", "trainer.keep_checkpoints=1"
    with in_background("train", config, *settings, log=tmp_path / "log") as first:
        first.wait_for("step 5/8", 900)
        first.process.kill()
    done = longrein("train", config, *settings)
    assert "Resuming from step 3" in done.stderr or "Resuming from step 6" in done.stderr
    assert "adviser is not updated in some steps" in done.stderr
    lines = read_lines(run.metrics)
    assert [line["step"] for line in lines] == list(range(9)) and max(e["train/staleness_max"] for e in lines[1:]) <= 1
    assert {line["policy/adviser/train/episodes"] for line in lines[1:]} == {0, 4}
    for name in ("lead", "second", "adviser"):
        store = WeightStore(run.weights, name)
        assert store.version(lines[-1][f"policy/{name}/weights/version"]).step == 8
        assert store.kept() < set(store.numbers())
    assert "The audit passed for each policy." in longrein("audit", run.path).stdout
    for change, words in {
        "policies.extra.frozen=true": "its model is 'adviser, guest, lead, second'",
        f"policies.lead.model={models[1]}": "its policies.lead.model is",
        "policies.second.trainer.lora.rank=8": "its policies.second.trainer.lora.rank is 4",
    }.items():
        assert words in longrein("train", config, *settings, change, code=1).stderr


@pytest.mark.slow
def test_eval_of_the_trained_policies_repeats_the_runs_last_evaluation(trained):
    config, run, _ = trained
    final = f"policies.lead.model={run.policy('lead').model}", f"policies.second.adapter={run.policy('second').adapter}"
    scored = json.loads(longrein("eval", config, *final, "--json").stdout)
    lines = read_lines(run.metrics)
    keys = "eval/reward", "policy/second/eval/reward"
    assert [scored[key] for key in keys] == [lines[-1][key] for key in keys] != [lines[0][key] for key in keys]
    longrein("audit", scored["run_dir"])


@pytest.mark.slow
def test_a_replay_of_one_policy_gives_its_first_gradient(trained, tmp_path):
    run = trained[1]
    config = tmp_path / "replay.toml"
    config.write_text(f'run_dir = "{tmp_path}/run"\nsource = "{run.path}"\nsteps = 1\ngroups_per_step = 1\n')
    assert "Name one with the key `policy`" in longrein("replay", config, code=1).stderr
    longrein("replay", config, "policy=lead")
    [line] = read_lines(tmp_path / "run/metrics.jsonl")
    first = read_lines(run.metrics)[1]
    for key in ("train/reward", "train/sampled_tokens", "train/grad_norm"):
        assert line[key] == pytest.approx(first[f"policy/lead/{key}"], rel=1e-4)


@pytest.mark.slow
async def test_agents_elsewhere_reward_each_policy(tiny_model, tmp_path):
    overrides = [f"run_dir={tmp_path}/run", f"model={tiny_model}", "steps=2", "rollout.groups_per_step=1"]
    overrides += ["policies={a={trainer.lora={}}, b={trainer.lora={}}, c={frozen=true}}"]
    config = REPOSITORY / "examples/online/online.toml"
    env = {"LONGREIN_ADMIN_KEY": "admin"}
    with in_background("train", config, *overrides, log=tmp_path / "log", env=env) as training:
        url = training.wait_for(r"open at (\S+)", 900)[1]
        for reward in range(16):
            with package.Episode(url, admin_key="admin") as episode:
                client = openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key)
                for model in "abc":
                    await client.chat.completions.create(model=model, messages=[user("Go.")], max_tokens=4)
                episode.reward = reward
                episode.policy_rewards = {"b": -reward}
        assert await asyncio.to_thread(training.process.wait) == 0, training.log.read_text()
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [[line[f"policy/{name}/train/reward"] for name in "ab"] for line in lines] == [[3.5, -3.5], [11.5, -11.5]]
    longrein("audit", tmp_path / "run")


@pytest.mark.real(area="loop")
def test_adapters_and_their_base_share_one_sglang(models, sglang_env, offline, tmp_path):
    offline()
    engine = 'engine={kind="sglang", args=["--lora-backend", "torch_native"], env={CPU_NO_PINNING="1"}}'
    config = team.write_config(tmp_path, models[1], *models[1:])
    longrein("train", config, engine, "policies.lead.trainer.lora.rank=8", env=os.environ | sglang_env)
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["engine/serving"] == 1
    longrein("audit", tmp_path / "run")


@pytest.mark.real(area="megatron")
def test_policies_may_be_on_different_backends(models, tmp_path):
    layout = "policies.lead.trainer.backend=megatron", "policies.lead.trainer.ranks=2"
    config = team.write_config(tmp_path, *models)
    longrein("train", config, *layout, "steps=1")
    assert "Resuming from step 1" in longrein("train", config, *layout).stderr
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["policy/lead/weights/delta_bytes"] > 1000
    longrein("audit", tmp_path / "run")


@pytest.mark.slow
def test_both_agents_of_the_example_improve(tmp_path):
    example = REPOSITORY / "examples/two-agents"
    subprocess.run([sys.executable, example / "make_models.py"], cwd=tmp_path, check=True)
    print(longrein("train", example / "two-agents.toml", cwd=tmp_path).stdout)
    lines = read_lines(tmp_path / "runs/two-agents/metrics.jsonl")
    for name in ("clerk", "driver"):
        rewards = [line[f"policy/{name}/train/reward"] for line in lines[1:]]
        assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3
        assert lines[-1][f"policy/{name}/eval/reward"] > max(0.7, lines[0][f"policy/{name}/eval/reward"])
    audited = json.loads(longrein("audit", "runs/two-agents", "--json", cwd=tmp_path).stdout)["policies"]
    assert {name: report["passed"] for name, report in audited.items()} == {"clerk": True, "driver": True}
