"""The loop on real engines. The first is the second example: mini-swe-agent, in Docker, on SGLang."""

import asyncio
import json
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from longrein import Episode
from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig
from longrein.runtime.run_folder import RunFolder
from longrein.sandboxes.bundles import RUNTIME
from longrein.trajectories.reader import Trajectories
from longrein.weights.store import WeightStore
from tests.support import toy
from tests.support.commands import REPOSITORY, in_background, longrein, read_lines, survivors
from tests.support.engines import assert_engine_holds, read_masters, read_weights
from tests.support.real import IMAGE

EXAMPLE = REPOSITORY / "examples/mini-swe-agent.toml"
PORT = 30000
KEY = "engine-key"
STEPS = 4


def ask_sglang(route, body=None):
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{PORT}{route}", body and json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as reply:
        return json.load(reply)


def generate_across_the_first_update(run, training):
    """Whether an agent is generating at an update is chance, so this call starts just as the first is published."""
    while not (run / "weights/policy/000001.json").exists() and training.process.poll() is None:
        time.sleep(0.02)
    with Episode(RunFolder(run).gateway_url(), admin_key=RunFolder(run).admin_key()) as episode:
        client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
        client.completions.create(model="policy", prompt="1, 2, 3, 4, 5, 6, 7, 8,", max_tokens=150, temperature=0.3)
        episode.reward = 0


def checksums_while(training):
    """SGLang's own checksums of each version, read just after it has taken that version."""
    found = {}
    while training.process.poll() is None:
        with suppress(OSError):
            label = ask_sglang("/model_info")["weight_version"]
            if label != "default" and int(label) not in found:
                found[int(label)] = ask_sglang("/weights_checker", {"action": "raw_checksum"})
        time.sleep(0.3)
    return found


@pytest.mark.real(area="loop")
def test_mini_swe_agent_trains_in_docker_on_sglang(smol, sglang_env, docker_daemon, offline, tmp_path):
    for bundle in (RUNTIME, load_config(EXAMPLE, [], RunConfig).harness.bundle()):
        asyncio.run(bundle.build())
    offline()
    run = tmp_path / "run"
    held_out = tmp_path / "eval.jsonl"
    held_out.write_text("".join((EXAMPLE.parent / "chores/eval.jsonl").read_text().splitlines(True)[:4]))
    command = ["train", EXAMPLE, f"run_dir={run}", f"steps={STEPS}", f"eval.tasks.source={held_out}"]
    command += [f"sandbox.image={IMAGE}", f"engine.port={PORT}"]
    env = sglang_env | {"LONGREIN_ENGINE_KEY": KEY}

    with in_background(*command, log=tmp_path / "stopped.log", env=env) as stopped:
        while len(docker_daemon.containers()) < 5:
            assert stopped.process.poll() is None, stopped.log.read_text()
            time.sleep(0.2)
        started = stopped.descendants()
        assert stopped.press_ctrl_c() == 130
        assert not docker_daemon.containers(all=True) and not survivors(started | stopped.descendants())

    with in_background(*command, log=tmp_path / "train.log", env=env) as training:
        # A thread that is started here shares this one's network namespace.
        with ThreadPoolExecutor(1) as thread:
            calling = thread.submit(generate_across_the_first_update, run, training)
            reported = checksums_while(training)
        calling.result()
    print(training.log.read_text())
    assert training.process.returncode == 0 and not docker_daemon.containers(all=True)

    steps = read_lines(run / "metrics.jsonl")[1:]
    assert (
        sum(s["train/groups_with_signal"] > 0 < s["train/grad_norm"] and s["weights/delta_bytes"] > 1e5 for s in steps)
        >= 3
    )
    assert max(step["train/staleness_max"] for step in steps) == 1 and not any(s["train/faults"] for s in steps)

    audit = json.loads(longrein("audit", run, "--json").stdout)
    print(audit)
    assert audit["max_logprob_difference"] < 1e-3 and audit["turns_across_updates"] >= 1
    with Trajectories.in_folder(run / "trajectories") as stored:
        assert any(len(stored.tree(episode.id).turns) > 1 for episode in stored.episodes())

    assert sorted(reported) == list(range(STEPS + 1))
    for version, checksums in reported.items():
        WeightStore(run / "weights").materialize(version, tmp_path / "model.safetensors")
        assert_engine_holds(checksums, read_weights(tmp_path))
    masters = read_masters(run / f"checkpoints/{STEPS:06}")
    assert_engine_holds(reported[STEPS], {name: master.bfloat16() for name, master in masters.items()})


@pytest.mark.real(area="loop")
@pytest.mark.parametrize(
    "settings",
    [
        ["engine.colocate=true", "rollout.max_staleness=0"],
        # An adapter learns more slowly, and gets more steps. A higher rate would move the policy far from the one that
        # sampled the next batch.
        ["trainer.lora.rank=16", "steps=40"],
    ],
)
def test_a_toy_task_is_learned_on_vllm(tiny_model, vllm_env, offline, tmp_path, settings):
    offline()
    longrein("train", toy.write_config(tmp_path, tiny_model), "engine.kind=vllm", *settings, env=os.environ | vllm_env)
    first, *steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert steps[-1]["eval/reward"] > first["eval/reward"] + 0.15 and not any(s["train/faults"] for s in steps)
    audit = json.loads(longrein("audit", tmp_path / "run", "--json").stdout)
    assert audit["max_logprob_difference"] < 1e-3 and len(audit["rescored_versions"]) > 10


@pytest.mark.real(area="loop")
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_serve_takes_a_running_vllm_if_its_logprobs_are_the_samplers(tiny_model, vllm_env, offline, tmp_path, mode):
    offline()
    flags = ["--port", PORT, "--logprobs-mode", mode]
    program = REPOSITORY / "tests/support/vllm_cpu/vllm"
    with in_background("serve", tiny_model, *flags, program=program, log=tmp_path / "vllm", env=vllm_env) as engine:
        engine.wait_for("startup complete")
        command = ["serve", "--model", tiny_model, "--vllm", f"http://127.0.0.1:{PORT}", "--run-dir", tmp_path / "run"]
        if mode == "raw_logprobs":
            assert "--logprobs-mode processed_logprobs" in longrein(*command, code=1).stderr
            return
        with in_background(*command, log=tmp_path / "log") as gateway:
            client = openai.OpenAI(base_url=gateway.wait_for(r"at (\S+/v1)")[1], api_key="any")
            ask = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 8, "temperature": 0}
            whole = client.chat.completions.create(**ask).choices[0].message.content
            chunks = client.chat.completions.create(**ask, stream=True)
            assert whole and whole == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    longrein("audit", tmp_path / "run")
