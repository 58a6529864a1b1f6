"""The whole loop, as a user runs it, on a tiny random model."""

import json
import os
import shutil
import sqlite3
import tomllib
from contextlib import closing

import numpy as np
import pyarrow.parquet
import pytest
import torch
from zstandard import compress, decompress

from longrein.trajectories.reader import Trajectories
from longrein.types.turns import hash_arrays
from longrein.weights.store import WeightStore
from tests.support.commands import in_background, longrein, longrein_here, read_lines, survivors
from tests.support.engines import read_masters
from tests.support.fake_parts import engines_in_process
from tests.support.models import reference_model
from tests.support.tiny_run import write_config
from tests.trainer import published


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    config = write_config(tmp_path_factory.mktemp("loop"), tiny_model)
    return config, config.with_name("run"), longrein("train", config).stdout


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "run")


def test_each_step_is_logged_overlaps_the_next_and_moves_the_weights(trained):
    first, *steps = read_lines(trained[1] / "metrics.jsonl")
    assert [line["step"] for line in (first, *steps)] == list(range(7))
    assert [line["step"] for line in (first, *steps) if "eval/reward" in line] == [0, 6]
    assert max(line["train/staleness_max"] for line in steps) == 1
    assert all(line["train/grad_norm"] > 0 and line["weights/delta_bytes"] > 1000 for line in steps)
    assert steps[0]["train/logprob_gap"] < 1e-4


def test_it_prints_plain_lines_and_ends_with_the_scores_and_the_model(trained):
    _, run, printed = trained
    *steps, scores, where = printed.splitlines()
    assert len(steps) == 7 and "\x1b" not in printed and "staleness" in steps[-1]
    assert "before" in scores and where.endswith(str(run / "model"))


def test_the_final_folder_is_the_trainers_model(trained, tiny_model):
    masters = read_masters(trained[1] / "checkpoints/000006")
    before = reference_model(tiny_model).state_dict()
    for name, parameter in reference_model(trained[1] / "model").named_parameters():
        assert torch.equal(parameter, masters[name].bfloat16().float())
        assert not torch.equal(parameter, before[name])


def test_the_audit_passes(trained):
    report = json.loads(longrein_here("audit", trained[1], "--json").stdout)
    assert report["passed"] and report["max_logprob_difference"] < 1e-3
    assert report["prompts_checked"] == report["turns"] >= 56 and len(report["rescored_versions"]) > 3


def tamper(run, column, change, rehash=False):
    with closing(sqlite3.connect(run / "trajectories/gateway-0.sqlite")) as db, db:
        db.row_factory = sqlite3.Row
        row = dict(db.execute("SELECT rowid, * FROM turns WHERE length(sampled) > 20 LIMIT 1").fetchone())
        row[column] = change(row[column])
        if rehash:
            arrays = (row["sampled"], row["logprobs"], decompress(row["versions"]))
            row["sampled_hash"] = hash_arrays(*(np.frombuffer(array, "u1") for array in arrays))
        db.execute(f"UPDATE turns SET {column} = :{column}, sampled_hash = :sampled_hash WHERE rowid = :rowid", row)
        db.execute("UPDATE turns SET checksum = NULL")  # As if the mistake had come before the turn was stored.
        return row["episode"]


def another_token(blob):
    return bytes([blob[0] ^ 1]) + blob[1:]


@pytest.mark.parametrize(
    ("column", "change", "rehash", "words"),
    [
        ("sampled", another_token, False, "are not the engine's (promise 1)"),
        ("prompt_tail", another_token, False, "not the one that went to the engine (promise 1)"),
        ("sampled", another_token, True, "from the stored one (promise 1)"),
        ("request", lambda blob: compress(decompress(blob).replace(b"a shell", b"a snail")), False, "(promise 2)"),
    ],
)
def test_the_audit_exits_1_when_one_stored_token_is_changed(copied, column, change, rehash, words):
    episode = tamper(copied, column, change, rehash)
    printed = longrein_here("audit", copied, "--sample", 200 if rehash else 1, code=1).stdout
    assert f"episode {episode}, turn 0" in printed and words in printed


def test_an_audit_that_can_rescore_nothing_fails(copied):
    shutil.rmtree(copied / "trajectories")
    assert "no turn could be re-scored" in longrein_here("audit", copied, code=1).stdout


def test_the_three_exports_agree(copied):
    for kind in ("jsonl", "parquet", "sft"):
        longrein_here("export", copied, "--format", kind)
    episodes, chats = (read_lines(copied / "exports" / name) for name in ("episodes.jsonl", "sft.jsonl"))
    rows = pyarrow.parquet.read_table(copied / "exports/sequences.parquet").to_pylist()
    assert len(episodes) == 6 * 8 + 2 * 4
    assert [row["token_ids"] for row in rows] == [s["token_ids"] for e in episodes for s in e["sequences"]]
    replies = [episode["turns"][-1]["reply"] for episode in episodes if not episode["evaluation"]]
    assert [chat["messages"][-1] for chat in chats] == replies


