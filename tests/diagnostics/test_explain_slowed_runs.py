"""`longrein explain` on whole runs, each with one stage that sleeps on purpose."""

import json

import pytest

from tests.support.commands import REPOSITORY, longrein, longrein_here, read_lines

STEPS = 4
PARTS = REPOSITORY / "tests/support/slow_parts.py"
AGENT = """
import http.client, json, os, sys
connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": sys.argv[1]}]})
connection.request("POST", "/v1/chat/completions", body, {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]})
connection.getresponse().read()
"""


def write_inputs(folder, model):
    (folder / "agent.py").write_text(AGENT)
    for name, seconds in (("tasks", 0), ("slow", 3)):
        row = {"verifier": {"function": f"{PARTS}:letters"}, "metadata": {"seconds": seconds}}
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row | {"prompt": f"task {n}"}) + "\n" for n in range(40))
        )
    (folder / "run.toml").write_text(f"""
run_dir = "run"
model = "{model}"
steps = {STEPS}
tasks.source = "tasks.jsonl"
harness = {{command = ["{{python}}", "-S", "{{files}}/agent.py", "{{prompt}}"], files = ["agent.py"]}}
sandbox = {{kind = "bubblewrap", starts = 4}}
rollout = {{groups_per_step = 4, group_size = 4, concurrency = 8, max_tokens = 8}}
""")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "slowed"),
    [
        ("sandboxes", f"sandbox.kind={PARTS}:SlowSandboxes"),
        ("engine", f"engine.kind={PARTS}:SlowEngine"),
        ("verifier", "tasks.source=slow.jsonl"),
        ("trainer", f"trainer.loss.kind={PARTS}:SlowLoss"),
    ],
    ids=["sandboxes", "engine", "verifier", "trainer"],
)
def test_it_names_the_slowed_stage(tmp_path, tiny_model, stage, slowed):
    """Its advice depends on how busy the machine is, so test_explain.py checks that on fixed figures."""
    write_inputs(tmp_path, tiny_model)
    longrein("train", "run.toml", slowed, cwd=tmp_path)
    assert [line["train/faults"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [0] * STEPS

    explanation = json.loads(longrein_here("explain", tmp_path / "run", "--json").stdout)
    assert explanation["stage"] == stage
