"""The whole loop with the Megatron backend."""

import json
import os

import pytest

from longrein.trajectories.reader import Trajectories
from longrein.weights.store import WeightStore
from tests.orchestrator.test_learning import GAIN, learn
from tests.support import toy
from tests.support.commands import REPOSITORY, longrein, read_lines
from tests.support.engines import assert_engine_holds, read_weights
from tests.support.models import write_model
from tests.support.tiny_run import write_config

MEGATRON = ["trainer.backend=megatron", "trainer.ranks=2"]
CHECKSUMS = """import asyncio

import aiohttp

import longrein


class Checksums(longrein.Callback):
    async def on_step(self, training):
        version = training.metrics["weights/version"]
        async with aiohttp.ClientSession("http://127.0.0.1:30000", headers={"authorization": "Bearer key"}) as engine:
            while (await (await engine.get("/model_info")).json())["weight_version"] != str(version):
                await asyncio.sleep(0.1)
            reply = await engine.post("/weights_checker", json={"action": "raw_checksum"})
            (training.run_dir / f"checksums-{version}.json").write_text(await reply.text())
"""


@pytest.mark.real(area="megatron")
def test_a_run_resumes_in_another_layout_and_not_in_another_backend(tiny_model, tmp_path):
    command = ["train", toy.write_config(tmp_path, tiny_model), "trainer.preset=ppo"]
    longrein(*command, *MEGATRON, "trainer.tensor_parallel=2", "steps=2")
    assert 'needs trainer.backend = "megatron"' in longrein(*command, "steps=4", code=1).stderr
    assert "Resuming from step 2" in longrein(*command, *MEGATRON, "trainer.pipeline_parallel=2", "steps=4").stderr
    assert all(line["weights/delta_bytes"] > 1000 for line in read_lines(tmp_path / "run/metrics.jsonl")[1:])
    longrein("audit", tmp_path / "run")


@pytest.mark.real(area="megatron")
def test_the_quickstart_learns_on_two_stages(smol, tmp_path):
    before, after, _ = learn(
        REPOSITORY / "examples/quickstart.toml", tmp_path, *MEGATRON, "trainer.pipeline_parallel=2"
    )
    assert after - before >= GAIN
    longrein("audit", tmp_path, "--sample", 16)


@pytest.mark.real(area="megatron")
@pytest.mark.parametrize("trainer", [[*MEGATRON, "trainer.expert_parallel=2"], []], ids=["megatron", "fsdp"])
def test_a_mixture_of_experts_trains_with_sglang_and_replays_its_routes(trainer, sglang_env, offline, tmp_path):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    model = write_model(tmp_path / "model", "qwen3_moe", tie_word_embeddings=False, **experts)
    run = tmp_path / "run"
    (tmp_path / "checksums.py").write_text(CHECKSUMS)
    settings = ['engine={kind="sglang", port=30000, env={CPU_NO_PINNING="1"}}', "trainer.experts.replay=true", *trainer]
    settings += [f'callbacks=[{{kind="{tmp_path}/checksums.py:Checksums"}}]', "trainer.experts.balance=0.01"]
    settings += [f'harness={{kind="{toy.__file__}:ask_twice"}}']
    offline()
    env = os.environ | sglang_env | {"LONGREIN_ENGINE_KEY": "key"}
    longrein("train", write_config(tmp_path, model), *settings, env=env)

    steps = read_lines(run / "metrics.jsonl")[1:]
    print(
        *({key: value for key, value in step.items() if "experts/" in key or "gap" in key} for step in steps), sep="\n"
    )
    for step in steps:
        assert step["weights/delta_bytes"] > 1000 and not step["train/faults"] and step["experts/load_max"] >= 1
        WeightStore(run / "weights").materialize(version := step["weights/version"], tmp_path / "model.safetensors")
        assert_engine_holds(json.loads((run / f"checksums-{version}.json").read_text()), read_weights(tmp_path))
    # On the weights that sampled, the record is the routers' own choice. Once they have moved, it overrules them.
    assert steps[0]["experts/rerouted_share"] < 0.002 and steps[0]["train/logprob_gap_max"] < 1e-3
    assert max(step["experts/rerouted_share"] for step in steps) > 0.02
    with Trajectories.in_folder(run / "trajectories") as stored:
        for tree in (stored.tree(each.id) for each in stored.episodes() if each.status == "finished"):
            assert (
                tree.turns[1].shared
                and (tree.routed_experts(tree.turns[1:], 4).between(0, tree.turns[1].length - 1) >= 0).all()
            )
    longrein("audit", run)
