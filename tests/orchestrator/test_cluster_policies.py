"""Several policies on a real Ray cluster of two nodes: whole weights, an adapter, frozen ones and a hosted one."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from longrein.runtime.run_folder import RunFolder
from longrein.trajectories.reader import Trajectories
from longrein.weights.store import WeightStore
from tests.support import team
from tests.support.cluster import ADDRESSES, ray_cluster
from tests.support.commands import LONGREIN, longrein, read_lines
from tests.support.models import write_model

pytestmark = pytest.mark.real(area="cluster")
TRAINED = ("lead", "second")
PROVIDER_PORT = 8900
PROVIDER = """import json, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Go on."}}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"id": "1", "model": "customer", "choices": [choice], "usage": usage}).encode())


server = ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Provider)
print("listening", flush=True)
server.serve_forever()
"""
AGENT = """import aiohttp


async def confer(task, base_url):
    messages = [{"role": "user", "content": task.prompt}]
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for model in ("lead", "second", "guest", "adviser", "customer"):
            request = {"model": model, "messages": messages, "max_tokens": 4}
            reply = await (await session.post(f"{base_url}/chat/completions", json=request)).json()
            messages += [reply["choices"][0]["message"], {"role": "user", "content": "the answer"}]
"""


def node_flags(**more_resources):
    resources = {"trainer": 1, "engine": 1, "worker": 1, **more_resources}
    return ["--num-cpus=3", f"--resources={json.dumps(resources)}"]


def train_on(head, command, log):
    with head.start(LONGREIN, "train", *command, log=log) as training:
        code = training.process.wait(600)
    assert code == 0, log.read_text()
    assert "Traceback" not in log.read_text()


def policies_with_log(node, name):
    return sorted(path.parent.name for path in node.folder.glob(f"longrein-*/logs/*/{name}.log"))


def test_several_policies_train_on_two_nodes_and_resume_colocated_on_one(tiny_model, tmp_path):
    (tmp_path / "other").mkdir()
    other_model = write_model(tmp_path / "other", seed=1)
    provider_env = {"OPENAI_API_BASE": f"http://{ADDRESSES[0]}:{PROVIDER_PORT}/v1", "OPENAI_API_KEY": "unused"}
    with (
        ray_cluster([node_flags(), node_flags(roomy=2)], provider_env) as (head, other),
        head.start(sys.executable, "-c", PROVIDER, head.address, str(PROVIDER_PORT), log=tmp_path / "api") as provider,
    ):
        provider.wait_for("listening")
        # The other node sees nothing in the head's folder: not the run, the tasks, the agent or the given adapter.
        run = RunFolder(head.folder / "run")
        (head.folder / "agent.py").write_text(AGENT)
        adapter = team.write_adapter(head.folder / "adapter", other_model)
        command = [
            team.write_config(head.folder, tiny_model, other_model, adapter),
            f"harness.kind={head.folder}/agent.py:confer",
            "engine={}",
            "trainer={learning_rate=3e-3}",
            "policies.customer={model='openai/customer', frozen=true, engine={kind='litellm'}}",
            f"cluster.storage=file://{tmp_path}/storage",
        ]

        one_of_each_on_a_node = "cluster.resources={trainer={trainer=1}, engine={engine=1}, worker={worker=1}}"
        train_on(head, [*command, "steps=2", one_of_each_on_a_node], tmp_path / "apart.log")
        for log in ("trainer-0", "engine-0"):  # Two sets of engines, as `guest` and `adviser` share those of `second`.
            assert sorted(policies_with_log(node, log) for node in (head, other)) == [["lead"], ["second"]]

        both_trainers_on_one_node = "cluster.resources={trainer={roomy=1}, worker={worker=1}}"
        resume = [*command, "steps=3", "engine.colocate=true", both_trainers_on_one_node]
        train_on(head, resume, tmp_path / "together.log")
        assert "Resuming from step 2" in (tmp_path / "together.log").read_text()
        assert policies_with_log(other, "trainer-0") == policies_with_log(other, "engine-0") == list(TRAINED)

        lines = read_lines(run.metrics)[1:]
        assert [(line["step"], line["train/faults"], line["engine/serving"]) for line in lines] == [
            (step, 0, 2) for step in (1, 2, 3)
        ]
        for name in TRAINED:
            store = WeightStore(run.weights, name)
            numbers = [0, *(line[f"policy/{name}/weights/version"] for line in lines)]
            assert len({store.version(number).checksum for number in numbers}) == 4
            assert all(line[f"policy/{name}/train/logprob_gap_max"] < 1e-3 for line in lines)
        given = load_file(tiny_model / "model.safetensors")
        trained = load_file(run.policy("lead").model / "model.safetensors")
        assert any(not torch.equal(trained[name], given[name]) for name in given)
        trained_adapter = load_file(run.policy("second").adapter / "adapter_model.safetensors")
        assert all(tensor.any() for name, tensor in trained_adapter.items() if "lora_B" in name)  # They begin as zeros.

        with Trajectories.in_folder(run.trajectories) as stored:
            finished = [episode for episode in stored.episodes() if episode.status == "finished"]
            speakers = {tuple(turn.policy for turn in stored.tree(episode.id).turns) for episode in finished}
        assert speakers == {("lead", "second", "guest", "adviser", "customer")}

        audit = json.loads(longrein("audit", run.path, "--json").stdout)
        print(audit)
        verdicts = audit["policies"]
        assert sorted(verdicts) == ["adviser", "guest", "lead", "second"]
        for verdict in verdicts.values():
            assert verdict["rescored_turns"] > 0
            assert verdict["max_logprob_difference"] < 1e-3
