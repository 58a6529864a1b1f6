"""Whole runs in which the engines share all, some or none of the trainer's devices."""

import json

import pytest

from tests.support.cluster import ray_cluster
from tests.support.commands import LONGREIN, REPOSITORY, longrein, longrein_here, read_lines
from tests.support.tiny_run import write_config

MODES = {
    "all": ["engine.colocate=true", "rollout.max_staleness=0", "trainer.ranks=2"],
    "some": ["engine.colocate=true", "engine.replicas=2", "engine.dedicated_replicas=1", "rollout.max_staleness=1"],
    "none": ["rollout.max_staleness=1"],
}
HARNESS = f'harness={{kind="{REPOSITORY}/tests/support/toy.py:ask_once"}}'


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_a_run_trains_and_resumes_on_shared_devices(tiny_model, tmp_path, backend, mode):
    command = ["train", write_config(tmp_path, tiny_model), HARNESS, f"trainer.backend={backend}", *MODES[mode]]
    longrein(*command, "steps=3", timeout=400)
    # A resume checks that the checkpoint, which was written from the host's copy, holds the published weights.
    longrein(*command, "steps=4", timeout=400)

    lines = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    for line in lines:
        assert line["weights/delta_bytes"] > 1000
        assert line["train/faults"] == line["engine/restarts"] == 0
        assert ("time/handover" in line) == (mode != "none")
        if mode == "all":
            assert line["train/logprob_gap_max"] < 1e-3
    assert max(line["train/staleness_max"] for line in lines) == (0 if mode == "all" else 1)
    audit = json.loads(longrein_here("audit", tmp_path / "run", "--json").stdout)
    assert audit["max_logprob_difference"] < 1e-3 and len(audit["rescored_versions"]) > 1


@pytest.mark.real(area="cluster")
def test_on_a_cluster_one_engine_shares_the_trainers_node_and_one_has_its_own(tiny_model, tmp_path):
    nodes = [["--num-cpus=4", f"--resources={json.dumps({part: 1})}"] for part in ("trainer", "engine")]
    with ray_cluster(nodes) as (head, other):
        command = ["train", write_config(head.folder, tiny_model), HARNESS, "steps=3"]
        command += ["engine={}", "trainer={learning_rate=3e-3}", *MODES["some"]]
        command += [f"cluster.storage=file://{tmp_path}", "cluster.resources={trainer={trainer=1}, engine={engine=1}}"]
        with head.start(LONGREIN, *command, log=tmp_path / "log") as training:
            assert training.process.wait(600) == 0, (tmp_path / "log").read_text()

        logs = [sorted(path.stem for path in node.folder.glob("longrein-*/logs/*-[01].log")) for node in (head, other)]
        assert {"trainer-0", "engine-1"} <= set(logs[0]) - set(logs[1]) and "engine-0" in set(logs[1]) - set(logs[0])
        lines = read_lines(head.folder / "run/metrics.jsonl")[1:]
        assert [(line["step"], line["train/faults"], line["engine/restarts"]) for line in lines] == [
            (step, 0, 0) for step in (1, 2, 3)
        ]
        assert all("time/handover" in line for line in lines)
        assert json.loads(longrein_here("audit", head.folder / "run", "--json").stdout)["max_logprob_difference"] < 1e-3


@pytest.mark.parametrize("trainer_env", ["{}", "{CUDA_VISIBLE_DEVICES='0'}"])
def test_a_dedicated_engine_may_not_have_the_trainers_gpu(tiny_model, tmp_path, trainer_env):
    devices = ["engine.env.CUDA_VISIBLE_DEVICES=0,1", f"trainer.env={trainer_env}"]
    refused = longrein_here("train", write_config(tmp_path, tiny_model), *MODES["some"], *devices, code=1)
    assert "keeps GPUs 0 for engines alone" in refused.stderr