def test_eval_gives_the_trained_model_its_final_score(trained, tmp_path, monkeypatch):
    engines_in_process(monkeypatch)
    config, run, _ = trained
    result = json.loads(longrein_here("eval", config, f"model={run}/model", f"run_dir={tmp_path}", "--json").stdout)
    assert result["eval/reward"] == pytest.approx(read_lines(run / "metrics.jsonl")[-1]["eval/reward"])


def test_a_finished_run_is_left_alone_and_another_run_is_refused(trained, copied):
    before = (copied / "metrics.jsonl").read_text()
    assert "has taken its 6 steps" in longrein_here("train", trained[0], f"run_dir={copied}").stderr
    assert "its seed is 0, not 1" in longrein_here("train", trained[0], f"run_dir={copied}", "seed=1", code=1).stderr
    assert (copied / "metrics.jsonl").read_text() == before
    assert tomllib.loads((copied / "config.toml").read_text())["seed"] == 0


@pytest.mark.slow
def test_a_run_goes_on_from_its_own_config_on_two_ranks_and_an_engine_host(tiny_model, copied, tmp_path):
    key = {"LONGREIN_ENGINE_KEY": "shared"}
    arguments = ["--model", tiny_model, "--port", 0, "--log", tmp_path / "engine.log", "env.CUDA_VISIBLE_DEVICES="]
    with in_background("engine", *arguments, log=tmp_path / "host.log", env=key) as host:
        engine = f'engine={{url="{host.wait_for(r"engine.url=(.*)")[1]}"}}'
        command = ["train", copied / "config.toml", f"run_dir={copied}", "steps=8", "trainer.ranks=2", engine]
        assert "LONGREIN_ENGINE_KEY" in longrein(*command, code=1).stderr
        longrein(*command, "rollout.max_staleness=0", env=os.environ | key)
    added = read_lines(copied / "metrics.jsonl")[7:]
    assert [(line["step"], line["train/staleness_max"]) for line in added] == [(7, 0), (8, 0)]
    assert all(line["train/logprob_gap_max"] < 1e-3 for line in added)


@pytest.mark.parametrize("how", ["ctrl-c", pytest.param("kill -9", marks=pytest.mark.slow)])
def test_a_stopped_run_leaves_nothing_and_the_same_command_resumes(tiny_model, tmp_path, how):
    command = ["train", write_config(tmp_path, tiny_model), "steps=7", "trainer.checkpoint_every=3"]
    command += ["rollout.groups_per_step=1", "rollout.group_size=2", "rollout.max_tokens=8"]
    (temporary := tmp_path / "tmp").mkdir()
    with in_background(*command, log=tmp_path / "log", env={"TMPDIR": str(temporary)}) as training:
        training.wait_for("step 4/7")
        started = training.descendants()
        if how == "ctrl-c":
            assert training.press_ctrl_c() == 130
            assert "resumes from step 3" in training.log.read_text() and "Traceback" not in training.log.read_text()
            assert not list(temporary.glob("longrein*"))
        else:
            training.process.kill()
        assert len(started) > 2 and not survivors(started | training.descendants())
    run = tmp_path / "run"
    store = WeightStore(run / "weights")
    before = [store.version(number) for number in store.numbers()]
    assert "Resuming from step 3" in longrein(*command, env=os.environ | {"TMPDIR": str(temporary)}).stderr
    assert not list(temporary.glob("longrein*")) and not list(run.rglob("*.partial"))
    lines = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(8))
    assert [store.version(version.number) for version in before] == before
    restored = store.version(len(before))
    assert (restored.parent, restored.step, restored.checksum) == (3, 3, before[3].checksum)
    assert lines[4]["weights/version"] == len(before) + 1 and store.version(len(before) + 1).parent == len(before)
    with Trajectories.in_folder(run / "trajectories") as stored:
        assert {episode.status for episode in stored.episodes()} <= {"finished", "failed"}
    longrein_here("audit", run)


@pytest.mark.slow
@pytest.mark.parametrize("moe", [False, True], ids=["Qwen3.5", "Qwen3.5 MoE"])
def test_a_hybrid_trains_on_two_ranks_and_passes_the_audit(tmp_path, moe):
    config = write_config(tmp_path, published.qwen3_5(tmp_path / "model", moe=moe))
    longrein("train", config, "steps=3", "trainer.ranks=2", "rollout.max_tokens=24")
    steps = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert all(line["train/grad_norm"] > 0 and line["weights/delta_bytes"] > 1000 for line in steps)
    assert steps[0]["train/logprob_gap"] < 1e-4
    report = json.loads(longrein_here("audit", tmp_path / "run", "--json").stdout)
    assert report["passed"] and report["max_logprob_difference"] < 1e-3 and len(report["rescored_versions"]) > 1
